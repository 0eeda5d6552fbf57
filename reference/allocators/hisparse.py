"""The base class of both HiSparse allocators. A *key* is a compressed index, and its *peer* is its device slot."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kvconform.contract import PagedConfig
from kvconform.contract.allocators import Segment
from kvconform.contract.configs import ExtendingConfig
from kvconform.contract.pools import KvPool
from kvconform.reference.allocators import preconditions
from kvconform.reference.allocators.base import ExtendingAllocator
from kvconform.reference.allocators.paged import PagedAllocator
from kvconform.reference.allocators.rows import Growth
from kvconform.reference.allocators.swa import SwaAllocator
from kvconform.reference.indices import as_list, as_tensor


def paged_pool(config: ExtendingConfig, size: int, page_size: int) -> PagedAllocator:
    """Builds a paged allocator of this size that sorts and merges as `config` says."""
    return PagedAllocator(
        PagedConfig(size=size, page_size=page_size, need_sort=config.need_sort, merge_rule=config.merge_rule)
    )


class HiSparseBase(ExtendingAllocator):
    """An allocator with a *logical* side, whose slots callers see, and a smaller pool of device slots.

    Rules: allocator.sizes.
    """

    compress_ratio: int
    check_free = preconditions.hisparse_free

    def __init__(
        self, config: ExtendingConfig, logical: PagedAllocator | SwaAllocator, device_size: int, kvcache: KvPool | None
    ) -> None:
        super().__init__(config, kvcache)
        self.size, self.size_full = logical.size, logical.size_full
        self.hisparse_page_size = self.page_size // self.compress_ratio
        self.logical_attn_allocator = self.logical = logical
        self.hisparse_attn_allocator = self.device_side = paged_pool(config, device_size, self.hisparse_page_size)
        self.last_slot = logical.last_slot
        num_keys = (self.size_full + self.page_size) // self.compress_ratio
        self.full_to_hisparse_device_index_mapping = self.mapping = torch.empty(num_keys + 1, dtype=torch.int64)
        self.clear()

    def clear(self) -> None:
        """Frees every page of both sides, unmaps all keys, and drops an open group. Rules: allocator.clear."""
        self.logical.clear()
        self.device_side.clear()
        self.mapping[:-1] = 0
        self.mapping[-1] = -1
        self.in_group = False
        self._held: list[int] = []

    def available_size(self) -> int:
        """Counts the free logical slots, up to what the device pool has room for. Rules: hisparse.capped."""
        return min(self.logical.available_size(), self.device_side.available_size() * self.compress_ratio)

    def debug_print(self) -> str:
        return f"{self.logical.debug_print()} hisparse_available_size={self.device_side.available_size()}"

    # Allocation

    def extend(self, batch: list[Growth]) -> Tensor | None:
        """Grows each row on both sides, and maps the new keys.

        Both sides are checked for room before either is called, so a refusal never merges.

        Rules: allocator.extend, hisparse.mapping.
        """
        preconditions.hisparse_rows(self, batch)
        device_batch = [self.on_device(request) for request in batch]
        logical_pages = sum(request.num_new_pages(self.page_size) for request in batch)
        if logical_pages * self.page_size > self.logical.available_size():
            return None
        if self.device_side.pages_needed(device_batch) > len(self.device_side.pages):
            return None
        slots, peers = self.logical.extend(batch), self.device_side.extend(device_batch)
        assert slots is not None
        assert peers is not None
        self.mapping[as_tensor(self.keys_of(as_list(slots)))] = peers
        return slots

    def on_device(self, request: Growth) -> Growth:
        """Gives a request's growth as the device pool sees it. A row that ends a page there needs no peer."""
        prefix_len, seq_len = request.prefix_len // self.compress_ratio, request.seq_len // self.compress_ratio
        if prefix_len % self.hisparse_page_size == 0:
            return Growth(prefix_len, seq_len, last_loc=-1)
        last_key = (request.last_loc + 1) // self.compress_ratio - 1
        return Growth(prefix_len, seq_len, int(self.mapping[last_key]))

    def decode(self, batch: list[Growth]) -> Tensor | None:
        """Grows each row by one logical slot, and maps nothing. Rules: allocator.decode."""
        return self.logical.decode(batch)

    def alloc_logical_only(
        self,
        prefix_lens: Tensor,
        prefix_lens_cpu: Tensor,
        seq_lens: Tensor,
        seq_lens_cpu: Tensor,
        last_loc: Tensor,
        extend_num_tokens: int,
    ) -> Tensor | None:
        """Grows each row on the logical side alone, and maps nothing. Rules: hisparse.logical-only."""
        return self.logical.alloc_extend(
            prefix_lens, prefix_lens_cpu, seq_lens, seq_lens_cpu, last_loc, extend_num_tokens
        )

    def alloc_device_buffer(self, allocated_indices: Tensor, need_size: int) -> Tensor:
        """Unmaps a row's keys, and makes a buffer of `need_size` slots from their peers. Rules: hisparse.buffer."""
        page_size, keys = self.hisparse_page_size, as_list(allocated_indices)
        preconditions.device_buffer(self, keys, need_size)
        slots = self.peers_of(keys)
        num_mapped = len(slots)
        if num_mapped < need_size:
            while slots and (slots[-1] + 1) % page_size:
                slots.append(slots[-1] + 1)
            new_slots = self.device_side.alloc(need_size - len(slots))
            assert new_slots is not None
            slots += as_list(new_slots)
        self._arrange_buffer(slots, num_mapped, need_size)
        buffer, rest = slots[:need_size], slots[need_size:]
        buffer_pages = {slot // page_size for slot in buffer}
        self.device_side.free(as_tensor(slot for slot in rest if slot // page_size not in buffer_pages))
        self.mapping[allocated_indices] = 0
        return as_tensor(buffer)

    def _arrange_buffer(self, slots: list[int], num_mapped: int, need_size: int) -> None:
        """A subclass may reorder the slots here, before they are cut to `need_size`."""

    # Release

    def free_hisparse_indices(self, buffer_indices: Tensor) -> None:
        """Frees the pages of these device slots, and ignores slots below 1. Rules: hisparse.free-device."""
        self.device_side.free(as_tensor(slot for slot in as_list(buffer_indices) if slot > 0))

    def free_hisparse(self, free_indices: Tensor) -> None:
        """Frees the device pages of these logical slots, and unmaps exactly these slots.

        Rules: hisparse.free-device, hisparse.mapping.
        """
        preconditions.slots_in_pool(self, as_list(free_indices))
        self._release_keys(self.keys_of(as_list(free_indices)))

    def _release_keys(self, keys: list[int]) -> None:
        preconditions.release_keys(self, keys)
        self.device_side.free(as_tensor(self.peers_of(keys)))
        self.mapping[as_tensor(keys)] = 0

    def free(self, free_index: Tensor) -> None:
        """Frees the logical pages of these slots, and their device pages. Rules: allocator.free, hisparse.mapping."""
        preconditions.hisparse_free(self, as_list(free_index))
        self._free_piece(free_index)

    def free_segments(self, segments: Iterable[Segment]) -> None:
        """Frees pieces of one row. The slots that are cut from a later piece are unmapped with the earlier one.

        Rules: allocator.segments.
        """
        segments = list(segments)
        pieces = self._pieces(segments)
        preconditions.free_segments(self, segments)
        for piece, _ in pieces:
            self._free_piece(piece)

    def _free_piece(self, piece: Tensor) -> None:
        self.logical.free(piece)
        self._held += as_list(piece)
        if not self.in_group:
            self._apply_held_frees()

    def _apply_held_frees(self) -> None:
        self._release_keys(self.keys_of_pages(self._held))
        self._held = []

    # The mapping

    def get_last_loc_compressed(self, last_locs: Tensor) -> Tensor:
        """Gives the last key at or before each slot. -1 stays -1. Rules: hisparse.last-loc."""
        preconditions.slots_in_pool(self, as_list(last_locs), first=-1, noun="last_loc")
        return (last_locs - (self.compress_ratio - 1)) // self.compress_ratio

    def get_last_loc_hisparse_device(self, last_locs: Tensor) -> Tensor:
        """Gives the peer of the last key at or before each slot. Rules: hisparse.last-loc, hisparse.mapping."""
        return self.mapping[self.get_last_loc_compressed(last_locs)]

    def keys_of(self, slots: Iterable[int]) -> list[int]:
        """Gives the keys of those slots that end a group of `compress_ratio` slots."""
        ratio = self.compress_ratio
        return [slot // ratio for slot in slots if slot % ratio == ratio - 1]

    def keys_of_pages(self, slots: list[int]) -> list[int]:
        """Gives every key of the pages that these slots lie in, in ascending order."""
        pages = sorted({slot // self.page_size for slot in slots})
        return self.keys_of(page * self.page_size + offset for page in pages for offset in range(self.page_size))

    def peers_of(self, keys: list[int]) -> list[int]:
        """Gives the device slots of those keys that are mapped."""
        return [peer for peer in as_list(self.mapping[as_tensor(keys)]) if peer > 0]
