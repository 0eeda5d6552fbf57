"""Where a tensor's memory lies. A simulated device notes that on the storage, so every view of it agrees."""

from collections.abc import Iterable
from typing import Any, Literal

from torch import Tensor

Place = Literal["pageable", "pinned", "device"]


def put(tensor: Tensor, place: Place) -> Tensor:
    """Declares that this CPU tensor's memory lies in `place`, and gives the tensor."""
    vars(tensor.untyped_storage())["kvconform_place"] = place
    return tensor


def simulated_place(tensor: Tensor) -> Place:
    return getattr(tensor.untyped_storage(), "kvconform_place", "pageable")


def on_device(tensor: Tensor) -> bool:
    """Says whether the tensor is on an accelerator, real or simulated."""
    return simulated_place(tensor) == "device" if tensor.is_cpu else not tensor.is_meta


def is_pinned(tensor: Tensor) -> bool:
    return simulated_place(tensor) == "pinned" or tensor.is_pinned()


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Gives the tensors among these arguments, and those in their lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
            found += tensors_in(value)
    return found
