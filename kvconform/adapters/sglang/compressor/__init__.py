"""SGLang's compressor. Its planners and its step are GPU kernels, and have this contract's signatures."""

from types import SimpleNamespace
from typing import Any

import torch

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part
from kvconform.contract.compressor import CompressStepConfig, DecodePlanConfig, PrefillPlanConfig
from kvconform.engine.errors import UnsupportedError

_MODULE = "sglang.kernels.ops.attention.dsv4.compress"
_CHANNELS_PER_BLOCK = 128


def planner(sglang: Installation, cls: Any, config: Any) -> Any:
    """Its methods are static."""
    return cls


def step(sglang: Installation, compress_forward: Any, config: CompressStepConfig) -> SimpleNamespace:
    if config.head_dim % _CHANNELS_PER_BLOCK:
        raise UnsupportedError(f"SGLang's step needs a head_dim that is a multiple of {_CHANNELS_PER_BLOCK}")
    ratio = config.compress_ratio
    pool = sglang.find("mem_cache.deepseek_v4_compress_state:CompressStatePool")(
        size=config.size,
        ring_size=config.ring_size or (8 if ratio == 4 else ratio),
        overlap=ratio == 4,
        head_dim=config.head_dim,
        dtype=getattr(torch, config.dtype),
        device=sglang.device.type,
        enable_memory_saver=False,
        ratio=ratio,
    )
    rows = pool.kv_score_buffer.kv_score
    rows[:-1].zero_()  # SGLang leaves them unset.
    return SimpleNamespace(
        CompressorDecodePlan=sglang.find(f"{_MODULE}:CompressorDecodePlan"),
        CompressorPrefillPlan=sglang.find(f"{_MODULE}:CompressorPrefillPlan"),
        kv_score_buffer=rows.view(-1, ratio, rows.shape[-1]),
        compress_forward=compress_forward,
    )


def _obstacle(sglang: Installation) -> str | None:
    if sglang.device.type != "cuda":
        return "SGLang's kernels need a GPU"
    return None if sglang.version.release[:3] == (0, 5, 19) else "the adapter knows their signatures in 0.5.19 only"


PARTS = {
    DecodePlanConfig.component: Part(f"{_MODULE}:CompressorDecodePlan", planner, obstacle=_obstacle),
    PrefillPlanConfig.component: Part(f"{_MODULE}:CompressorPrefillPlan", planner, obstacle=_obstacle),
    CompressStepConfig.component: Part(f"{_MODULE}:compress_forward", step, obstacle=_obstacle),
}
