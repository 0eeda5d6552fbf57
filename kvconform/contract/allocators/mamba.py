"""The allocator of Mamba state slots. A slot holds one request's whole state."""

from typing import Protocol

import torch
from torch import Tensor

from kvconform.contract.configs import TokenConfig


class MambaConfig(TokenConfig, frozen=True, kw_only=True):
    """The config of an allocator of `size` Mamba state slots."""

    component = "allocator.mamba"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.need_sort:
            raise ValueError("a Mamba allocator never sorts, so need_sort must be false")


class MambaAllocator(Protocol):
    """An allocator that keeps slots 1 to `size` in a queue. It takes from the front, and frees to the back.

    An allocation group takes slots ahead of time into the *reserve*.
    """

    size: int
    device: torch.device

    def available_size(self) -> int:
        """Counts the free slots. Those in the reserve do not count."""

    def schedulable_available_size(self) -> int:
        """Gives the same number as `available_size`."""

    def alloc(self, need_size: int) -> Tensor | None:
        """Takes the next free slots, or gives None. A single slot comes from the reserve while that lasts."""

    def free(self, free_index: Tensor) -> None:
        """Puts the slots at the back of the queue, in the order given."""

    def alloc_group_begin(self, num_reqs: int) -> None:
        """Takes that many slots into the reserve, or none if there are too few. Groups do not nest."""

    def alloc_group_end(self) -> None:
        """Frees the rest of the reserve, in order."""

    def clear(self) -> None:
        """Restores the initial state, and drops an open group."""
