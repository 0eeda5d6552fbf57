"""Index tensors as lists, and the checks that every component makes on them."""

from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise IllegalCallError(otherwise)


def as_list(indices: Tensor) -> list[int]:
    require(
        indices.dim() == 1 and indices.dtype in (torch.int32, torch.int64),
        f"indices must be a one-dimensional int32 or int64 tensor, not {indices.dtype} {list(indices.shape)}",
    )
    return indices.tolist()


def as_tensor(indices: Iterable[int]) -> Tensor:
    return torch.tensor(list(indices), dtype=torch.int64)


def require_within(values: Iterable[int], first: int, last: int, noun: str) -> None:
    for value in values:
        if not first <= value <= last:
            raise IllegalCallError(f"{noun} {value} is outside {first} to {last}")


def require_distinct(values: Iterable[Hashable], noun: str) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise IllegalCallError(f"{noun} {value} is named twice")
        seen.add(value)


def require_same_length(**lists: list[int]) -> None:
    lengths = ", ".join(f"{name} has {len(values)}" for name, values in lists.items())
    require(len({len(values) for values in lists.values()}) == 1, f"lengths differ: {lengths}")
