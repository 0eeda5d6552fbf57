"""SGLang's DSA pool, and its HiSparse device pool."""

from typing import Any

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.kv_pools import arguments
from kvconform.adapters.sglang.part import Part, accepted
from kvconform.contract.dsa_pool import DsaConfig, HiSparseDsaConfig
from kvconform.engine.errors import UnsupportedError


def dsa(sglang: Installation, cls: Any, config: DsaConfig) -> Any:
    if config.page_size != 64:
        raise UnsupportedError("SGLang's DSA pool has pages of 64 slots")
    optional = dict(accepted(cls, skip_topk_layers=config.skip_topk_layers or None))
    if any(config.skip_topk_layers) and not optional:
        raise UnsupportedError(f"{cls.__name__} takes no skip_topk_layers")
    if isinstance(config, HiSparseDsaConfig):
        optional["host_to_device_ratio"] = config.host_to_device_ratio
    return cls(
        config.size,
        kv_lora_rank=config.kv_lora_rank,
        qk_rope_head_dim=config.qk_rope_head_dim,
        index_head_dim=128,
        kv_cache_dim=656 if config.packed else config.kv_lora_rank + config.qk_rope_head_dim,
        **arguments(sglang, config),
        **optional,
    )


def _left_out(sglang: Installation) -> list[str]:
    """A CPU copy waits for CUDA by name. Before 1.0, so does a transfer."""
    gone = ["get_index_k_continuous", "get_index_k_scale_continuous"] * (sglang.version.major >= 1)
    on_cuda = ["get_cpu_copy", "load_cpu_copy", *["transfer_values_on_device"] * (sglang.version.major < 1)]
    return gone + on_cuda * (sglang.device.type != "cuda")


PARTS = {
    DsaConfig.component: Part("mem_cache.memory_pool:DSATokenToKVPool", dsa, "dsa", left_out=_left_out),
    HiSparseDsaConfig.component: Part(
        "mem_cache.hisparse_memory_pool:HiSparseDSATokenToKVPool", dsa, left_out=_left_out
    ),
}
