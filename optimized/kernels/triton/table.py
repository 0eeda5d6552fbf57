"""Reads and writes of the request table. An instance handles BLOCK cells; the mask cuts the last block."""

import torch
import triton.language as tl
from torch import Tensor

from kvconform.optimized.kernels.triton.indexing import block_range, load_index
from kvconform.optimized.kernels.triton.jit import blocks, kernel

BLOCK = 1024


def last_loc(table: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    slots = table.new_empty(len(rows))
    last_loc_kernel.launch(
        (blocks(len(rows), BLOCK),),
        *(slots, len(rows), table, *table.stride(), rows, rows.stride(0), lengths, lengths.stride(0)),
        BLOCK=BLOCK,
    )
    return slots.to(torch.int64)  # Widened here: SGLang found that store miscompiled on ROCm.


@kernel()
def last_loc_kernel(
    slots: tl.tensor,
    count: tl.tensor,
    table: tl.tensor,
    row_stride: tl.tensor,
    cell_stride: tl.tensor,
    rows: tl.tensor,
    rows_stride: tl.tensor,
    lengths: tl.tensor,
    lengths_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    item = block_range(0, BLOCK)
    live = item < count
    length = load_index(lengths, lengths_stride, item, live)
    cell = load_index(rows, rows_stride, item, live) * row_stride + (length - 1) * cell_stride
    tl.store(slots + item, tl.load(table + cell, mask=length > 0, other=-1), mask=live)


def write_run(run: Tensor, values: Tensor) -> None:
    write_run_kernel.launch(
        (blocks(len(run), BLOCK),), run, run.stride(0), len(run), values, values.stride(0), BLOCK=BLOCK
    )


@kernel()
def write_run_kernel(
    run: tl.tensor,
    run_stride: tl.tensor,
    count: tl.tensor,
    values: tl.tensor,
    values_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    item = block_range(0, BLOCK)
    live = item < count
    tl.store(run + item * run_stride, load_index(values, values_stride, item, live).to(tl.int32), mask=live)


def write_cells(table: Tensor, rows: Tensor, positions: Tensor, values: Tensor) -> None:
    write_cells_kernel.launch(
        (blocks(len(rows), BLOCK),),
        *(table, *table.stride(), len(rows)),
        *(rows, rows.stride(0), positions, positions.stride(0), values, values.stride(0)),
        BLOCK=BLOCK,
    )


@kernel()
def write_cells_kernel(
    table: tl.tensor,
    row_stride: tl.tensor,
    cell_stride: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    rows_stride: tl.tensor,
    positions: tl.tensor,
    positions_stride: tl.tensor,
    values: tl.tensor,
    values_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    item = block_range(0, BLOCK)
    live = item < count
    cell = load_index(rows, rows_stride, item, live) * row_stride
    cell += load_index(positions, positions_stride, item, live) * cell_stride
    tl.store(table + cell, load_index(values, values_stride, item, live).to(tl.int32), mask=live)
