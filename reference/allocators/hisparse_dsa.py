"""allocator.hisparse: two paged pools, with one device slot for each mapped token."""

from torch import Tensor

from kvconform.contract.allocators import MappedPool
from kvconform.contract.allocators.hisparse import HiSparseConfig
from kvconform.contract.pools import KvPool
from kvconform.reference.allocators import preconditions
from kvconform.reference.allocators.hisparse import HiSparseBase, paged_pool


class HiSparseAllocator(HiSparseBase):
    """The HiSparse allocator of DSA models, where every logical slot is its own key."""

    compress_ratio = 1

    def __init__(self, config: HiSparseConfig, kvcache: KvPool | None = None) -> None:
        """A `kvcache` that translates slots gets the mapping tensor itself. Rules: hisparse.joined."""
        logical = paged_pool(config, config.size * config.host_to_device_ratio, config.page_size)
        super().__init__(config, logical, config.size, kvcache)
        if isinstance(kvcache, MappedPool):
            kvcache.register_mapping(self.full_to_hisparse_device_index_mapping)

    def alloc(self, need_size: int) -> Tensor | None:
        """Takes single slots from both sides, and maps them.

        It does not look for room first. So a refusal can merge both pools, and reorder the logical one.

        Rules: allocator.alloc, hisparse.mapping.
        """
        preconditions.alloc_in_two_pools(self.page_size)
        slots = self.logical.alloc(need_size)
        if slots is None:
            return None
        peers = self.device_side.alloc(need_size)
        if peers is None:
            self.logical.free(slots)
            return None
        self.mapping[slots] = peers
        return slots

    def free_group_begin(self) -> None:
        """Does nothing, because a freed slot must lose its peer at once. Rules: allocator.group."""


CLASSES = {"allocator.hisparse": HiSparseAllocator}
