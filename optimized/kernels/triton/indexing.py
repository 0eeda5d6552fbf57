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
