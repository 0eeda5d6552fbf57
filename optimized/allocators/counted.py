"""Frees whose pages the host can count, so that they need no wait for the device.

A contract's `free` takes any slots, and only the device can tell how many pages they are. A cache knows more. It names
pages by their *firsts*: an int64 vector with the first slot of each page, which it hands over and never changes again.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kvconform.contract.configs import AllocatorConfig
from kvconform.contract.pools import KvPool
from kvconform.optimized.allocators.base import Allocator
from kvconform.optimized.allocators.late_copies import LateCopies
from kvconform.optimized.kernels import Kernels

_INTERCEPTS = ("_kvconform_taps", "free", "free_segment", "free_segments", "free_swa", "free_swa_segment", "free_full")
"""An allocator has one of these as an attribute of its own once a watch taps it, or a caller replaces a free."""


class CountingAllocator(Allocator):
    """An allocator that also takes pages by their firsts.

    Its sizes show such a free at once. The work on the device waits for `settle`, which takes the same launches for any
    number of frees. Until then the caller may only read sizes, and free more pages with the same `in_row_order`.
    """

    def __init__(self, config: AllocatorConfig, kernels: Kernels, device: torch.device, kvcache: KvPool | None) -> None:
        super().__init__(config, device, kvcache)
        self._kernels, self.copies = kernels, LateCopies(kernels)

    @abstractmethod
    def free_firsts(self, firsts: Tensor, in_row_order: bool) -> None:
        """Frees these pages as `free` would, or with `in_row_order` as `free_segment` would."""

    @abstractmethod
    def settle(self) -> None: ...

    @property
    def is_grouping(self) -> bool:
        return self._grouping

    def free_group_end(self) -> None:
        self.copies.flush()
        super().free_group_end()

    def firsts_of(self, slots: Tensor, start_pos: int = 0) -> Tensor:
        """Copies one slot of each page of a piece of a row. Only the first may lie inside its page."""
        if room := -start_pos % self.page_size:
            return torch.cat([slots[:1], slots[room :: self.page_size]]).long()
        return self.copies.first_slots(slots, 0, slots.numel(), self.page_size)


def takes_firsts(allocator: Any, kind: type = CountingAllocator) -> bool:
    """Says whether this is an allocator of that kind whose contract's frees a cache may go past.

    It may not with `debug` on, as those make the checks, or with a port's subclass, which may have replaced them.
    """
    is_ours = type(allocator).__module__.startswith("kvconform.optimized.") and not allocator._debug
    return is_ours and isinstance(allocator, kind) and not is_intercepted(allocator)


def is_intercepted(allocator: Any) -> bool:
    """Says whether someone must see each of the contract's frees. That may begin after a cache was built."""
    return not vars(allocator).keys().isdisjoint(_INTERCEPTS)


class Held(list[Tensor]):
    """The slots that a free group holds for one `free` at its end."""

    _num_firsts = 0

    def append_firsts(self, firsts: Tensor) -> None:
        self.append(firsts)
        self._num_firsts += 1

    def drain(self) -> Iterator[tuple[Tensor, bool]]:
        """Empties the list. If it had any slots, it yields them joined, and whether all of them are firsts."""
        if self:
            joined = torch.cat(self), self._num_firsts == len(self)
            self.clear()
            self._num_firsts = 0
            yield joined
