"""The request table."""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, from_numpy

from kvconform.optimized.kernels import RunWrite


def last_loc(table: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    positions = lengths.numpy() - 1
    slots = table.numpy()[rows.numpy(), positions].astype(np.int64)
    slots[positions < 0] = -1
    return from_numpy(slots)


def write_cells(table: Tensor, rows: Tensor, positions: Tensor, values: Tensor) -> None:
    """One PyTorch call costs less than making NumPy's views of three vectors, and this one less than indexing."""
    table.index_put_((rows, positions), values if values.dtype is table.dtype else values.int())


def prepare_run(table: Tensor) -> RunWrite:
    return partial(_write_run, table.numpy())


def _write_run(cells: NDArray[np.int32], row: int, start: int, stop: int, values: Tensor) -> None:
    cells[row, start:stop] = values.numpy()
