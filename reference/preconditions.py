"""The checks from which each folder's preconditions are built. Each raises IllegalCallError or does nothing.

Rules: call.illegal-refused.
"""

from collections.abc import Hashable, Iterable, Sized

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise IllegalCallError(otherwise)


def require_indices(indices: Tensor) -> None:
    if indices.dim() != 1 or indices.dtype not in (torch.int32, torch.int64):
        raise IllegalCallError(
            f"indices must be a one-dimensional int32 or int64 tensor, not {indices.dtype} {list(indices.shape)}"
        )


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


def require_same_length(**lists: Sized) -> None:
    if len({len(values) for values in lists.values()}) != 1:
        lengths = ", ".join(f"{name} has {len(values)}" for name, values in lists.items())
        raise IllegalCallError(f"lengths differ: {lengths}")
