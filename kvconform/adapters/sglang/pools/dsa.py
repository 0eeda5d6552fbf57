"""SGLang's DSA pool, and its HiSparse device pool."""

from typing import Any

import torch
from torch import Tensor

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.limits import limit, packed_obstacle, refuse
from kvconform.adapters.sglang.part import Part, accepted, not_on_ascend
from kvconform.adapters.sglang.pools import arguments, limit_mla
from kvconform.contract.pools.dsa import DsaConfig, HiSparseDsaConfig
from kvconform.engine.errors import UnsupportedError


def check_index_layout(sglang: Installation) -> None:
    if sglang.on_rocm and sglang.find("layers.attention.dsa.utils:aiter_can_use_preshuffle_paged_mqa")():
        raise UnsupportedError(
            "with aiter, SGLang stores index keys in shuffled tiles; SGLANG_DSA_HIP_DISABLE_PRESHUFFLE=1 turns that off"
        )


def dsa(sglang: Installation, cls: Any, config: DsaConfig) -> Any:
    check_index_layout(sglang)
    if config.page_size != (page_size := 1 if sglang.on_rocm else 64):
        raise UnsupportedError(f"on this device SGLang's DSA pool has the page size {page_size}")
    if sglang.on_rocm and config.packed:
        raise UnsupportedError("on ROCm, SGLang stores a DSA row in fp8 with no scales, and not packed")
    if config.packed and config.dtype != "float8_e4m3fn":
        raise UnsupportedError("SGLang packs a DSA row in float8_e4m3fn only")
    optional = dict(accepted(cls, skip_topk_layers=config.skip_topk_layers or None))
    if any(config.skip_topk_layers) and not optional:
        raise UnsupportedError(f"{cls.__name__} takes no skip_topk_layers")
    if isinstance(config, HiSparseDsaConfig):
        optional["host_to_device_ratio"] = config.host_to_device_ratio
    pool = cls(
        config.size,
        kv_lora_rank=config.kv_lora_rank,
        qk_rope_head_dim=config.qk_rope_head_dim,
        index_head_dim=128,
        kv_cache_dim=656 if config.packed else config.kv_lora_rank + config.qk_rope_head_dim,
        **arguments(sglang, config),
        **optional,
    )
    limit_mla(sglang, pool)
    refuse(pool, ["set_index_k_scale_buffer"], packed_obstacle(sglang, config.fp8_dtype))
    if config.packed:
        limit(pool, ["set_mla_kv_buffer"], _not_bfloat16)
    return pool


def _not_bfloat16(layer: Any, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> str | None:
    """SGLang's quantizer copies the bytes of the rope part, with no cast."""
    return None if cache_k_rope.dtype == torch.bfloat16 else "SGLang packs a DSA row from bfloat16 only"


def _obstacle(sglang: Installation) -> str | None:
    """On Ascend, a DSA model gets the MLA pool with index keys, unless a platform hands over a pool."""
    reason = not_on_ascend(sglang)
    return None if reason and sglang.handed_over("dsa") else reason


def _left_out(sglang: Installation) -> list[str]:
    """A CPU copy waits for CUDA by name. Before 1.0, so does a transfer."""
    on_cuda = ["get_cpu_copy", "load_cpu_copy", *["transfer_values_on_device"] * (sglang.version.major < 1)]
    return on_cuda * (sglang.device.type != "cuda")


_GONE = ("get_index_k_continuous", "get_index_k_scale_continuous")
PARTS = {
    DsaConfig.component: Part(
        "mem_cache.memory_pool:DSATokenToKVPool", dsa, "dsa", obstacle=_obstacle, left_out=_left_out, members=_GONE
    ),
    HiSparseDsaConfig.component: Part(
        "mem_cache.hisparse_memory_pool:HiSparseDSATokenToKVPool",
        dsa,
        obstacle=not_on_ascend,
        left_out=_left_out,
        members=_GONE,
    ),
}
