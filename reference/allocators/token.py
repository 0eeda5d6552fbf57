"""allocator.token: single slots, first freed, first reused."""

from torch import Tensor

from kvconform.reference.allocators import preconditions
from kvconform.reference.allocators.base import PlainAllocator
from kvconform.reference.indices import as_list


class TokenAllocator(PlainAllocator):
    """An allocator of single slots, which reuses them in the order in which they were freed."""

    def free(self, free_index: Tensor) -> None:
        """Puts the slots at the back of the free list, in the order given. Rules: allocator.free."""
        slots = as_list(free_index)
        preconditions.plain_free(self, slots)
        self.pages.retire(slots)
        self._held += slots
        if not self.in_group:
            self._apply_held_frees()

    def _apply_held_frees(self) -> None:
        self.pages.put_back(self._held)
        self._held = []


CLASSES = {"allocator.token": TokenAllocator}
