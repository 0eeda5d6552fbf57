"""allocator.hisparse_dsv4: a window allocator, and one device slot for each four mapped tokens."""

from collections.abc import Iterable

import msgspec
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.allocators import MappedPool, Segment
from kvconform.contract.allocators.hisparse import HiSparseDsv4Config
from kvconform.contract.pools import KvPool
from kvconform.reference.allocators.hisparse import TwoPoolAllocator
from kvconform.reference.allocators.swa import SwaAllocator
from kvconform.reference.indices import as_list


class _LogicalSide(SwaAllocator):
    group_holds_peers = False


class HiSparseDsv4Allocator(TwoPoolAllocator):
    compress_ratio = 4

    def __init__(self, config: HiSparseDsv4Config, kvcache: KvPool | None = None) -> None:
        """`kvcache` is the device pool, or a composite that has it as `c4_kv_pool` and takes the window mapping."""
        device_pool = getattr(kvcache, "c4_kv_pool", kvcache)
        logical_config = msgspec.structs.replace(config, free_rule="anywhere")  # It never sees a segment.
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

    def clear(self) -> None:
        super().clear()
        self._held_full: list[int] = []

    def full_available_size(self) -> int:
        return min(self._window_allocator.full_available_size(), self._device.available_size() * self.compress_ratio)

    def alloc(self, need_size: int) -> Tensor | None:
        raise IllegalCallError("this allocator has no alloc; use alloc_extend")

    def _arrange_buffer(self, slots: list[int], num_mapped: int, need_size: int) -> None:
        """The newest token opens the buffer's last page, if the row reaches that far."""
        newest, last_page = num_mapped - 1, need_size - self.hisparse_page_size
        if newest >= last_page >= 0:
            slots[newest], slots[last_page] = slots[last_page], slots[newest]

    def free_compressed(self, compressed_indices: Tensor) -> None:
        self._release_keys(as_list(compressed_indices))

    def free_full(self, free_index: Tensor) -> None:
        if self._page_starts:
            self.check_free(as_list(free_index))
        self._window_allocator.free_full(free_index)
        self._free_device_pages_of([free_index])

    def free_full_segments(self, segments: Iterable[Segment]) -> None:
        pieces = self._cut(segments)
        if self._page_starts:
            self.check_free([slot for piece, _ in pieces for slot in as_list(piece)])
        self._window_allocator.free_full_segments(pieces)
        self._free_device_pages_of([piece for piece, _ in pieces])

    def _free_device_pages_of(self, pieces: list[Tensor]) -> None:
        for piece in pieces if self._page_starts else ():
            self._held_full += as_list(piece)
            if not self._in_group:
                self._apply_held_frees()

    def _apply_held_frees(self) -> None:
        super()._apply_held_frees()
        self._release_keys(self._keys_of_pages(self._held_full))
        self._held_full = []

    def free_group_begin(self) -> None:
        super().free_group_begin()
        self._logical.free_group_begin()

    def free_group_end(self) -> None:
        self._check_keys(self._keys_of_pages(self._held + self._held_full))
        self._logical.free_group_end()
        super().free_group_end()
