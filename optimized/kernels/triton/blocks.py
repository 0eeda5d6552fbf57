"""Rows to the value bytes and scale bytes of a block-scaled format. Magnitudes are compared as their float32 bits.

An instance handles BLOCK whole blocks, counted across heads and tokens. The mask cuts the last of those. It loads a
block's even and odd elements apart, so that each pair of 4-bit codes meets in one lane.
"""

import torch
import triton.language as tl
from torch import Tensor

from kvconform.contract.pools.scaled import KvFormat
from kvconform.optimized.kernels.portable.blocks import POWERS_OF_TWO
from kvconform.optimized.kernels.triton.cast import EXPONENT_AND_MANTISSA, cast
from kvconform.optimized.kernels.triton.indexing import block_range
from kvconform.optimized.kernels.triton.jit import Function, blocks, kernel
from kvconform.optimized.kernels.triton.rows import TILE, integers


def quantize_blocks(rows: Tensor, kv_format: KvFormat) -> tuple[Tensor, Tensor]:
    tokens, heads, dim = rows.shape
    size, value_bytes = (32, dim) if kv_format == "mxfp8" else (16, dim // 2)
    values = rows.new_empty((tokens, heads, value_bytes), dtype=torch.uint8)
    scales = rows.new_empty((tokens, heads, dim // size), dtype=torch.uint8)
    (exponent, mantissa), (carry, least) = EXPONENT_AND_MANTISSA[rows.dtype], POWERS_OF_TWO.get(kv_format, (0, 0))
    quantize_blocks_kernel.launch(
        (blocks(scales.numel(), TILE // size),),
        *(values, scales, integers(rows), *rows.stride(), scales.numel()),
        HEADS=heads,
        PER_HEAD=dim // size,
        SIZE=size,
        BLOCK=TILE // size,
        CARRY=carry,
        LEAST=least,
        EXP=exponent,
        MAN=mantissa,
    )
    return values, scales


@kernel("values", "src", "src_token", "src_head", "src_element")
def quantize_blocks_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    src: tl.tensor,
    src_token: tl.tensor,
    src_head: tl.tensor,
    src_element: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    PER_HEAD: tl.constexpr,
    SIZE: tl.constexpr,  # Blocks of 32 have 8-bit values, and blocks of 16 have 4-bit values.
    BLOCK: tl.constexpr,
    CARRY: tl.constexpr,
    LEAST: tl.constexpr,  # 0 stands for e4m3fn scales.
    EXP: tl.constexpr,
    MAN: tl.constexpr,
) -> None:
    block, pair = block_range(0, BLOCK), tl.arange(0, SIZE // 2).to(tl.int64)[None, :]
    wanted, head = block < count, block // PER_HEAD
    start = head // HEADS * src_token + head % HEADS * src_head + block % PER_HEAD * SIZE * src_element
    at = src + start[:, None] + 2 * pair * src_element
    even = cast(tl.load(at, mask=wanted[:, None], other=0), None, EXP, MAN, 8, 23)
    odd = cast(tl.load(at + src_element, mask=wanted[:, None], other=0), None, EXP, MAN, 8, 23)
    # `tl.max` can be interpreted only if Triton was imported for that.
    peak = tl.reduce(tl.maximum(even & 0x7FFFFFFF, odd & 0x7FFFFFFF), 1, tl.standard._elementwise_max)
    finite = peak < 0x7F800000
    peak = tl.where(finite, peak, 0)
    even, odd = tl.where(finite[:, None], even, 0), tl.where(finite[:, None], odd, 0)
    if LEAST > 0:
        code = tl.maximum((peak + CARRY) >> 23, LEAST)
        scale = code << 23
    else:
        sixth = tl.math.div_rn(peak.to(tl.float32, bitcast=True), tl.full([BLOCK], 6, tl.float32))
        code = tl.maximum(cast(sixth.to(tl.int32, bitcast=True), None, 8, 23, 4, 3), 1)
        scale = cast(code, None, 4, 3, 8, 23)
    tl.store(scales + block, tl.where(finite, code, 0xFF if LEAST > 0 else 0x7F).to(tl.uint8), mask=wanted)
    if SIZE == 32:
        inverse = ((254 - code) << 23).to(tl.float32, bitcast=True)[:, None]
        into = values + block[:, None] * SIZE + 2 * pair
        tl.store(into, _in_eight_bits(even, inverse), mask=wanted[:, None])
        tl.store(into + 1, _in_eight_bits(odd, inverse), mask=wanted[:, None])
    else:
        factor = scale.to(tl.float32, bitcast=True)[:, None]
        both = _in_four_bits(even, factor, LEAST > 0) | (_in_four_bits(odd, factor, LEAST > 0) << 4)
        tl.store(values + block[:, None] * (SIZE // 2) + pair, both.to(tl.uint8), mask=wanted[:, None])


@Function
def _in_eight_bits(bits: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """Gives the e4m3fn byte of each value times a power of two."""
    product = bits.to(tl.float32, bitcast=True) * inverse
    return cast(product.to(tl.int32, bitcast=True), None, 8, 23, 4, 3).to(tl.uint8)


@Function
def _in_four_bits(bits: tl.tensor, scale: tl.tensor, TIES_AWAY: tl.constexpr) -> tl.tensor:
    """Counts the midpoints between codes that each value has passed. Times a scale, each is exact in float32.

    A tie that goes to even stays below every other midpoint, and a value that then rounds to zero loses its sign.
    """
    magnitude = bits & 0x7FFFFFFF
    lowered = magnitude if TIES_AWAY else magnitude - 1
    code = _reaches(lowered, scale * 0.25) + _reaches(magnitude, scale * 0.75) + _reaches(lowered, scale * 1.25)
    code += _reaches(magnitude, scale * 1.75) + _reaches(lowered, scale * 2.5) + _reaches(magnitude, scale * 3.5)
    code += _reaches(lowered, scale * 5.0)
    return tl.where((bits < 0) & ((magnitude if TIES_AWAY else code) != 0), code + 8, code)


@Function
def _reaches(magnitude: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return (magnitude >= limit.to(tl.int32, bitcast=True)).to(tl.int32)
