"""The cast that a pool applies to what it stores.

The rounding is spelled out in float64, where every step is exact, because PyTorch's own rule for overflow
and NaN differs between releases and devices.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kvconform.contract.pools import Scale
from kvconform.reference.preconditions import require


class Format(NamedTuple):
    mantissa_bits: int
    least_exponent: int  # Of the smallest normal number. Below it, the spacing stays the same.
    largest: float
    overflow: float  # What a magnitude above `largest` becomes, after rounding.
    nan_bits: int
    bits_dtype: torch.dtype


FORMATS = {
    torch.float32: Format(23, -126, (2 - 2**-23) * 2.0**127, math.inf, 0x7FC00000, torch.int32),
    torch.float16: Format(10, -14, 65504, math.inf, 0x7E00, torch.int16),
    torch.bfloat16: Format(7, -126, (2 - 2**-7) * 2.0**127, math.inf, 0x7FC0, torch.int16),
    torch.float8_e4m3fn: Format(3, -6, 448, 448, 0x7F, torch.int8),
    torch.float8_e5m2: Format(2, -14, 57344, math.inf, 0x7F, torch.int8),
}


def as_bits(values: Tensor) -> Tensor:
    """The same memory as signed integers, so that copies keep every bit."""
    return values.view(FORMATS[values.dtype].bits_dtype)


def cast(values: Tensor, dtype: torch.dtype, scale: Scale = None) -> Tensor:
    """Values that already have `dtype` are kept as they are, and the scale is ignored.

    Otherwise they are divided by the scale in float32 and rounded back to their own dtype, then rounded to
    `dtype`. A NaN becomes that dtype's one NaN above. Every result has the sign of its input.
    """
    for used in (values.dtype, dtype):
        require(used in FORMATS, f"{used} is not a dtype of KV rows")
    if values.dtype == dtype:
        return values
    magnitude = values.double().abs()
    if scale is not None:
        divisor = _round(torch.tensor(float(scale), dtype=torch.float64), torch.float32)
        require(0 < float(divisor) < math.inf, f"scale {float(scale)} is not a finite, positive float32")
        magnitude = _round(_round(magnitude / divisor, torch.float32), values.dtype)

    target = FORMATS[dtype]
    bits = as_bits(_round(magnitude, dtype).to(dtype))  # Exact: the value is one that `dtype` has.
    bits = torch.where(magnitude.isnan(), target.nan_bits, bits)
    sign_bit = torch.iinfo(target.bits_dtype).min
    return torch.where(as_bits(values) < 0, bits | sign_bit, bits).view(dtype)


def _round(magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    """To the nearest value of `dtype`, ties to even."""
    target = FORMATS[dtype]
    exponent = (torch.frexp(magnitude).exponent - 1).clamp(min=target.least_exponent)
    spacing = 2.0 ** (exponent - target.mantissa_bits).double()
    rounded = torch.round(magnitude / spacing) * spacing
    return torch.where(rounded > target.largest, target.overflow, rounded)
