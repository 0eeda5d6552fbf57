"""allocator.hisparse: the HiSparse allocator of DSA models, where each logical slot is its own key."""

import torch
from torch import Tensor

from kvconform.contract.allocators import MappedPool
from kvconform.contract.allocators.hisparse import HiSparseConfig
from kvconform.contract.pools import KvPool
from kvconform.optimized.allocators.batch import Batch
from kvconform.optimized.allocators.hisparse import HiSparseBase, paged_config
from kvconform.optimized.allocators.plain import PagedAllocator
from kvconform.optimized.checks import check
from kvconform.optimized.kernels import Kernels


class HiSparseAllocator(HiSparseBase[PagedAllocator]):
    compress_ratio = 1

    def __init__(
        self, config: HiSparseConfig, kernels: Kernels, device: torch.device, kvcache: KvPool | None = None
    ) -> None:
        logical = paged_config(config, config.size * config.host_to_device_ratio, config.page_size)
        super().__init__(config, PagedAllocator(logical, kernels, device), config.size, kernels, kvcache)
        if isinstance(kvcache, MappedPool):
            kvcache.register_mapping(self._mapping)

    def alloc(self, need_size: int) -> Tensor | None:
        """Takes single slots from both pools.

        If the device pool is short, it takes and frees the logical slots all the same, since that shows in the free
        order.
        """
        check(self.page_size == 1, "alloc is for page size 1")
        if (slots := self.logical_attn_allocator.alloc(need_size)) is None:
            return None
        if (peers := self.hisparse_attn_allocator.alloc(need_size)) is None:
            self.logical_attn_allocator.free_pages_ascending(slots.sort().values)
            return None
        self._mapping.scatter_(0, slots, peers)
        return slots

    def free_group_begin(self) -> None:
        """Does nothing, as free groups have no effect on this allocator."""

    def _device_batch(self, batch: Batch) -> Batch:
        return batch

    def _map(self, slots: Tensor, peers: Tensor, batch: Batch, device_batch: Batch) -> None:
        self._mapping.scatter_(0, slots, peers)

    def _keys_of(self, slots: Tensor) -> Tensor:
        return slots


CLASSES = {"allocator.hisparse": HiSparseAllocator}
