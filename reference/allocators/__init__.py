"""Which slots a request gets, and in which order freed ones come back."""

from kvconform.reference.allocators.paged import PagedAllocator
from kvconform.reference.allocators.swa import SwaAllocator
from kvconform.reference.allocators.token import TokenAllocator

CLASSES = {"allocator.token": TokenAllocator, "allocator.paged": PagedAllocator, "allocator.swa": SwaAllocator}
