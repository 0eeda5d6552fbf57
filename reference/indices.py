"""Conversions between index tensors and the lists that the reference works on."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kvconform.reference import preconditions


def as_list(indices: Tensor) -> list[int]:
    """Reads an index argument, which must be a one-dimensional int32 or int64 tensor."""
    preconditions.require_indices(indices)
    return indices.tolist()


def as_tensor(indices: Iterable[int]) -> Tensor:
    """Makes a new int64 tensor, which the caller may keep. Rules: call.results-last."""
    return torch.tensor(list(indices), dtype=torch.int64)
