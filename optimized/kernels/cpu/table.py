"""Reads of the request table. A write is one PyTorch call already."""

import numpy as np
from torch import Tensor, from_numpy


def last_loc(table: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    positions = lengths.numpy() - 1
    slots = table.numpy()[rows.numpy(), positions].astype(np.int64)
    slots[positions < 0] = -1
    return from_numpy(slots)
