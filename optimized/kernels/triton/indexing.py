"""Index arithmetic that all kernels share. It is 64-bit from the first step, so no offset can wrap."""

import triton.language as tl

from kvconform.optimized.kernels.triton.jit import Function


@Function
def block_range(axis: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Gives the items that this program instance handles along one axis of the grid."""
    return tl.program_id(axis).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@Function
def load_index(vector: tl.tensor, stride: tl.tensor, item: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads items of a strided index vector as int64. Masked items read as 0."""
    return tl.load(vector + item * stride, mask=mask, other=0).to(tl.int64)


@Function
def in_row(column: tl.tensor, head_stride: tl.tensor, element_stride: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Gives the offsets of columns of a flattened `[heads, dim]` row. Heads with no gap between them have no stride."""
    if head_stride is None:
        offset = column * element_stride
    else:
        offset = column // DIM * head_stride + column % DIM * element_stride
    return offset


@Function
def row_start(slot: tl.tensor, page_stride: tl.tensor, offset_stride: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """Gives the offsets of these slots' rows. Pages with no gap between them have no stride."""
    return slot * offset_stride if page_stride is None else slot // PAGE * page_stride + slot % PAGE * offset_stride
