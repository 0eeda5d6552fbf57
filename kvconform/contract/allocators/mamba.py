"""The allocator of Mamba state slots. A slot holds one request's whole state."""

from typing import Protocol

import torch
from torch import Tensor

from kvconform.contract.configs import TokenConfig


class MambaConfig(TokenConfig, frozen=True, kw_only=True):
    component = "allocator.mamba"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.need_sort:
            raise ValueError("a Mamba allocator never sorts, so need_sort must be false")


class MambaAllocator(Protocol):
    """Slots 1 to `size` in a queue: taken from the front, freed to the back in the order given."""

    size: int
    device: torch.device

    def available_size(self) -> int:
        """Free slots. Those in the reserve do not count."""

    def schedulable_available_size(self) -> int:
        """The same number."""

    def alloc(self, need_size: int) -> Tensor | None:
        """A call for exactly one slot uses the reserve while that lasts."""

    def free(self, free_index: Tensor) -> None: ...

    def alloc_group_begin(self, num_reqs: int) -> None:
        """Takes that many slots into the reserve, or none if there are too few. Groups do not nest."""

    def alloc_group_end(self) -> None:
        """Frees the rest of the reserve, in order."""

    def clear(self) -> None:
        """Restores the initial state, and drops an open group."""
