"""allocator.mamba: a queue of slots, and a reserve that serves single ones."""

import torch
from torch import Tensor

from kvconform.contract.allocators.mamba import MambaConfig
from kvconform.reference.allocators import preconditions
from kvconform.reference.allocators.token import TokenAllocator
from kvconform.reference.indices import as_list, as_tensor


class MambaAllocator:
    """An allocator of Mamba state slots. A group takes slots ahead of time into the *reserve*."""

    check_free = preconditions.mamba_free

    def __init__(self, config: MambaConfig) -> None:
        self.size = config.size
        self.device = torch.device("cpu")
        self.queue = TokenAllocator(config)
        self.clear()

    def clear(self) -> None:
        """Frees every slot, and drops an open group with its reserve. Rules: allocator.clear."""
        self.queue.clear()
        self.in_group = False
        self.reserve: list[int] = []

    def available_size(self) -> int:
        """Counts the free slots, without those in the reserve. Rules: allocator.conserved, mamba.reserve."""
        return self.queue.available_size()

    def schedulable_available_size(self) -> int:
        """Gives the same number as `available_size`. Rules: allocator.conserved."""
        return self.available_size()

    def alloc(self, need_size: int) -> Tensor | None:
        """Takes the next free slots. A single slot comes from the reserve while that lasts.

        Rules: allocator.alloc, mamba.reserve.
        """
        if need_size == 1 and self.reserve:
            return as_tensor([self.reserve.pop(0)])
        return self.queue.alloc(need_size)

    def has_room_for(self, need_sizes: list[int]) -> bool:
        """Says whether an `alloc` of each size, one after the other, would succeed."""
        from_reserve = min(need_sizes.count(1), len(self.reserve))
        return sum(need_sizes) - from_reserve <= self.available_size()

    def free(self, free_index: Tensor) -> None:
        """Puts the slots at the back of the queue, in the order given. Rules: allocator.free."""
        preconditions.mamba_free(self, as_list(free_index))
        self.queue.free(free_index)

    def alloc_group_begin(self, num_reqs: int) -> None:
        """Takes `num_reqs` slots into the reserve, or none if there are too few. Rules: mamba.reserve."""
        preconditions.alloc_group_begin(self, num_reqs)
        slots = self.queue.alloc(num_reqs)
        self.reserve = [] if slots is None else as_list(slots)
        self.in_group = True

    def alloc_group_end(self) -> None:
        """Frees what is left of the reserve, in order. Rules: mamba.reserve."""
        self.queue.free(as_tensor(self.reserve))
        self.reserve = []
        self.in_group = False


CLASSES = {"allocator.mamba": MambaAllocator}
