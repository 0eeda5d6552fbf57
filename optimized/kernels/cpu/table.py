"""The request table."""

import numpy as np
from torch import Tensor, from_numpy


def last_loc(table: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    positions = lengths.numpy() - 1
    slots = table.numpy()[rows.numpy(), positions].astype(np.int64)
    slots[positions < 0] = -1
    return from_numpy(slots)


def write_cells(table: Tensor, rows: Tensor, positions: Tensor, values: Tensor) -> None:
    table[rows, positions] = values if values.dtype is table.dtype else values.int()


class Writes:
    """Writes through NumPy's view of the table. That is quicker than PyTorch's indexing only if the view is kept."""

    def __init__(self, table: Tensor) -> None:
        self._cells = table.numpy()

    def write_run(self, row: int, start: int, stop: int, values: Tensor) -> None:
        self._cells[row, start:stop] = values.numpy()

    def write_cells(self, rows: Tensor, positions: Tensor, values: Tensor) -> None:
        self._cells[rows.numpy(), positions.numpy()] = values.numpy()
