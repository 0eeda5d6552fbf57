"""Mamba slots and states on the device. The host knows only how many slots are free."""

from kvconform.optimized.mamba.allocator import MambaAllocator
from kvconform.optimized.mamba.table import HybridReqToTokenPool

CLASSES = {"allocator.mamba": MambaAllocator, "pool.hybrid_req_to_token": HybridReqToTokenPool}
