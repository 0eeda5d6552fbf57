"""KV rows into a buffer and out of it.

Both sides are `[layers, tokens, heads, dim]`, seen as integers. An instance handles one tile of one layer:
TOKENS tokens by COLUMNS elements of the flattened `[heads, dim]` row. The masks cut the tile at both edges.
"""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from kvconform.contract.pools import Scale
from kvconform.optimized.kernels.triton.cast import EXPONENT_AND_MANTISSA, FNUZ_DTYPES, cast
from kvconform.optimized.kernels.triton.indexing import block_range, load_index
from kvconform.optimized.kernels.triton.jit import Function, blocks, kernel

TILE = 4096
MAX_COLUMNS = 1024


def store(buffer: Tensor, slots: Tensor, rows: Tensor, scale: Scale) -> None:
    scale_bits = scale_tensor = None
    if isinstance(scale, Tensor) and not scale.is_cpu:
        scale_tensor = scale.to(buffer.device, torch.float32)
    elif scale is not None:
        scale_bits = int(np.float32(float(scale)).view(np.int32))  # The interpreter would keep a float in 64 bits.
    _launch(store_kernel, buffer, rows, slots, scale_bits, scale_tensor)


def gather(buffer: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    rows = buffer.new_empty((len(buffer), len(slots), *buffer.shape[2:]), dtype=dtype)
    _launch(gather_kernel, rows, buffer, slots)
    return rows


def move(buffer: Tensor, targets: Tensor, sources: Tensor) -> None:
    """Gathers and then stores, in two launches: instances have no order, and a target may be another row's source."""
    store(buffer, targets, gather(buffer, sources, buffer.dtype), None)


def _launch(function: Function, dst: Tensor, src: Tensor, slots: Tensor, *scale: Any) -> None:
    layers, _, heads, dim = dst.shape
    columns = min(MAX_COLUMNS, 1 << (heads * dim - 1).bit_length())
    (src_exp, src_man), (dst_exp, dst_man) = (EXPONENT_AND_MANTISSA[src.dtype], EXPONENT_AND_MANTISSA[dst.dtype])
    function.launch(
        (blocks(len(slots), TILE // columns), blocks(heads * dim, columns), layers),
        *(*_pointer_and_strides(dst), *_pointer_and_strides(src), slots, slots.stride(0), len(slots), *scale),
        HEADS=heads,
        DIM=dim,
        TOKENS=TILE // columns,
        COLUMNS=columns,
        SRC_EXP=src_exp,
        SRC_MAN=src_man,
        DST_EXP=dst_exp,
        DST_MAN=dst_man,
        SRC_FNUZ=src.dtype in FNUZ_DTYPES,
        DST_FNUZ=dst.dtype in FNUZ_DTYPES,
    )


def _pointer_and_strides(rows: Tensor) -> tuple[Tensor | int, ...]:
    """Gives a kernel's arguments for the rows. A lone layer gets stride 0, as its real one would cause recompiles."""
    layer_stride, *others = rows.stride()
    bits = rows.view(getattr(torch, f"int{8 * rows.dtype.itemsize}"))
    return bits, layer_stride if len(rows) > 1 else 0, *others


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
    scale_bits: tl.tensor,
    scale_pointer: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SRC_EXP: tl.constexpr,
    SRC_MAN: tl.constexpr,
    DST_EXP: tl.constexpr,
    DST_MAN: tl.constexpr,
    SRC_FNUZ: tl.constexpr,
    DST_FNUZ: tl.constexpr,
) -> None:
    token, column = block_range(0, TOKENS), block_range(1, COLUMNS)
    slot = load_index(slots, slots_stride, token, token < count)
    mask = (slot > 0)[:, None] & (column < HEADS * DIM)[None, :]  # Tokens past the end read as padding.
    bits = tl.load(_tile(src, src_layer, src_token, src_head, src_element, token, column, DIM), mask=mask)
    if scale_pointer is not None:
        bits = cast(bits, tl.load(scale_pointer), SRC_EXP, SRC_MAN, DST_EXP, DST_MAN, SRC_FNUZ, DST_FNUZ)
    elif scale_bits is not None:
        bits = cast(
            bits, scale_bits.to(tl.float32, bitcast=True), SRC_EXP, SRC_MAN, DST_EXP, DST_MAN, SRC_FNUZ, DST_FNUZ
        )
    elif SRC_MAN != DST_MAN or SRC_FNUZ != DST_FNUZ:
        bits = cast(bits, None, SRC_EXP, SRC_MAN, DST_EXP, DST_MAN, SRC_FNUZ, DST_FNUZ)
    target = _tile(dst, dst_layer, dst_token, dst_head, dst_element, slot, column, DIM)
    tl.store(target, bits.to(dst.dtype.element_ty), mask=mask)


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
    SRC_EXP: tl.constexpr,
    SRC_MAN: tl.constexpr,
    DST_EXP: tl.constexpr,
    DST_MAN: tl.constexpr,
    SRC_FNUZ: tl.constexpr,
    DST_FNUZ: tl.constexpr,
) -> None:
    token, column = block_range(0, TOKENS), block_range(1, COLUMNS)
    slot = load_index(slots, slots_stride, token, token < count)
    mask = (token < count)[:, None] & (column < HEADS * DIM)[None, :]
    slot = tl.maximum(slot, 0)  # A padding pair of a move may have -1 as its source.
    bits = tl.load(_tile(src, src_layer, src_token, src_head, src_element, slot, column, DIM), mask=mask)
    if SRC_MAN != DST_MAN or SRC_FNUZ != DST_FNUZ:
        bits = cast(bits, None, SRC_EXP, SRC_MAN, DST_EXP, DST_MAN, SRC_FNUZ, DST_FNUZ)
    target = _tile(dst, dst_layer, dst_token, dst_head, dst_element, token, column, DIM)
    tl.store(target, bits.to(dst.dtype.element_ty), mask=mask)


@Function
def _tile(
    base: tl.tensor,
    layer_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    element_stride: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    in_row = column // DIM * head_stride + column % DIM * element_stride
    return base + tl.program_id(2).to(tl.int64) * layer_stride + token[:, None] * token_stride + in_row[None, :]
