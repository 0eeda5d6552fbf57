"""allocator.hisparse: two paged pools, with one device slot for each mapped token."""

from torch import Tensor

from kvconform.contract.allocators import MappedPool
from kvconform.contract.allocators.hisparse import HiSparseConfig
from kvconform.contract.pools import KvPool
from kvconform.reference.allocators.hisparse import TwoPoolAllocator, paged_pool
from kvconform.reference.indices import require


class HiSparseAllocator(TwoPoolAllocator):
    compress_ratio = 1

    def __init__(self, config: HiSparseConfig, kvcache: KvPool | None = None) -> None:
        logical = paged_pool(config, config.size * config.host_to_device_ratio, config.page_size)
        super().__init__(config, logical, config.size, kvcache)
        if isinstance(kvcache, MappedPool):
            kvcache.register_mapping(self.full_to_hisparse_device_index_mapping)

    def alloc(self, need_size: int) -> Tensor | None:
        """It does not look for room first. So a refusal can merge both pools, and reorder the logical one."""
        require(self.page_size == 1, "alloc needs page size 1; use alloc_extend")
        slots = self._logical.alloc(need_size)
        if slots is None:
            return None
        peers = self._device.alloc(need_size)
        if peers is None:
            self._logical.free(slots)
            return None
        self._mapping[slots] = peers
        return slots

    def free_group_begin(self) -> None:
        """No group ever opens: a freed slot must lose its peer at once."""
