"""allocator.mamba: a ring of slots, and a reserve that serves single ones."""

import torch
from torch import Tensor

from kvconform.contract.allocators.mamba import MambaConfig
from kvconform.optimized.allocators.free_pages import FreePages
from kvconform.optimized.checks import check, check_unique, check_vectors
from kvconform.optimized.kernels import Kernels


class MambaAllocator:
    def __init__(self, config: MambaConfig, kernels: Kernels, device: torch.device) -> None:
        self.size, self.device = config.size, device
        self._debug = config.debug
        self._slots = FreePages(config, config.size, 1, False, kernels, device)
        self._no_slots = torch.empty(0, dtype=torch.int64, device=device)
        self._reserve, self._grouping = self._no_slots, False

    def clear(self) -> None:
        self._slots.reset()
        self._reserve, self._grouping = self._no_slots, False

    def available_size(self) -> int:
        return len(self._slots)

    schedulable_available_size = available_size

    def alloc(self, need_size: int) -> Tensor | None:
        check(need_size >= 0, "need_size is negative")
        if need_size == 1 and self._reserve.numel():
            slot, self._reserve = self._reserve[:1], self._reserve[1:]
            return slot
        return self._slots.take(need_size)

    def alloc_each(self, need_sizes: list[int]) -> list[Tensor] | None:
        """Gives what an `alloc` of each size would, as views of one read of the ring, or None if any would fail."""
        singles = [at for at, size in enumerate(need_sizes) if size == 1][: len(self._reserve)]
        reserved = dict(zip(singles, self._reserve[: len(singles), None], strict=True))
        rest = [size for at, size in enumerate(need_sizes) if at not in reserved]
        taken = self._slots.take(sum(rest))
        if taken is None:
            return None
        self._reserve = self._reserve[len(singles) :]
        fresh = iter(taken.split_with_sizes(rest))
        return [reserved[at] if at in reserved else next(fresh) for at in range(len(need_sizes))]

    def free(self, free_index: Tensor) -> None:
        check_vectors(free_index)
        if self._debug:
            self.check_allocated(free_index)
        self._slots.release_pages(free_index)

    def free_firsts(self, slots: Tensor) -> None:
        """Is `free` for int64 slots that the caller hands over. They reach the device at the next `settle`."""
        self._slots.queue(slots, in_row_order=True)

    def settle(self) -> None:
        self._slots.settle()

    def check_allocated(self, slots: Tensor) -> None:
        """Checks, for `debug`, that the slots are distinct and that the caller owns them."""
        check_unique(slots, "slot")
        self._slots.check_allocated(slots, [self._reserve])

    def alloc_group_begin(self, num_reqs: int) -> None:
        check(not self._grouping, "allocation groups do not nest")
        check(num_reqs >= 0, "num_reqs is negative")
        taken = self._slots.take(num_reqs)
        self._reserve, self._grouping = self._no_slots if taken is None else taken, True

    def alloc_group_end(self) -> None:
        self._slots.release_pages(self._reserve)
        self._reserve, self._grouping = self._no_slots, False


CLASSES = {"allocator.mamba": MambaAllocator}
