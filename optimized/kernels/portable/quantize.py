"""Groups of values to e4m3fn or e4m3fnuz, each with a scale of its own."""

import numpy as np
import torch
from torch import Tensor

from kvconform.optimized.kernels.portable.rows import carried, cast, widen


def quantize(groups: Tensor, floor: float | None, fnuz_limit: int | None = None) -> tuple[Tensor, Tensor]:
    dtype, limit = (torch.float8_e4m3fnuz, fnuz_limit) if fnuz_limit else (torch.float8_e4m3fn, 448)
    wide = widen(groups)
    peaks = wide.abs().amax(dim=-1, keepdim=True)
    if floor is None:
        # A divisor on the device: given a host number, CUDA multiplies by the reciprocal.
        scales = peaks / peaks.new_full((), limit)
        scaled = torch.where(wide == 0, wide, wide * scales.reciprocal())
        if fnuz_limit:  # A tiny scale has an infinite reciprocal, and this format does not saturate.
            scaled.clamp_(-limit, limit)
    else:
        # The bits' difference has that of the exponents. It is rounded up if the peak's mantissa is above the limit's.
        offset = 0x7FFFFF - int(np.float32(limit).view(np.int32))
        codes = ((peaks.clamp(min=floor).view(torch.int32) + offset) >> 23) + 127
        scales, scaled = codes.to(torch.uint8), wide * ((254 - codes) << 23).view(torch.float32)
    values = carried(cast(scaled, dtype, None)).contiguous()
    return values.view(dtype), scales[..., 0].contiguous()
