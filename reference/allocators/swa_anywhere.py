"""How allocator.swa frees up to SGLang 0.5.19, where `free_rule` is "anywhere"."""

from torch import Tensor

from kvconform.reference.allocators import preconditions
from kvconform.reference.allocators.swa import SwaAllocator
from kvconform.reference.indices import as_list, as_tensor


class AnywhereSwaAllocator(SwaAllocator):
    """A window allocator whose segments may start at any position. It frees each of them as a plain `free`."""

    def clear(self) -> None:
        """Frees every page of both pools, and drops an open group. Rules: allocator.clear."""
        super().clear()
        self._held_free: list[int] = []

    def free(self, free_index: Tensor) -> None:
        """Frees the pages of these slots in both pools. In a group they stay mapped until the group ends.

        Rules: allocator.free, allocator.group, allocator.mapping.
        """
        slots = as_list(free_index)
        preconditions.swa_free(self, slots)
        if self.in_group:
            self._held_free += slots
        else:
            self.full.free(free_index)
            self.window.free(as_tensor(self._unmap(slots)))

    def _apply_held_frees(self) -> None:
        preconditions.peers_can_be_freed(self, self._held_free)
        self.full.free(as_tensor(self._held_free))
        self.window.free(as_tensor(self._unmap(self._held_free)))
        self.window.free(as_tensor(self._held_peers))
        self.full.free(as_tensor(self._held_full))
        self._held_free, self._held_peers, self._held_full = [], [], []

    def held_slots(self) -> list[int]:
        return self._held_free + self._held_full

    def held_window_slots(self) -> list[int]:
        return self._held_peers
