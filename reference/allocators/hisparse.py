"""What both HiSparse allocators do alike. A *key* is a compressed index, and its *peer* is its device slot."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError, PagedConfig
from kvconform.contract.allocators import Segment
from kvconform.contract.configs import ExtendingConfig
from kvconform.contract.pools import KvPool
from kvconform.reference.allocators.base import ExtendingAllocator
from kvconform.reference.allocators.paged import PagedAllocator
from kvconform.reference.allocators.rows import Growth
from kvconform.reference.allocators.swa import SwaAllocator
from kvconform.reference.indices import as_list, as_tensor, require, require_distinct, require_within


def paged_pool(config: ExtendingConfig, size: int, page_size: int) -> PagedAllocator:
    return PagedAllocator(
        PagedConfig(size=size, page_size=page_size, need_sort=config.need_sort, merge_rule=config.merge_rule)
    )


class TwoPoolAllocator(ExtendingAllocator):
    compress_ratio: int

    def __init__(
        self, config: ExtendingConfig, logical: PagedAllocator | SwaAllocator, device_size: int, kvcache: KvPool | None
    ) -> None:
        super().__init__(config, kvcache)
        self.size, self.size_full = logical.size, logical.size_full
        self.hisparse_page_size = self.page_size // self.compress_ratio
        self.logical_attn_allocator = self._logical = logical
        self.hisparse_attn_allocator = self._device = paged_pool(config, device_size, self.hisparse_page_size)
        self.alloc_logical_only = logical.alloc_extend
        self._last_slot = (self.size_full // self.page_size + 1) * self.page_size - 1
        num_keys = (self.size_full + self.page_size) // self.compress_ratio
        self.full_to_hisparse_device_index_mapping = self._mapping = torch.empty(num_keys + 1, dtype=torch.int64)
        self.clear()

    def clear(self) -> None:
        self._logical.clear()
        self._device.clear()
        self._mapping[:-1] = 0
        self._mapping[-1] = -1
        self._in_group = False
        self._held: list[int] = []

    def available_size(self) -> int:
        return min(self._logical.available_size(), self._device.available_size() * self.compress_ratio)

    def debug_print(self) -> str:
        return f"{self._logical.debug_print()} hisparse_available_size={self._device.available_size()}"

    # Allocation

    def extend(self, batch: list[Growth]) -> Tensor | None:
        """Both pools are checked for room before either is called, so a refusal never merges."""
        self._logical.check_rows(batch)
        device_batch = [self._on_device(request) for request in batch]
        self._device.check_rows(device_batch)
        logical_pages = sum(request.num_new_pages(self.page_size) for request in batch)
        if logical_pages * self.page_size > self._logical.available_size():
            return None
        if self._device.pages_needed(device_batch) > len(self._device.pages):
            return None
        slots, peers = self._logical.extend(batch), self._device.extend(device_batch)
        assert slots is not None
        assert peers is not None
        self._mapping[as_tensor(self._keys_of(as_list(slots)))] = peers
        return slots

    def _on_device(self, request: Growth) -> Growth:
        """The same growth, as the device pool sees it. A row that ends with a whole page there needs no peer."""
        prefix_len, seq_len = request.prefix_len // self.compress_ratio, request.seq_len // self.compress_ratio
        if prefix_len % self.hisparse_page_size == 0:
            return Growth(prefix_len, seq_len, last_loc=-1)
        peer = int(self.get_last_loc_hisparse_device(as_tensor([request.last_loc])))
        require(peer > 0, f"last_loc {request.last_loc} is in a partly filled page that has no device page")
        return Growth(prefix_len, seq_len, peer)

    def decode(self, batch: list[Growth]) -> Tensor | None:
        return self._logical.decode(batch)

    def alloc_device_buffer(self, allocated_indices: Tensor, need_size: int) -> Tensor:
        page_size, keys = self.hisparse_page_size, as_list(allocated_indices)
        require(need_size >= 0 and need_size % page_size == 0, f"need_size {need_size} is not whole device pages")
        self._check_keys(keys)
        slots = self._peers(keys)
        num_mapped = len(slots)
        if num_mapped < need_size:
            while slots and (slots[-1] + 1) % page_size:
                slots.append(slots[-1] + 1)
            require(len(slots) % page_size == 0, "the mapped slots are not those of a row from its start")
            slots += self._take_device_slots(need_size - len(slots))
        self._arrange_buffer(slots, num_mapped, need_size)
        buffer, rest = slots[:need_size], slots[need_size:]
        buffer_pages = {slot // page_size for slot in buffer}
        self._device.free(as_tensor(slot for slot in rest if slot // page_size not in buffer_pages))
        self._mapping[allocated_indices] = 0
        return as_tensor(buffer)

    def _take_device_slots(self, count: int) -> list[int]:
        available = self._device.available_size()
        require(count <= available, f"the device buffer does not fit: it needs {count} more slots of {available}")
        slots = self._device.alloc(count)
        assert slots is not None
        return as_list(slots)

    def _arrange_buffer(self, slots: list[int], num_mapped: int, need_size: int) -> None:
        """A chance to reorder the slots before they are cut to `need_size`."""

    # Release

    def free_hisparse_indices(self, buffer_indices: Tensor) -> None:
        self._device.free(as_tensor(slot for slot in as_list(buffer_indices) if slot > 0))

    def free_hisparse(self, free_indices: Tensor) -> None:
        require_within(as_list(free_indices), 0, self._last_slot, "slot")
        self._release_keys(self._keys_of(as_list(free_indices)))

    def _release_keys(self, keys: list[int]) -> None:
        self._check_keys(keys)
        self._device.free(as_tensor(self._peers(keys)))
        self._mapping[as_tensor(keys)] = 0

    def free(self, free_index: Tensor) -> None:
        self.check_free(as_list(free_index))
        self._free_piece(free_index)

    def free_segments(self, segments: Iterable[Segment]) -> None:
        """The slots that are cut from a later piece are unmapped with their page, by the earlier piece."""
        segments = list(segments)
        pieces = self._cut(segments)
        self.check_free([slot for indices, _ in segments for slot in as_list(indices)])
        for piece, _ in pieces:
            self._free_piece(piece)

    def _free_piece(self, piece: Tensor) -> None:
        self._logical.free(piece)
        self._held += as_list(piece)
        if not self._in_group:
            self._apply_held_frees()

    def _apply_held_frees(self) -> None:
        self._release_keys(self._keys_of_pages(self._held))
        self._held = []

    # The mapping

    def get_last_loc_compressed(self, last_locs: Tensor) -> Tensor:
        require_within(as_list(last_locs), -1, self._last_slot, "last_loc")
        return (last_locs - (self.compress_ratio - 1)) // self.compress_ratio

    def get_last_loc_hisparse_device(self, last_locs: Tensor) -> Tensor:
        return self._mapping[self.get_last_loc_compressed(last_locs)]

    def _keys_of(self, slots: Iterable[int]) -> list[int]:
        ratio = self.compress_ratio
        return [slot // ratio for slot in slots if slot % ratio == ratio - 1]

    def _keys_of_pages(self, slots: list[int]) -> list[int]:
        pages = sorted({slot // self.page_size for slot in slots})
        return self._keys_of(page * self.page_size + offset for page in pages for offset in range(self.page_size))

    def _peers(self, keys: list[int]) -> list[int]:
        return [peer for peer in as_list(self._mapping[as_tensor(keys)]) if peer > 0]

    # Legality

    def check_free(self, slots: list[int]) -> None:
        self._logical.check_free(slots)
        keys, named = self._keys_of_pages(slots), set(self._keys_of(slots))
        self._check_keys(keys)
        page_pairs = set()
        for key, peer in zip(keys, as_list(self._mapping[as_tensor(keys)]), strict=True):
            if peer > 0:
                page_pairs.add((key // self.hisparse_page_size, peer // self.hisparse_page_size))
                if key not in named:
                    slot = (key + 1) * self.compress_ratio - 1
                    raise IllegalCallError(f"slot {slot} has a device slot, and is left out of the free of its page")
        require_distinct([device_page for _, device_page in page_pairs], "device page")

    def _check_keys(self, keys: list[int]) -> None:
        """Raises unless they are keys, and their peers can be freed."""
        require_within(keys, 0, self._last_slot // self.compress_ratio, "index")
        require_distinct([key for key in keys if key > 0], "index")
        self._device.check_free(self._peers(keys))
