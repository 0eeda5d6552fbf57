"""allocator.token: single slots, first freed, first reused."""

from torch import Tensor

from kvconform.reference.allocators.base import PlainAllocator
from kvconform.reference.indices import as_list


class TokenAllocator(PlainAllocator):
    def free(self, free_index: Tensor) -> None:
        """The slots go to the back, in the order given."""
        slots = as_list(free_index)
        self.check_free(slots)
        self.pages.retire(slots)
        self._held += slots
        if not self._in_group:
            self._apply_held_frees()

    def _apply_held_frees(self) -> None:
        self.pages.put_back(self._held)
        self._held = []
