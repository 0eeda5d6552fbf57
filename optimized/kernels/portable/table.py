"""Reads and writes of the request table."""

import torch
from torch import Tensor


def last_loc(table: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    return torch.where(lengths > 0, table[rows.long(), lengths.long() - 1].long(), -1)


def write_run(run: Tensor, values: Tensor) -> None:
    run.copy_(values)


def write_cells(table: Tensor, rows: Tensor, positions: Tensor, values: Tensor) -> None:
    table[rows.long(), positions.long()] = values.to(table.dtype)
