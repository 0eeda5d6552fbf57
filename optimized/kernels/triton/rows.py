"""KV rows into a buffer and out of it.

Both sides are `[layers, tokens, heads, dim]`, seen as integers. An instance handles one tile of one layer:
TOKENS tokens by COLUMNS elements of the flattened `[heads, dim]` row. The masks cut the tile at both edges.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from kvconform.contract.pools import Scale
from kvconform.optimized.kernels.triton.cast import FORMATS, convert
from kvconform.optimized.kernels.triton.indexing import block_range, in_row, load_index
from kvconform.optimized.kernels.triton.jit import Function, blocks, kernel

TILE = 4096
MAX_COLUMNS = 1024
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def store(buffer: Tensor, slots: Tensor, rows: Tensor, scale: Scale) -> None:
    _launch(store_kernel, buffer, rows, slots, None if scale is None else scale_argument(scale, buffer.device))


def gather(buffer: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    rows = buffer.new_empty((len(buffer), len(slots), *buffer.shape[2:]), dtype=dtype)
    _launch(gather_kernel, rows, buffer, slots)
    return rows


def _launch(function: Function, dst: Tensor, src: Tensor, slots: Tensor, *scale: Any) -> None:
    layers, _, heads, dim = dst.shape
    columns = tile_columns(heads * dim)
    function.launch(
        (blocks(len(slots), TILE // columns), blocks(heads * dim, columns), layers),
        *(integers(dst), *strides(dst), integers(src), *strides(src), slots, slots.stride(0), len(slots), *scale),
        HEADS=heads,
        DIM=dim,
        TOKENS=TILE // columns,
        COLUMNS=columns,
        SRC=FORMATS[src.dtype],
        DST=FORMATS[dst.dtype],
    )


def tile_columns(width: int) -> int:
    return min(MAX_COLUMNS, 1 << (width - 1).bit_length())


def integers(values: Tensor) -> Tensor:
    return values.view(_INTEGER_OF_SIZE[values.itemsize])


def strides(rows: Tensor) -> tuple[int | None, ...]:
    """Gives the strides of `[layers, ..., heads, dim]`, with None for those that a kernel can do without.

    Those are a lone layer's, which would cause recompiles, and that of heads which follow each other with no gap.
    """
    (layers, *_, heads, dim), (layer, *between, head, element) = rows.shape, rows.stride()
    return layer if layers > 1 else None, *between, head if heads > 1 and head != dim * element else None, element


def paged_strides(pages: Tensor) -> tuple[int | None, ...]:
    """Gives the `strides` of `[layers, pages, page_size, heads, dim]`. Evenly spaced slots need none for pages."""
    (layer, page, offset, *in_a_row), page_size = strides(pages), pages.shape[2]
    if page_size == 1:
        return layer, None, page, *in_a_row
    return layer, None if page == page_size * pages.stride(2) else page, offset, *in_a_row


def scale_argument(scale: float | Tensor, device: torch.device) -> int | Tensor:
    """Gives a float32 tensor for a scale that is on a device, and the bits of a float32 for any other."""
    if type(scale) is not float and isinstance(scale, Tensor) and not scale.is_cpu:
        return scale if scale.dtype is torch.float32 and scale.device == device else scale.to(device, torch.float32)
    return _float32_bits(float(scale))


@lru_cache(maxsize=1024)  # A model may have a K scale and a V scale for each layer.
def _float32_bits(scale: float) -> int:
    return int(np.float32(scale).view(np.int32))  # The interpreter would keep a float in 64 bits.


# What these arguments say about alignment lets the compiler use wide loads and stores.
_LAYOUT = [f"{side}{part}" for side in ("dst", "src") for part in ("", "_layer", "_token", "_head", "_element")]


@kernel(*_LAYOUT)
def store_kernel(
    dst: tl.tensor,
    dst_layer: tl.tensor,
    dst_token: tl.tensor,
    dst_head: tl.tensor,
    dst_element: tl.tensor,
    src: tl.tensor,
    src_layer: tl.tensor,
    src_token: tl.tensor,
    src_head: tl.tensor,
    src_element: tl.tensor,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SRC: tl.constexpr,
    DST: tl.constexpr,
) -> None:
    token, column = block_range(0, TOKENS), block_range(1, COLUMNS)
    slot = load_index(slots, slots_stride, token, token < count)
    mask = (slot > 0)[:, None] & (column < HEADS * DIM)[None, :]  # Tokens past the end read as padding.
    bits = tl.load(tile(src, src_layer, src_token, src_head, src_element, token, column, DIM), mask=mask)
    target = tile(dst, dst_layer, dst_token, dst_head, dst_element, slot, column, DIM)
    tl.store(target, convert(bits, scale, SRC, DST).to(dst.dtype.element_ty), mask=mask)


@kernel(*_LAYOUT)
def gather_kernel(
    dst: tl.tensor,
    dst_layer: tl.tensor,
    dst_token: tl.tensor,
    dst_head: tl.tensor,
    dst_element: tl.tensor,
    src: tl.tensor,
    src_layer: tl.tensor,
    src_token: tl.tensor,
    src_head: tl.tensor,
    src_element: tl.tensor,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SRC: tl.constexpr,
    DST: tl.constexpr,
) -> None:
    token, column = block_range(0, TOKENS), block_range(1, COLUMNS)
    wanted = token < count
    slot = tl.maximum(load_index(slots, slots_stride, token, wanted), 0)  # A padding pair of a move may read -1.
    mask = wanted[:, None] & (column < HEADS * DIM)[None, :]
    bits = tl.load(tile(src, src_layer, src_token, src_head, src_element, slot, column, DIM), mask=mask)
    target = tile(dst, dst_layer, dst_token, dst_head, dst_element, token, column, DIM)
    tl.store(target, convert(bits, None, SRC, DST).to(dst.dtype.element_ty), mask=mask)


@Function
def tile(
    base: tl.tensor,
    layer_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    element_stride: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Gives the addresses of these tokens and columns. The grid's last axis counts layers, if there is a stride."""
    if layer_stride is not None:
        base += tl.program_id(2).to(tl.int64) * layer_stride
    return (base + token * token_stride)[:, None] + in_row(column, head_stride, element_stride, DIM)[None, :]
