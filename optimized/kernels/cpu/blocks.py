"""The block-scaled quantizer, on as many rows at a time as stay in a core's cache."""

import torch
from torch import Tensor

from kvconform.contract.pools.scaled import KvFormat
from kvconform.optimized.kernels.portable import blocks as portable

_CHUNK_VALUES = 1 << 17


def quantize_blocks(rows: Tensor, kv_format: KvFormat) -> tuple[Tensor, Tensor]:
    step = max(_CHUNK_VALUES // rows[0].numel(), 1)
    pieces = [portable.quantize_blocks(some, kv_format) for some in torch.split(rows, step)]
    values, scales = (torch.cat(kind) for kind in zip(*pieces, strict=True))
    return values, scales
