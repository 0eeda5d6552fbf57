"""Compressor plans. Each row works out its own token, so no atomic hands out rows and their order is fixed."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.language import core  # noqa: F401  The interpreter switches over only the modules it sees here.

from kvconform.optimized.kernels.compressor import WINDOW, Layout
from kvconform.optimized.kernels.triton.indexing import block_range, load_index
from kvconform.optimized.kernels.triton.jit import Function, blocks, kernel

BLOCK = 1024
INTERPRETED_PREFILL_BLOCK = 4096
"""The interpreter pays for each instance, and a padded plan has many rows."""

_cumsum = Function(tl.cumsum.fn)


def summarize(layout: Layout, seq_lens: Tensor, extend_lens: Tensor) -> Tensor:
    summary = seq_lens.new_empty((4, len(seq_lens) + 1), dtype=torch.int64)
    plan_summary_kernel.launch(
        (1,),
        *(summary, len(seq_lens), seq_lens, seq_lens.stride(0), extend_lens, extend_lens.stride(0), layout.pad),
        RATIO=layout.ratio,
        WINDOW=WINDOW[layout.ratio],
        PAGE=layout.swa_page_size,
        BLOCK=BLOCK,
    )
    return summary


@kernel()
def plan_summary_kernel(
    summary: tl.tensor,
    num_requests: tl.tensor,
    seq_lens: tl.tensor,
    seq_lens_stride: tl.tensor,
    extend_lens: tl.tensor,
    extend_lens_stride: tl.tensor,
    pad: tl.tensor,
    RATIO: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One instance serves the whole batch. Device mode is paged, and has at most BLOCK requests."""
    request = block_range(0, BLOCK)
    live = request < num_requests
    seq_len = load_index(seq_lens, seq_lens_stride, request, live)
    extend_len = load_index(extend_lens, extend_lens_stride, request, live)
    prefix_len = seq_len - extend_len
    writes = tl.minimum(tl.maximum(seq_len % RATIO + (WINDOW - RATIO), pad), extend_len)
    if RATIO == 4:
        writes += _page_ends_before(seq_len - writes, PAGE) - _page_ends_before(prefix_len, PAGE)

    width = num_requests + 1
    tl.store(summary + request * width, 0, mask=request < 3)
    tl.store(summary + 1 + request, _cumsum(extend_len, 0), mask=live)
    tl.store(summary + width + 1 + request, _cumsum(seq_len // RATIO - prefix_len // RATIO, 0), mask=live)
    tl.store(summary + 2 * width + 1 + request, _cumsum(writes, 0), mask=live)
    tl.store(summary + 3 * width + request, seq_len, mask=live)


def plan_prefill(layout: Layout, rows: Tensor, summary: Tensor, num_c: int, num_w: int) -> tuple[Tensor, Tensor]:
    compress, write = (rows.new_empty(shape, dtype=torch.int32) for shape in ((num_c, 4), (num_w, 2)))
    block = INTERPRETED_PREFILL_BLOCK if rows.is_cpu else BLOCK
    plan_prefill_kernel.launch(
        (blocks(max(num_c, num_w), block),),
        *(summary, compress, num_c, write, num_w, *_batch(layout, rows)),
        RATIO=layout.ratio,
        WINDOW=WINDOW[layout.ratio],
        RING=layout.ring_size,
        PAGE=layout.swa_page_size,
        BLOCK=block,
    )
    return compress, write


@kernel()
def plan_prefill_kernel(
    summary: tl.tensor,
    compress: tl.tensor,
    num_compress: tl.tensor,
    write: tl.tensor,
    num_write: tl.tensor,
    num_requests: tl.tensor,
    rows: tl.tensor,
    rows_stride: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    table_column: tl.tensor,
    mapping: tl.tensor,
    mapping_stride: tl.tensor,
    RATIO: tl.constexpr,
    WINDOW: tl.constexpr,
    RING: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An instance makes BLOCK rows of each plan. Where those are all padding, it searches for no request."""
    entry = block_range(0, BLOCK)
    first = tl.program_id(0) * BLOCK
    compress_starts = summary + num_requests + 1
    write_starts = compress_starts + num_requests + 1
    seq_lens = write_starts + num_requests + 1
    compress_row, write_row = compress + entry * 4, write + entry * 2

    total = tl.load(compress_starts + num_requests)
    valid = entry < total
    if first < total:
        request = _locate(compress_starts, num_requests, entry)
        prefix_len, ragged_shift = _prefix_and_shift(summary, seq_lens, request)
        position = (prefix_len // RATIO + entry - tl.load(compress_starts + request)) * RATIO + (RATIO - 1)
        buffer_len = tl.maximum(prefix_len - position + (WINDOW - 1), 0)
        reads = valid
        if PAGE > 0:
            reads = valid & (buffer_len > 0)
        row = load_index(rows, rows_stride, request, reads)
        earlier = tl.maximum(position - RATIO, 0)
        slot_0 = _slot(row, earlier, reads, table, table_row, table_column, mapping, mapping_stride, RING, PAGE)
        slot_1 = _slot(row, position, reads, table, table_row, table_column, mapping, mapping_stride, RING, PAGE)
        _store(compress_row, position + 1, valid)
        _store(compress_row + 1, (position + ragged_shift) | (buffer_len << 16), valid)
        _store(compress_row + 2, tl.where(reads, slot_0 // RATIO, -1), valid)
        _store(compress_row + 3, tl.where(reads, slot_1 // RATIO, request), valid)
    if total < num_compress:
        field = tl.arange(0, 4)[None, :]
        padding = (entry >= total) & (entry < num_compress)
        tl.store(compress_row[:, None] + field, tl.where(field == 1, 0, -1), mask=padding[:, None])

    total = tl.load(write_starts + num_requests)
    valid = entry < total
    if first < total:
        # A request saves the ends of its pages, then all tokens of its tail. So its nth entry is the nth end of a
        # page or the nth of its last tokens, whichever is earlier.
        request = _locate(write_starts, num_requests, entry)
        prefix_len, ragged_shift = _prefix_and_shift(summary, seq_lens, request)
        position = tl.load(seq_lens + request) - (tl.load(write_starts + 1 + request) - entry)
        if RATIO == 4 and PAGE > 0:
            end = _page_ends_before(prefix_len, PAGE) + entry - tl.load(write_starts + request)
            position = tl.minimum(position, (end // 4 + 1) * PAGE - 4 + end % 4)
        row = load_index(rows, rows_stride, request, valid)
        slot = _slot(row, position, valid, table, table_row, table_column, mapping, mapping_stride, RING, PAGE)
        _store(write_row, position + ragged_shift, valid)
        _store(write_row + 1, slot, valid)
    if total < num_write:
        padding = (entry >= total) & (entry < num_write)
        tl.store(write_row[:, None] + tl.arange(0, 2)[None, :], -1, mask=padding[:, None])


def plan_decode(layout: Layout, rows: Tensor, seq_lens: Tensor) -> Tensor:
    plan = rows.new_empty((len(rows), 4), dtype=torch.int32)
    plan_decode_kernel.launch(
        (blocks(len(rows), BLOCK),),
        *(plan, seq_lens, seq_lens.stride(0), *_batch(layout, rows)),
        RATIO=layout.ratio,
        RING=layout.ring_size,
        PAGE=layout.swa_page_size,
        BLOCK=BLOCK,
    )
    return plan


@kernel()
def plan_decode_kernel(
    plan: tl.tensor,
    seq_lens: tl.tensor,
    seq_lens_stride: tl.tensor,
    num_requests: tl.tensor,
    rows: tl.tensor,
    rows_stride: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    table_column: tl.tensor,
    mapping: tl.tensor,
    mapping_stride: tl.tensor,
    RATIO: tl.constexpr,
    RING: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = block_range(0, BLOCK)
    live = request < num_requests
    row = load_index(rows, rows_stride, request, live)
    position = load_index(seq_lens, seq_lens_stride, request, live) - 1
    earlier = tl.maximum(position - RATIO, 0)
    slot_0 = _slot(row, earlier, live, table, table_row, table_column, mapping, mapping_stride, RING, PAGE)
    slot_1 = _slot(row, position, live, table, table_row, table_column, mapping, mapping_stride, RING, PAGE)
    _store(plan + request * 4, position + 1, live)
    _store(plan + request * 4 + 1, slot_1, live)
    _store(plan + request * 4 + 2, slot_0 // RATIO, live)
    _store(plan + request * 4 + 3, slot_1 // RATIO, live)


def _batch(layout: Layout, rows: Tensor) -> tuple[Any, ...]:
    if layout.tables is None:
        return len(rows), rows, rows.stride(0), None, 0, 0, None, 0
    table, mapping = layout.tables
    return len(rows), rows, rows.stride(0), table, *table.stride(), mapping, mapping.stride(0)


@Function
def _locate(starts: tl.tensor, num_requests: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """Binary search for the last request whose entries start at or before `entry`. That skips those with none."""
    request = tl.full(entry.shape, 0, tl.int64)
    span = num_requests
    while span > 1:
        half = span // 2
        further = request + half
        request = tl.where(tl.load(starts + further) <= entry, further, request)
        span -= half
    return request


@Function
def _prefix_and_shift(starts: tl.tensor, seq_lens: tl.tensor, request: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Gives a request's prefix length, and the shift from a token's position to its `ragged_id`."""
    shift = tl.load(starts + 1 + request) - tl.load(seq_lens + request)
    return tl.load(starts + request) - shift, shift


@Function
def _page_ends_before(position: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    return position // PAGE * 4 + tl.maximum(position % PAGE - (PAGE - 4), 0)


@Function
def _slot(
    row: tl.tensor,
    position: tl.tensor,
    mask: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    table_column: tl.tensor,
    mapping: tl.tensor,
    mapping_stride: tl.tensor,
    RING: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tensor:
    if table is not None:
        full_slot = load_index(table + row * table_row, table_column, position, mask)
        position = load_index(mapping, mapping_stride, full_slot, mask)
        row = position // PAGE
    return row * RING + position % RING


@Function
def _store(field: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(field, value.to(tl.int32), mask=mask)
