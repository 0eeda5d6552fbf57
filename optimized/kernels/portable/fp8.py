"""Casts between float32 and fp8 for a device that has none. They work on the bits, and never compute on fp8 itself.

A normal number differs between the two formats in its exponent's bias and the length of its mantissa. The subnormal
fp8 numbers are the first multiples of one step, and their bits count those steps. No tensor is shifted: an Ascend
910B does that on its slow AI CPU.
"""

import math

import torch
from torch import Tensor

_MANTISSA_BIAS_AND_LAST_CODE = {
    torch.float8_e4m3fn: (3, 7, 0x7E),
    torch.float8_e5m2: (2, 15, 0x7C),
    torch.float8_e4m3fnuz: (3, 8, 0x80),
    torch.float8_e5m2fnuz: (2, 16, 0x80),
}
"""The last code is what an overflow becomes: 448 in e4m3fn, and infinity in e5m2. The codes above it are NaN.

In an fnuz format, the last code is the one NaN. It has the bits that would be -0.
"""
_FNUZ_NAN = 0x80


def widen(values: Tensor) -> Tensor:
    """Gives fp8 values as float32."""
    mantissa, bias, last = _MANTISSA_BIAS_AND_LAST_CODE[values.dtype]
    bits = values.view(torch.int8).int()
    code = bits & 0x7F
    normal = (code * (1 << (23 - mantissa)) + ((127 - bias) << 23)).view(torch.float32)
    magnitude = torch.where(code < 1 << mantissa, code.float() * 2.0 ** (1 - bias - mantissa), normal)
    if values.dtype == torch.float8_e5m2:
        magnitude.masked_fill_(code == last, math.inf)
    if last == _FNUZ_NAN:
        return torch.where(bits < 0, -magnitude, magnitude).masked_fill_(bits == -_FNUZ_NAN, math.nan)
    magnitude.masked_fill_(code > last, math.nan)
    return (magnitude.view(torch.int32) | (bits & -(1 << 31))).view(torch.float32)


def narrow(wide: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds float32 values to the nearest of `dtype`, ties to even. A carry raises the exponent by itself."""
    mantissa, bias, last = _MANTISSA_BIAS_AND_LAST_CODE[dtype]
    bits, dropped = wide.view(torch.int32), 23 - mantissa
    magnitude = bits & 0x7FFF_FFFF
    unit = 1 << dropped
    carried = magnitude + (unit // 2 - 1 - ((127 - bias) << 23)) + (magnitude & unit != 0)
    normal = (carried & -unit) // unit
    # At 2**exponent, neighbouring float32 numbers are one subnormal step apart. So the sum rounds to whole steps.
    exponent = 1 - bias + dropped
    subnormal = (magnitude.view(torch.float32) + 2.0**exponent).view(torch.int32) - ((127 + exponent) << 23)
    code = torch.where(magnitude < (128 - bias) << 23, subnormal, normal).clamp_(max=last)
    if last == _FNUZ_NAN:  # A NaN has overflowed like any large value. Neither it nor a zero takes the input's sign.
        has_top_bit = torch.where(bits < 0, code > 0, code == last)
        return torch.where(has_top_bit, (code & 0x7F) - 0x80, code).to(torch.int8).view(dtype)
    code.masked_fill_(magnitude > 0x7F80_0000, 0x7F)
    return torch.where(bits < 0, code - 0x80, code).to(torch.int8).view(dtype)
