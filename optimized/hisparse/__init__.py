"""The HiSparse allocators. An extend or a decode never waits for the device."""

from kvconform.optimized.hisparse.dsa import HiSparseAllocator
from kvconform.optimized.hisparse.dsv4 import HiSparseDsv4Allocator

CLASSES = {"allocator.hisparse": HiSparseAllocator, "allocator.hisparse_dsv4": HiSparseDsv4Allocator}
