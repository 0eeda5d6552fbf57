"""The request table. Its writes are one PyTorch call each, which costs less than making NumPy's views."""

import numpy as np
from torch import Tensor, from_numpy


def last_loc(table: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    positions = lengths.numpy() - 1
    slots = table.numpy()[rows.numpy(), positions].astype(np.int64)
    slots[positions < 0] = -1
    return from_numpy(slots)


def write_cells(table: Tensor, rows: Tensor, positions: Tensor, values: Tensor) -> None:
    table[rows, positions] = values if values.dtype is table.dtype else values.int()
