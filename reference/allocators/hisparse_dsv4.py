"""allocator.hisparse_dsv4: a window allocator, and one device slot for each four mapped tokens."""

from collections.abc import Iterable

import msgspec
from torch import Tensor

from kvconform.contract.allocators import MappedPool, Segment
from kvconform.contract.allocators.hisparse import HiSparseDsv4Config
from kvconform.contract.pools import KvPool
from kvconform.reference.allocators import preconditions
from kvconform.reference.allocators.hisparse import HiSparseBase
from kvconform.reference.allocators.swa_anywhere import AnywhereSwaAllocator
from kvconform.reference.indices import as_list


class _LogicalSide(AnywhereSwaAllocator):
    """The window allocator inside. It frees as in SGLang 0.5 in every release, and no group holds `free_swa`."""

    group_holds_peers = False


class HiSparseDsv4Allocator(HiSparseBase):
    """The allocator of SGLang 0.5, where `free_rule` is "anywhere". `free_full` leaves device pages alone."""

    compress_ratio = 4

    def __init__(self, config: HiSparseDsv4Config, kvcache: KvPool | None = None) -> None:
        """`kvcache` is the device pool, or a composite that has it as `c4_kv_pool` and takes the window mapping.

        Rules: hisparse.joined.
        """
        device_pool = getattr(kvcache, "c4_kv_pool", kvcache)
        logical_config = msgspec.structs.replace(config, free_rule="anywhere")
        self._window_allocator = logical = _LogicalSide(logical_config, None if kvcache is device_pool else kvcache)
        super().__init__(config, logical, config.size_hisparse, kvcache)
        if isinstance(device_pool, MappedPool):
            device_pool.register_mapping(self.full_to_hisparse_device_index_mapping)
        # These are the logical side's alone.
        self.size_swa = logical.size_swa
        self.full_to_swa_index_mapping = logical.full_to_swa_index_mapping
        self.swa_available_size = logical.swa_available_size
        self.alloc_extend_swa_tail = logical.alloc_extend_swa_tail
        self.free_swa = logical.free_swa
        self.translate_loc_from_full_to_swa = logical.translate_loc_from_full_to_swa
        self.set_full_to_swa_mapping = logical.set_full_to_swa_mapping
        self.clear_full_to_swa_mapping = logical.clear_full_to_swa_mapping

    def full_available_size(self) -> int:
        """Counts the free full slots, up to what the device pool has room for. Rules: hisparse.capped."""
        return min(
            self._window_allocator.full_available_size(), self.device_side.available_size() * self.compress_ratio
        )

    def alloc(self, need_size: int) -> Tensor | None:
        """Every call is illegal, as this allocator's pages are never single slots. Rules: call.illegal-refused."""
        preconditions.dsv4_alloc()

    def _arrange_buffer(self, slots: list[int], num_mapped: int, need_size: int) -> None:
        """The newest token opens the buffer's last page, if the row reaches that far. Rules: hisparse.newest."""
        newest, last_page = num_mapped - 1, need_size - self.hisparse_page_size
        if newest >= last_page >= 0:
            slots[newest], slots[last_page] = slots[last_page], slots[newest]

    def free_compressed(self, compressed_indices: Tensor) -> None:
        """Frees the device pages of these keys, and unmaps the keys. Rules: hisparse.free-device, hisparse.mapping."""
        self._release_keys(as_list(compressed_indices))

    def free_full(self, free_index: Tensor) -> None:
        """Frees full pages that have no window pages. Rules: allocator.free."""
        self._window_allocator.free_full(free_index)

    def free_full_segments(self, segments: Iterable[Segment]) -> None:
        """Frees pieces of one row that have no window pages. Rules: allocator.segments."""
        self._window_allocator.free_full_segments(self._pieces(segments))

    def free_group_begin(self) -> None:
        """Opens a group, here and on the logical side. Rules: allocator.group."""
        super().free_group_begin()
        self.logical.free_group_begin()

    def free_group_end(self) -> None:
        """Frees the held logical pages, and then their device pages. Rules: allocator.group."""
        preconditions.release_keys(self, self.keys_of_pages(self.held_slots()))
        self.logical.free_group_end()
        super().free_group_end()

    def held_slots(self) -> list[int]:
        """Gives the logical slots whose device pages are freed when the open group ends."""
        return self._held


class PageStartDsv4Allocator(HiSparseDsv4Allocator):
    """The allocator whose `free_rule` is "page_start". Here `free_full` frees device pages too."""

    def clear(self) -> None:
        """Frees every page of all three pools, and drops an open group. Rules: allocator.clear."""
        super().clear()
        self._held_full: list[int] = []

    def free_full(self, free_index: Tensor) -> None:
        """Frees full pages that have no window pages, and their device pages.

        Rules: allocator.free, hisparse.mapping.
        """
        preconditions.hisparse_free(self, as_list(free_index))
        super().free_full(free_index)
        self._free_device_pages_of(free_index)

    def free_full_segments(self, segments: Iterable[Segment]) -> None:
        """Does as `free_full` for each piece of one row. Rules: allocator.segments."""
        pieces = self._pieces(segments)
        preconditions.free_segments(self, pieces)
        self._window_allocator.free_full_segments(pieces)
        for piece, _ in pieces:
            self._free_device_pages_of(piece)

    def _free_device_pages_of(self, indices: Tensor) -> None:
        self._held_full += as_list(indices)
        if not self.in_group:
            self._apply_held_frees()

    def _apply_held_frees(self) -> None:
        super()._apply_held_frees()
        self._release_keys(self.keys_of_pages(self._held_full))
        self._held_full = []

    def held_slots(self) -> list[int]:
        return self._held + self._held_full
