"""The cast that a pool applies to what it stores.

The rounding is spelled out in float64, where every step is exact, because PyTorch's own rule for overflow
and NaN differs between releases and devices.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kvconform.contract.pools import Scale
from kvconform.reference.pools import preconditions


class Format(NamedTuple):
    """The facts about a floating-point dtype that rounding to it needs."""

    mantissa_bits: int
    least_exponent: int  # Of the smallest normal number. Below it, the spacing stays the same.
    largest: float
    overflow: float  # What a magnitude above `largest` becomes, after rounding.
    nan_bits: int
    bits_dtype: torch.dtype
    is_fnuz: bool = False  # Its zero and its NaN have no sign. The NaN has the bits that -0 has elsewhere.


FORMATS = {
    torch.float32: Format(23, -126, (2 - 2**-23) * 2.0**127, math.inf, 0x7FC00000, torch.int32),
    torch.float16: Format(10, -14, 65504, math.inf, 0x7E00, torch.int16),
    torch.bfloat16: Format(7, -126, (2 - 2**-7) * 2.0**127, math.inf, 0x7FC0, torch.int16),
    torch.float8_e4m3fn: Format(3, -6, 448, 448, 0x7F, torch.int8),
    torch.float8_e5m2: Format(2, -14, 57344, math.inf, 0x7F, torch.int8),
    torch.float8_e4m3fnuz: Format(3, -7, 240, math.nan, -0x80, torch.int8, is_fnuz=True),
    torch.float8_e5m2fnuz: Format(2, -15, 57344, math.nan, -0x80, torch.int8, is_fnuz=True),
}


def as_bits(values: Tensor) -> Tensor:
    """Views the same memory as signed integers, so that copies keep every bit."""
    return values.view(FORMATS[values.dtype].bits_dtype)


def cast(values: Tensor, dtype: torch.dtype, scale: Scale = None) -> Tensor:
    """Converts values to `dtype`. Values that have it already are kept as they are, and the scale is ignored.

    Others are divided by the scale in float32 and rounded back to their own dtype, then rounded to `dtype`. A NaN
    becomes the one NaN that `FORMATS` gives for `dtype`. Every result has the sign of its input, but a zero or a NaN
    loses it in an fnuz format.

    Rules: pool.cast, pool.cast-nan, pool.store.
    """
    preconditions.cast(values.dtype, dtype)
    if values.dtype == dtype:
        return values
    magnitude = values.double().abs()
    if scale is not None:
        divisor = _round(torch.tensor(float(scale), dtype=torch.float64), torch.float32)
        preconditions.scale(float(scale), float(divisor))
        magnitude = _round(_round(magnitude / divisor, torch.float32), values.dtype)
    rounded = _round(magnitude, dtype)
    is_negative = (as_bits(values) < 0) & _has_a_sign(magnitude, values.dtype) & _has_a_sign(rounded, dtype)

    target = FORMATS[dtype]
    bits = as_bits(rounded.to(dtype))  # Exact: the value is one that `dtype` has.
    bits = torch.where(rounded.isnan(), target.nan_bits, bits)
    sign_bit = torch.iinfo(target.bits_dtype).min
    return torch.where(is_negative, bits | sign_bit, bits).view(dtype)


def _has_a_sign(magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    """Marks the magnitudes that `dtype` has with either sign. Rules: pool.cast, pool.cast-nan."""
    is_zero_or_nan = (magnitude == 0) | magnitude.isnan()
    return ~(is_zero_or_nan & FORMATS[dtype].is_fnuz)


def _round(magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds float64 magnitudes to the nearest value of `dtype`, ties to even. Rules: pool.cast-overflow."""
    target = FORMATS[dtype]
    exponent = (torch.frexp(magnitude).exponent - 1).clamp(min=target.least_exponent)
    spacing = 2.0 ** (exponent - target.mantissa_bits).double()
    rounded = torch.round(magnitude / spacing) * spacing
    return torch.where(rounded > target.largest, target.overflow, rounded)
