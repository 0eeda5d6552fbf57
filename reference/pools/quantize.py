"""The quantizers, which turn float rows `[tokens, width]` into e4m3 values with one scale for each group."""

import math

import torch
from torch import Tensor

from kvconform.reference.pools import preconditions
from kvconform.reference.pools.cast import cast

LIMITS = {torch.float8_e4m3fn: 448, torch.float8_e4m3fnuz: 224}
"""The magnitude to which a group's largest value is scaled. e4m3fnuz reaches 240, but servers stop at half of 448."""


def with_float_scales(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Quantizes groups of 128 as DSA does, and gives the values and their float32 scales.

    Every step is in float32. A zero stays a zero, even where `1 / scale` is infinite, and other values stop at the
    limit.

    Rules: dsa-pool.row.
    """
    groups, limit = _groups(rows, 128), LIMITS[dtype]
    scales = groups.abs().amax(dim=-1, keepdim=True) / limit
    scaled = torch.where(groups == 0, groups, groups * (1 / scales))
    return cast(scaled.clamp(-limit, limit), dtype).flatten(1), scales.flatten(1)


def with_power_of_two_scales(rows: Tensor, floor: float, dtype: torch.dtype, limit: int) -> tuple[Tensor, Tensor]:
    """Quantizes groups of 64 as DeepSeek-V4 does. Scale byte `c` means `2 ** (c - 127)`. Rules: dsv4-pool.quantize."""
    groups = _groups(rows, 64)
    peaks = groups.abs().amax(dim=-1, keepdim=True).clamp(min=floor)
    exponents = [math.ceil(math.log2(peak / limit)) for peak in peaks.flatten().tolist()]
    scales = torch.tensor([2.0**exponent for exponent in exponents], dtype=torch.float32).view(peaks.shape)
    codes = torch.tensor([exponent + 127 for exponent in exponents], dtype=torch.uint8).view(peaks.shape)
    return cast(groups / scales, dtype).flatten(1), codes.flatten(1)


def _groups(rows: Tensor, size: int) -> Tensor:
    wide = cast(rows, torch.float32)
    preconditions.quantize(wide)
    return torch.unflatten(wide, 1, (-1, size))
