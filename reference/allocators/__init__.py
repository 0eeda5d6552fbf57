"""Which slots a request gets, and in which order freed ones come back."""

from kvconform.reference.allocators.hisparse_dsa import HiSparseAllocator
from kvconform.reference.allocators.hisparse_dsv4 import HiSparseDsv4Allocator
from kvconform.reference.allocators.mamba import MambaAllocator
from kvconform.reference.allocators.paged import PagedAllocator
from kvconform.reference.allocators.swa import SwaAllocator
from kvconform.reference.allocators.token import TokenAllocator
from kvconform.reference.allocators.unified import UnifiedSwaAllocator

CLASSES = {
    "allocator.token": TokenAllocator,
    "allocator.paged": PagedAllocator,
    "allocator.swa": SwaAllocator,
    "allocator.hisparse": HiSparseAllocator,
    "allocator.hisparse_dsv4": HiSparseDsv4Allocator,
    "allocator.mamba": MambaAllocator,
    "allocator.unified_swa": UnifiedSwaAllocator,
}
