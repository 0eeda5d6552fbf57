"""SGLang's pool of full-attention and linear layers."""

from collections.abc import Callable
from typing import Any

import torch

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, accepted, takes
from kvconform.adapters.sglang.pools import HeadMajor, declared_limits, limit_mha, limit_mla
from kvconform.contract import MlaConfig
from kvconform.contract.pools.hybrid_linear import HybridLinearConfig

_STOCK = "mem_cache.memory_pool:HybridLinearKVPool"


@declared_limits()
def hybrid_linear(
    sglang: Installation, cls: Any, config: HybridLinearConfig, create: Callable[..., Any], mamba_pool: Any = None
) -> Any:
    """SGLang's class builds its inner pool itself. A plain pool of that config shows where its heads lie."""
    names = ("size", "page_size", "head_num", "head_dim", "use_mla", "kv_lora_rank", "qk_rope_head_dim", "start_layer")
    kind = "mla" if config.use_mla else "mha"
    inner = sglang.handed_over(kind)
    if inner is None and sglang.device.type == "npu":
        inner = sglang.find(f"hardware_backend.npu.memory_pool_npu:NPU{kind.upper()}TokenToKVPool")
    pool = cls(
        **{name: getattr(config, name) for name in names},
        dtype=getattr(torch, config.dtype),
        full_attention_layer_ids=list(config.full_attention_layer_ids),
        device=sglang.device.type,
        mamba_pool=mamba_pool or create(config.table()).mamba_pool,
        **accepted(cls, enable_kv_cache_copy=True, enable_kvcache_transpose=False, full_kv_pool_class=inner),
    )
    if isinstance(full := config.full(), MlaConfig):
        limit_mla(sglang, pool.full_kv_pool)
        return pool
    limit_mha(sglang, pool.full_kv_pool, full)
    plain = create(full)
    is_head_major = isinstance(plain, HeadMajor) and type(plain.wrapped) is type(pool.full_kv_pool)
    return HeadMajor(pool, plain._head_axis) if is_head_major else pool


def _obstacle(sglang: Installation) -> str | None:
    if sglang.has(_STOCK) and not takes(sglang.find(_STOCK), "start_layer"):
        return "this SGLang's hybrid pool takes no start_layer"
    return None


def _left_out(sglang: Installation) -> tuple[str, ...]:
    """The Ascend pools have known defects in these calls. The cases of `pool.mha` and `pool.mla` show them."""
    broken = ("move_kv_cache", "set_mla_kv_buffer", "get_mla_kv_buffer", "layer_waits_of_parts")
    return broken if sglang.device.type == "npu" else ()


_MEMBERS = ("move_kv_cache", "get_cpu_copy", "load_cpu_copy", "get_state_buf_infos", "set_mla_kv_buffer")
PARTS = {
    HybridLinearConfig.component: Part(_STOCK, hybrid_linear, obstacle=_obstacle, left_out=_left_out, members=_MEMBERS)
}
