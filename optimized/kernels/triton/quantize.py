"""Groups of values to e4m3fn or e4m3fnuz, each with a scale of its own.

An instance handles BLOCK whole groups, counted across tokens. The mask cuts the last block.
"""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from kvconform.optimized.kernels.triton.cast import EXPONENT_AND_MANTISSA, FNUZ_DTYPES, cast
from kvconform.optimized.kernels.triton.indexing import block_range
from kvconform.optimized.kernels.triton.jit import blocks, kernel
from kvconform.optimized.kernels.triton.rows import TILE, integers


def quantize(groups: Tensor, floor: float | None, fnuz_limit: int | None = None) -> tuple[Tensor, Tensor]:
    tokens, per_token, size = groups.shape
    values = groups.new_empty(groups.shape, dtype=torch.int8)
    scales = groups.new_empty((tokens, per_token), dtype=torch.float32 if floor is None else torch.uint8)
    exponent, mantissa = EXPONENT_AND_MANTISSA[groups.dtype]
    quantize_kernel.launch(
        (blocks(scales.numel(), TILE // size),),
        *(values, scales, integers(groups), *groups.stride(), scales.numel()),
        None if floor is None else int(np.float32(floor).view(np.int32)),
        PER_TOKEN=per_token,
        SIZE=size,
        BLOCK=TILE // size,
        EXP=exponent,
        MAN=mantissa,
        FNUZ=groups.dtype in FNUZ_DTYPES,
        LIMIT=fnuz_limit or 448,
    )
    return values.view(torch.float8_e4m3fnuz if fnuz_limit else torch.float8_e4m3fn), scales


@kernel("values", "src", "src_token", "src_group", "src_element")
def quantize_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    src: tl.tensor,
    src_token: tl.tensor,
    src_group: tl.tensor,
    src_element: tl.tensor,
    count: tl.tensor,
    floor_bits: tl.tensor,
    PER_TOKEN: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    EXP: tl.constexpr,
    MAN: tl.constexpr,
    FNUZ: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    group, element = block_range(0, BLOCK), tl.arange(0, SIZE).to(tl.int64)[None, :]
    wanted = group < count
    start = group // PER_TOKEN * src_token + group % PER_TOKEN * src_group
    given = tl.load(src + start[:, None] + element * src_element, mask=wanted[:, None], other=0)
    wide = cast(given, None, EXP, MAN, 8, 23, FNUZ, False)
    magnitude = wide & 0x7FFFFFFF
    # Magnitudes compare as their bits do. `tl.max` can be interpreted only if Triton was imported for that.
    peak = tl.reduce(magnitude, 1, tl.standard._elementwise_max)
    limit = tl.full([BLOCK], LIMIT, tl.float32)
    limit_bits = limit.to(tl.int32, bitcast=True)
    if floor_bits is None:
        scale = tl.math.div_rn(peak.to(tl.float32, bitcast=True), limit)
        inverse = tl.math.div_rn(tl.full([BLOCK], 1, tl.float32), scale)
    else:
        # The bits' difference has that of the exponents. It is rounded up if the peak's mantissa is above the limit's.
        scale = ((tl.maximum(peak, floor_bits) - limit_bits + 0x7FFFFF) >> 23) + 127
        inverse = ((254 - scale) << 23).to(tl.float32, bitcast=True)
    product = (magnitude.to(tl.float32, bitcast=True) * inverse[:, None]).to(tl.int32, bitcast=True)
    # A tiny scale has an infinite inverse, which must neither turn a zero into NaN nor overflow e4m3fnuz.
    scaled = tl.where(magnitude == 0, 0, tl.minimum(product, limit_bits[:, None]))
    narrow = cast(scaled | (wide ^ magnitude), None, 8, 23, 4, 3, False, LIMIT != 448)
    tl.store(values + group[:, None] * SIZE + element, narrow.to(tl.int8), mask=wanted[:, None])
    tl.store(scales + group, scale.to(scales.dtype.element_ty), mask=wanted)
