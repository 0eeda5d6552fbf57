"""Allocators with a large logical pool and a small device pool."""

from kvconform.reference.hisparse.dsa import HiSparseAllocator
from kvconform.reference.hisparse.dsv4 import HiSparseDsv4Allocator

CLASSES = {"allocator.hisparse": HiSparseAllocator, "allocator.hisparse_dsv4": HiSparseDsv4Allocator}
