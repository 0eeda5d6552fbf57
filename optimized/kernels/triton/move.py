"""Moves of rows within their buffers, as bytes.

A target may be another row's source, and instances have no order. So an instance handles all the rows, but only a
strip of COLUMNS bytes of them, in one layer of one buffer. No other instance touches those bytes. It reads its whole
strip into registers before it writes any of it. The masks leave out padding and cut the last strip.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from kvconform.optimized.kernels import SHORT_MOVE, Move
from kvconform.optimized.kernels.triton import rows
from kvconform.optimized.kernels.triton.indexing import load_index, row_start
from kvconform.optimized.kernels.triton.jit import Function, blocks, kernel

TILE_BYTES = 1 << 14
_HEIGHTS = (4, 32, SHORT_MOVE)
"""A move of fewer rows gets wider strips. Each height is compiled by itself, so there are only a few."""
_NAMES = ("a", "b", "c", "d")
_ARGUMENTS = ("", "_width", "_layer", "_page", "_offset", "_num_layers")


def move(buffer: Tensor, targets: Tensor, sources: Tensor) -> None:
    """A long move does not fit in registers. It takes two launches, with a scratch tensor between them."""
    if len(targets) <= SHORT_MOVE and (in_place := prepare_move([buffer.unsqueeze(2)])):
        in_place(targets, sources)
    else:
        rows.store(buffer, targets, rows.gather(buffer, sources, buffer.dtype), None)


def prepare_move(buffers: Sequence[Tensor]) -> Move | None:
    if len(buffers) > len(_NAMES) or any(rows.strides(pages)[-2:] != (None, 1) for pages in buffers):
        return None
    arguments: list[Any] = []
    for pages in (buffer.view(torch.int8) for buffer in buffers):
        width = pages.shape[3] * pages.shape[4]
        arguments += [pages, width, *rows.paged_strides(pages)[:3], len(pages)]
    widths, layers = arguments[1 :: len(_ARGUMENTS)], max(map(len, buffers))
    arguments += [None] * len(_ARGUMENTS) * (len(_NAMES) - len(buffers))
    return partial(_launch, arguments, max(widths), layers, len(buffers), max(pages.shape[2] for pages in buffers))


def _launch(
    arguments: list[Any], width: int, layers: int, num_buffers: int, page_size: int, targets: Tensor, sources: Tensor
) -> None:
    count = targets.numel()
    columns = min(1 << (width - 1).bit_length(), TILE_BYTES // next(each for each in _HEIGHTS if each >= count))
    move_kernel.launch(
        (blocks(width, columns), layers, num_buffers),
        *(*arguments, targets, targets.stride(0), sources, sources.stride(0), count),
        PAGE=page_size,
        TOKENS=min(TILE_BYTES // columns, SHORT_MOVE),
        COLUMNS=columns,
    )


@kernel(*(name + argument for name in _NAMES for argument in _ARGUMENTS[:-1]))
def move_kernel(
    a: tl.tensor,
    a_width: tl.tensor,
    a_layer: tl.tensor,
    a_page: tl.tensor,
    a_offset: tl.tensor,
    a_num_layers: tl.tensor,
    b: tl.tensor,
    b_width: tl.tensor,
    b_layer: tl.tensor,
    b_page: tl.tensor,
    b_offset: tl.tensor,
    b_num_layers: tl.tensor,
    c: tl.tensor,
    c_width: tl.tensor,
    c_layer: tl.tensor,
    c_page: tl.tensor,
    c_offset: tl.tensor,
    c_num_layers: tl.tensor,
    d: tl.tensor,
    d_width: tl.tensor,
    d_layer: tl.tensor,
    d_page: tl.tensor,
    d_offset: tl.tensor,
    d_num_layers: tl.tensor,
    targets: tl.tensor,
    targets_stride: tl.tensor,
    sources: tl.tensor,
    sources_stride: tl.tensor,
    count: tl.tensor,
    PAGE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # fmt: off
    buffer = tl.program_id(2)
    if buffer == 0:
        _move_strip(a, a_width, a_layer, a_page, a_offset, a_num_layers,
                    targets, targets_stride, sources, sources_stride, count, PAGE, TOKENS, COLUMNS)
    elif buffer == 1:
        _move_strip(b, b_width, b_layer, b_page, b_offset, b_num_layers,
                    targets, targets_stride, sources, sources_stride, count, PAGE, TOKENS, COLUMNS)
    elif buffer == 2:
        _move_strip(c, c_width, c_layer, c_page, c_offset, c_num_layers,
                    targets, targets_stride, sources, sources_stride, count, PAGE, TOKENS, COLUMNS)
    else:
        _move_strip(d, d_width, d_layer, d_page, d_offset, d_num_layers,
                    targets, targets_stride, sources, sources_stride, count, PAGE, TOKENS, COLUMNS)
    # fmt: on


@Function
def _move_strip(
    base: tl.tensor,
    width: tl.tensor,
    layer_stride: tl.tensor,
    page_stride: tl.tensor,
    offset_stride: tl.tensor,
    num_layers: tl.tensor,
    targets: tl.tensor,
    targets_stride: tl.tensor,
    sources: tl.tensor,
    sources_stride: tl.tensor,
    count: tl.tensor,
    PAGE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if base is not None:
        first, layer = tl.program_id(0).to(tl.int64) * COLUMNS, tl.program_id(1).to(tl.int64)
        if (first < width) & (layer < num_layers):  # The grid fits the largest buffer.
            token, column = tl.arange(0, TOKENS).to(tl.int64), first + tl.arange(0, COLUMNS)
            wanted = token < count
            into = load_index(targets, targets_stride, token, wanted)
            out_of = load_index(sources, sources_stride, token, wanted)
            mask = (into > 0)[:, None] & (column < width)[None, :]
            strip = (base + column)[None, :]
            if layer_stride is not None:
                strip += layer * layer_stride
            bits = tl.load(strip + row_start(out_of, page_stride, offset_stride, PAGE)[:, None], mask=mask)
            tl.debug_barrier()  # Another thread of this instance may have yet to read the row that this one writes.
            tl.store(strip + row_start(into, page_stride, offset_stride, PAGE)[:, None], bits, mask=mask)
