"""Allocators whose free lists stay on the device, with their lengths known to the host."""

from kvconform.optimized.allocators.plain import PagedAllocator, TokenAllocator
from kvconform.optimized.allocators.swa import SwaAllocator

CLASSES = {"allocator.token": TokenAllocator, "allocator.paged": PagedAllocator, "allocator.swa": SwaAllocator}
