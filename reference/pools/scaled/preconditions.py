"""What makes a call on a block-scaled pool legal, besides what every KV pool asks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvconform.reference.preconditions import require


def tensor(name: str, given: object, dtype: torch.dtype, shape: list[int]) -> None:
    found = f"{given.dtype} {list(given.shape)}" if isinstance(given, Tensor) else repr(given)
    require(found == f"{dtype} {shape}", f"{name} must be {dtype} {shape}, not {found}")


def load_cpu_copy(backup: Sequence[Tensor], shapes: list[list[int]]) -> None:
    require([list(rows.shape) for rows in backup] == shapes, "the backup is of other slots or of another kind of pool")
