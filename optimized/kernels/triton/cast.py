"""Casts between float formats, in integer arithmetic.

Triton's own casts round one way in the interpreter and another on hardware, and not every GPU has both fp8
types. A format is given by its exponent and mantissa bits. e4m3fn has no infinity. A flag marks the fnuz
formats, whose bias is greater by 1, and which have no infinity, no negative zero and only the NaN 0x80.
"""

import torch
import triton.language as tl

from kvconform.optimized.kernels.triton.jit import Function

EXPONENT_AND_MANTISSA = {
    torch.float32: (8, 23),
    torch.bfloat16: (8, 7),
    torch.float16: (5, 10),
    torch.float8_e5m2: (5, 2),
    torch.float8_e4m3fn: (4, 3),
    torch.float8_e5m2fnuz: (5, 2),
    torch.float8_e4m3fnuz: (4, 3),
}
FNUZ_DTYPES = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FORMATS = {
    dtype: (dtype in FNUZ_DTYPES) << 16 | exponent << 8 | mantissa
    for dtype, (exponent, mantissa) in EXPONENT_AND_MANTISSA.items()
}
"""Each format as one constant for a kernel. Its bytes are the fnuz flag, the exponent bits and the mantissa bits."""


@Function
def convert(bits: tl.tensor, scale: tl.tensor, SRC: tl.constexpr, DST: tl.constexpr) -> tl.tensor:
    """Casts between two of `FORMATS`, if they differ. `scale` is None, a float32's address, or a float32's bits."""
    if SRC != DST:
        if scale is None:
            divisor: tl.constexpr = None
        elif scale.dtype.is_ptr():
            divisor = tl.load(scale)
        else:
            divisor = scale.to(tl.float32, bitcast=True)
        bits = cast(bits, divisor, SRC >> 8 & 255, SRC & 255, DST >> 8 & 255, DST & 255, SRC > 0xFFFF, DST > 0xFFFF)
    return bits


@Function
def cast(
    bits: tl.tensor,
    scale: tl.tensor,
    SRC_EXP: tl.constexpr,
    SRC_MAN: tl.constexpr,
    DST_EXP: tl.constexpr,
    DST_MAN: tl.constexpr,
    SRC_FNUZ: tl.constexpr = False,
    DST_FNUZ: tl.constexpr = False,
) -> tl.tensor:
    """Turns one format's bits, given as signed integers, into the other's, in the low bits of an int32.

    `scale` is a positive float32 or None. So only the magnitude is worked on, and the sign is put back at the end.
    """
    bits = bits.to(tl.int32)
    source = bits & ((1 << (SRC_EXP + SRC_MAN)) - 1)
    wide = _widen(source, SRC_EXP, SRC_MAN, SRC_FNUZ)
    is_nan = bits == -0x80 if SRC_FNUZ else source > (0x7E if SRC_EXP == 4 else ((1 << SRC_EXP) - 1) << SRC_MAN)
    if scale is not None:
        quotient = tl.math.div_rn(wide.to(tl.float32, bitcast=True), scale)
        source = _narrow(quotient.to(tl.int32, bitcast=True), SRC_EXP, SRC_MAN, SRC_FNUZ)
        wide = _widen(source, SRC_EXP, SRC_MAN, SRC_FNUZ)
        if SRC_FNUZ:
            is_nan = is_nan | (source == 0x80)

    sign = (bits >> 31) << (DST_EXP + DST_MAN)
    if SRC_FNUZ:
        sign = tl.where((source & 0x7F) == 0, 0, sign)
    nan = (0x80 if DST_FNUZ else 0x7F) if DST_EXP + DST_MAN == 7 else ((2 << DST_EXP) - 1) << (DST_MAN - 1)
    result = tl.where(is_nan, nan, _narrow(wide, DST_EXP, DST_MAN, DST_FNUZ))
    if DST_FNUZ:
        sign = tl.where(result == 0, 0, sign)
    return result | sign


@Function
def _widen(magnitude: tl.tensor, EXP: tl.constexpr, MAN: tl.constexpr, FNUZ: tl.constexpr = False) -> tl.tensor:
    """Gives the float32 bits of the same number."""
    wide = magnitude << (23 - MAN)
    if EXP < 8:
        BIAS: tl.constexpr = (1 << (EXP - 1)) - (0 if FNUZ else 1)
        subnormal = magnitude.to(tl.float32) * (1.0 / (1 << (BIAS - 1 + MAN)))
        wide = tl.where(magnitude >> MAN == 0, subnormal.to(tl.int32, bitcast=True), wide + ((127 - BIAS) << 23))
        if EXP == 5 and not FNUZ:
            wide = tl.where(magnitude >> MAN == 31, 0x7F800000, wide)
    return wide


@Function
def _narrow(wide: tl.tensor, EXP: tl.constexpr, MAN: tl.constexpr, FNUZ: tl.constexpr = False) -> tl.tensor:
    """Rounds float32 bits to nearest, ties to even. A carry out of the mantissa raises the exponent by itself."""
    if MAN < 23:
        wide_exponent = tl.maximum(wide >> 23, 1)
        significand = wide - ((wide_exponent - 1) << 23)
        exponent = wide_exponent - (127 if FNUZ else 128) + (1 << (EXP - 1))
        unrounded = significand + ((tl.maximum(exponent, 1) - 1) << 23)
        # A subnormal result drops more bits. Dropping 25 leaves 0 of any significand.
        dropped = tl.minimum(23 - MAN + tl.maximum(1 - exponent, 0), 25)
        one = tl.full(wide.shape, 1, tl.int32)
        rounded = (unrounded + (one << (dropped - 1)) - 1 + ((unrounded >> dropped) & 1)) >> dropped
        wide = tl.minimum(rounded, 0x80 if FNUZ else 0x7E if EXP == 4 else ((1 << EXP) - 1) << MAN)
    return wide
