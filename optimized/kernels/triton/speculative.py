"""Speculative decoding's kernels in Triton.

Batch sizes, tree shapes and page sizes are run-time arguments, so a server compiles each kernel once for its dtypes.
An instance that packs recounts what lies before its own block, so instances share nothing.
"""

import torch
import triton.language as tl
from torch import Tensor

from kvconform.optimized.kernels.speculative import SpeculativeKernels
from kvconform.optimized.kernels.triton.indexing import block_range, load_index
from kvconform.optimized.kernels.triton.jit import Function, blocks, kernel

BLOCK = 1024
REQUESTS, COLUMNS = 64, 32

_sum = Function(tl.sum.fn)
_cumsum = Function(tl.cumsum.fn)


def write_runs(table: Tensor, rows: Tensor, starts: Tensor, ends: Tensor, slots: Tensor) -> None:
    _copy_runs(table, rows, starts, ends, slots, to_table=True)


def read_runs(table: Tensor, rows: Tensor, starts: Tensor, ends: Tensor, out: Tensor) -> None:
    _copy_runs(table, rows, starts, ends, out, to_table=False)


def _copy_runs(table: Tensor, rows: Tensor, starts: Tensor, ends: Tensor, packed: Tensor, to_table: bool) -> None:
    copy_runs_kernel.launch(
        (blocks(len(rows), REQUESTS),),
        *(table, *table.stride(), len(rows), *_with_strides(rows, starts, ends, packed)),
        TO_TABLE=to_table,
        REQUESTS=REQUESTS,
        COLUMNS=COLUMNS,
    )


def _with_strides(*vectors: Tensor) -> list[Tensor | int]:
    return [each for vector in vectors for each in (vector, vector.stride(0))]


@kernel()
def copy_runs_kernel(
    table: tl.tensor,
    row_stride: tl.tensor,
    cell_stride: tl.tensor,
    num_requests: tl.tensor,
    rows: tl.tensor,
    rows_stride: tl.tensor,
    starts: tl.tensor,
    starts_stride: tl.tensor,
    ends: tl.tensor,
    ends_stride: tl.tensor,
    packed: tl.tensor,
    packed_stride: tl.tensor,
    TO_TABLE: tl.constexpr,
    REQUESTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """An instance copies the runs of REQUESTS requests, COLUMNS cells of each at a time, until the longest ends."""
    before = tl.full([REQUESTS], 0, tl.int64)
    block = tl.program_id(0)
    while block > 0:
        block -= 1
        earlier = block.to(tl.int64) * REQUESTS + tl.arange(0, REQUESTS)
        before += tl.load(ends + earlier * ends_stride) - tl.load(starts + earlier * starts_stride)

    request = block_range(0, REQUESTS)
    live = request < num_requests
    position = load_index(starts, starts_stride, request, live)
    left = load_index(ends, ends_stride, request, live) - position
    item = _sum(before, 0) + _cumsum(left, 0) - left
    row = load_index(rows, rows_stride, request, live)[:, None] * row_stride
    column = tl.arange(0, COLUMNS)[None, :]
    while _sum((left > 0).to(tl.int32), 0) > 0:
        in_run = column < left[:, None]
        cells = table + row + (position[:, None] + column) * cell_stride
        items = packed + (item[:, None] + column) * packed_stride
        if TO_TABLE:
            tl.store(cells, tl.load(items, mask=in_run), mask=in_run)
        else:
            tl.store(items, tl.load(cells, mask=in_run), mask=in_run)
        position += COLUMNS
        item += COLUMNS
        left -= COLUMNS


def read_branches(
    table: Tensor, rows: Tensor, seq_lens: Tensor, out: Tensor, topk: int, num_steps: int, page_size: int
) -> None:
    read_branches_kernel.launch(
        (blocks(len(out), BLOCK),),
        *(table, *table.stride(), len(out), *_with_strides(rows, seq_lens, out), topk, num_steps, page_size),
        BLOCK=BLOCK,
    )


@kernel()
def read_branches_kernel(
    table: tl.tensor,
    row_stride: tl.tensor,
    cell_stride: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    rows_stride: tl.tensor,
    seq_lens: tl.tensor,
    seq_lens_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    topk: tl.tensor,
    num_steps: tl.tensor,
    page_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """An instance fills BLOCK entries of `out`. The mask cuts the last block."""
    item = block_range(0, BLOCK)
    live = item < count
    request = item // num_steps // topk
    seq_len = load_index(seq_lens, seq_lens_stride, request, live)
    span = (seq_len % page_size + num_steps + page_size - 1) // page_size * page_size
    position = seq_len + item // num_steps % topk * span + item % num_steps
    cell = load_index(rows, rows_stride, request, live) * row_stride + position * cell_stride
    tl.store(out + item * out_stride, tl.load(table + cell, mask=live), mask=live)


def tail_copies(
    table: Tensor, rows: Tensor, bases: Tensor, lengths: Tensor, num_pages: Tensor, topk: int, page_size: int
) -> tuple[Tensor, Tensor]:
    count = len(rows) * (topk - 1) * page_size
    targets, sources = (table.new_empty(count, dtype=torch.int64) for _ in range(2))
    tail_copies_kernel.launch(
        (blocks(count, BLOCK),),
        *(table, *table.stride(), count, *_with_strides(rows, bases, lengths, num_pages)),
        *(targets, sources, topk - 1, page_size),
        BLOCK=BLOCK,
    )
    return targets, sources


@kernel()
def tail_copies_kernel(
    table: tl.tensor,
    row_stride: tl.tensor,
    cell_stride: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    rows_stride: tl.tensor,
    bases: tl.tensor,
    bases_stride: tl.tensor,
    lengths: tl.tensor,
    lengths_stride: tl.tensor,
    num_pages: tl.tensor,
    num_pages_stride: tl.tensor,
    targets: tl.tensor,
    sources: tl.tensor,
    num_copies: tl.tensor,
    page_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """An instance gives BLOCK pairs. Those past the end of a partial page are padding."""
    item = block_range(0, BLOCK)
    live = item < count
    request, branch, offset = item // page_size // num_copies, item // page_size % num_copies + 1, item % page_size
    in_tail = offset < load_index(lengths, lengths_stride, request, live)
    position = load_index(bases, bases_stride, request, live) + offset
    source = table + load_index(rows, rows_stride, request, live) * row_stride + position * cell_stride
    target = source + branch * load_index(num_pages, num_pages_stride, request, live) * page_size * cell_stride
    tl.store(sources + item, tl.load(source, mask=in_tail, other=0), mask=live)
    tl.store(targets + item, tl.load(target, mask=in_tail, other=0), mask=live)


def pack_accepted(accept_index: Tensor, slots: Tensor, out: Tensor) -> None:
    pack_accepted_kernel.launch(
        (blocks(len(out), BLOCK),), *_with_strides(accept_index, slots, out), len(out), BLOCK=BLOCK
    )


@kernel()
def pack_accepted_kernel(
    accept_index: tl.tensor,
    accept_index_stride: tl.tensor,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """An instance handles BLOCK accept indices. Those past the end read as -1."""
    before = tl.full([BLOCK], 0, tl.int64)
    block = tl.program_id(0)
    while block > 0:
        block -= 1
        earlier = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        before += (tl.load(accept_index + earlier * accept_index_stride) >= 0).to(tl.int64)

    item = block_range(0, BLOCK)
    index = tl.load(accept_index + item * accept_index_stride, mask=item < count, other=-1).to(tl.int64)
    accepted = index >= 0
    place = _sum(before, 0) + _cumsum(accepted.to(tl.int64), 0) - 1
    tl.store(out + place * out_stride, load_index(slots, slots_stride, index, accepted), mask=accepted)


KERNELS = SpeculativeKernels(write_runs, read_runs, read_branches, tail_copies, pack_accepted)
