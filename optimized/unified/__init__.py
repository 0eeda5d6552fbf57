"""The unified allocator. Its books are on the host; the device has the bytes and a copy of the page tables."""

from kvconform.optimized.unified.allocator import UnifiedSwaAllocator

CLASSES = {"allocator.unified_swa": UnifiedSwaAllocator}
