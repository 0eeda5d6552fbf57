"""A host pool's free slots."""

from torch import Tensor

from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.pools import preconditions


class HostSlots:
    """The slots 0 to `size - 1` of a pool in host memory, of which the free ones wait in a queue."""

    size: int
    page_size: int

    def clear(self) -> None:
        """Frees every slot, in ascending order. The bytes stay. Rules: host.order."""
        self._free = list(range(self.size))
        self._allocated: set[int] = set()

    def available_size(self) -> int:
        """Counts the free slots. Rules: host.order."""
        return len(self._free)

    def alloc(self, need_size: int) -> Tensor | None:
        """Takes slots from the front of the queue, or gives None if there are too few. Rules: host.order."""
        preconditions.host_alloc(need_size, self.page_size)
        if need_size > len(self._free):
            return None
        slots, self._free = self._free[:need_size], self._free[need_size:]
        self._allocated.update(slots)
        return as_tensor(slots)

    def free(self, indices: Tensor) -> int:
        """Puts the slots at the back of the queue, and gives their number. Rules: host.order."""
        slots = as_list(indices)
        preconditions.host_free(slots, self._allocated)
        self._allocated.difference_update(slots)
        self._free += slots
        return len(slots)
