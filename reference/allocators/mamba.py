"""allocator.mamba: a queue of slots, and a reserve that serves single ones."""

import torch
from torch import Tensor

from kvconform.contract.allocators.mamba import MambaConfig
from kvconform.reference.allocators.token import TokenAllocator
from kvconform.reference.indices import as_list, as_tensor, require


class MambaAllocator:
    def __init__(self, config: MambaConfig) -> None:
        self.size = config.size
        self.device = torch.device("cpu")
        self._queue = TokenAllocator(config)
        self.clear()

    def clear(self) -> None:
        self._queue.clear()
        self._in_group = False
        self._reserve: list[int] = []

    def available_size(self) -> int:
        return self._queue.available_size()

    def schedulable_available_size(self) -> int:
        return self.available_size()

    def alloc(self, need_size: int) -> Tensor | None:
        if need_size == 1 and self._reserve:
            return as_tensor([self._reserve.pop(0)])
        return self._queue.alloc(need_size)

    def has_room_for(self, need_sizes: list[int]) -> bool:
        """Whether an `alloc` of each size, one after the other, would succeed."""
        from_reserve = min(need_sizes.count(1), len(self._reserve))
        return sum(need_sizes) - from_reserve <= self.available_size()

    def free(self, free_index: Tensor) -> None:
        self.check_free(as_list(free_index))
        self._queue.free(free_index)

    def check_free(self, slots: list[int]) -> None:
        """Raises unless the slots are distinct, and all are the caller's."""
        self._queue.check_free(slots)
        for slot in slots:
            require(slot not in self._reserve, f"slot {slot} is not allocated: it is in the reserve")

    def alloc_group_begin(self, num_reqs: int) -> None:
        require(not self._in_group, "an allocation group is already open")
        require(num_reqs >= 0, f"num_reqs {num_reqs} is negative")
        slots = self._queue.alloc(num_reqs)
        self._reserve = [] if slots is None else as_list(slots)
        self._in_group = True

    def alloc_group_end(self) -> None:
        self._queue.free(as_tensor(self._reserve))
        self._reserve = []
        self._in_group = False
