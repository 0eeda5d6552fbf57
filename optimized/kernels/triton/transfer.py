"""Bytes between two paged buffers, each in a layout of its own. A GPU reaches pinned host memory directly.

An instance handles one tile of one layer: TOKENS rows by COLUMNS elements of the flattened `[heads, dim]` row.
The masks cut the tile at both edges.
"""

from typing import Any

import torch
import triton.language as tl

from kvconform.optimized.device import to_device
from kvconform.optimized.kernels import Rows
from kvconform.optimized.kernels.triton.indexing import block_range, in_row, load_index, row_start
from kvconform.optimized.kernels.triton.jit import blocks, kernel
from kvconform.optimized.kernels.triton.rows import TILE, integers, paged_strides, tile_columns


def copy(target: Rows, source: Rows, skip_padding: bool) -> None:
    layers, _, _, heads, dim = target.pages.shape
    on_device = source.pages if target.pages.is_cpu else target.pages
    count = next(len(side.slots) for side in (target, source) if side.slots is not None)
    columns = tile_columns(heads * dim)
    copy_kernel.launch(
        (blocks(count, TILE // columns), blocks(heads * dim, columns), layers),
        *(integers(on_device), *_arguments(target, on_device.device), *_arguments(source, on_device.device), count),
        DST_PAGE=target.pages.shape[2],
        SRC_PAGE=source.pages.shape[2],
        HEADS=heads,
        DIM=dim,
        TOKENS=TILE // columns,
        COLUMNS=columns,
        SKIP_PADDING=skip_padding,
    )


def _arguments(side: Rows, device: torch.device) -> tuple[Any, ...]:
    """Gives the kernel's arguments for one side."""
    slots = None if side.slots is None else to_device(side.slots, device)
    return integers(side.pages), *paged_strides(side.pages), slots, 0 if slots is None else slots.stride(0)


# What these arguments say about alignment lets the compiler use wide loads and stores.
_AXES = ("", "_layer", "_page", "_offset", "_head", "_element")


@kernel(*(side + axis for side in ("dst", "src") for axis in _AXES))
def copy_kernel(
    on_device: tl.tensor,  # Never read: the launch goes to the first argument's device.
    dst: tl.tensor,
    dst_layer: tl.tensor,
    dst_page: tl.tensor,
    dst_offset: tl.tensor,
    dst_head: tl.tensor,
    dst_element: tl.tensor,
    dst_slots: tl.tensor,
    dst_slots_stride: tl.tensor,
    src: tl.tensor,
    src_layer: tl.tensor,
    src_page: tl.tensor,
    src_offset: tl.tensor,
    src_head: tl.tensor,
    src_element: tl.tensor,
    src_slots: tl.tensor,
    src_slots_stride: tl.tensor,
    count: tl.tensor,
    DST_PAGE: tl.constexpr,
    SRC_PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SKIP_PADDING: tl.constexpr,
) -> None:
    token, column = block_range(0, TOKENS), block_range(1, COLUMNS)
    wanted = token < count
    into, out_of = token, token
    if dst_slots is not None:
        into = load_index(dst_slots, dst_slots_stride, token, wanted)
    if src_slots is not None:
        out_of = load_index(src_slots, src_slots_stride, token, wanted)
    if SKIP_PADDING:
        wanted = wanted & (into > 0)
    mask = wanted[:, None] & (column < HEADS * DIM)[None, :]
    if src_layer is not None:  # Both sides have the same number of layers.
        layer = tl.program_id(2).to(tl.int64)
        src, dst = src + layer * src_layer, dst + layer * dst_layer
    source = src + row_start(out_of, src_page, src_offset, SRC_PAGE)
    target = dst + row_start(into, dst_page, dst_offset, DST_PAGE)
    bits = tl.load(source[:, None] + in_row(column, src_head, src_element, DIM)[None, :], mask=mask)
    tl.store(target[:, None] + in_row(column, dst_head, dst_element, DIM)[None, :], bits, mask=mask)
