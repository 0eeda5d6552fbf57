"""Allocators whose free lists stay on the device, with their lengths known to the host."""

from kvconform.optimized.allocators.hisparse_dsa import HiSparseAllocator
from kvconform.optimized.allocators.hisparse_dsv4 import HiSparseDsv4Allocator
from kvconform.optimized.allocators.mamba import MambaAllocator
from kvconform.optimized.allocators.plain import PagedAllocator, TokenAllocator
from kvconform.optimized.allocators.swa import SwaAllocator
from kvconform.optimized.allocators.unified import UnifiedSwaAllocator

CLASSES = {
    "allocator.token": TokenAllocator,
    "allocator.paged": PagedAllocator,
    "allocator.swa": SwaAllocator,
    "allocator.hisparse": HiSparseAllocator,
    "allocator.hisparse_dsv4": HiSparseDsv4Allocator,
    "allocator.mamba": MambaAllocator,
    "allocator.unified_swa": UnifiedSwaAllocator,
}
