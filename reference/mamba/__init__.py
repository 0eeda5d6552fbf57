"""Mamba state slots, their states, and the request table that hands them out."""

from kvconform.reference.mamba.allocator import MambaAllocator
from kvconform.reference.mamba.table import HybridReqToTokenPool

CLASSES = {"allocator.mamba": MambaAllocator, "pool.hybrid_req_to_token": HybridReqToTokenPool}
