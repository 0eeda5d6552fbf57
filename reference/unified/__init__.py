"""Two sides that share one buffer, behind one set of virtual slots."""

from kvconform.reference.unified.allocator import UnifiedSwaAllocator

CLASSES = {"allocator.unified_swa": UnifiedSwaAllocator}
