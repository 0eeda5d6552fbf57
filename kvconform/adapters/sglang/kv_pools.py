"""SGLang's MHA and MLA pools."""

from typing import Any

import torch

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, accepted
from kvconform.contract import MhaConfig, MlaConfig
from kvconform.contract.configs import KvPoolConfig
from kvconform.engine.errors import UnsupportedError


def arguments(sglang: Installation, config: KvPoolConfig) -> dict[str, Any]:
    """The keywords that all of SGLang's KV pools take, after the size."""
    return {
        "page_size": config.page_size,
        "dtype": getattr(torch, config.dtype),
        "layer_num": config.layer_num,
        "device": str(sglang.device),
        "enable_memory_saver": False,
        "start_layer": config.start_layer,
        "end_layer": config.start_layer + config.layer_num - 1,
    }


def mha(sglang: Installation, cls: Any, config: MhaConfig) -> Any:
    """SGLang 0.5.19 passes a platform's pool neither of the optional keywords, so that pool need not take them."""
    v_head_dim = config.v_head_dim or config.head_dim
    optional = accepted(cls, v_head_dim=v_head_dim, enable_kv_cache_copy=True)
    if v_head_dim != config.head_dim and "v_head_dim" not in optional:
        raise UnsupportedError(f"{cls.__name__} takes no v_head_dim")
    return cls(config.size, head_num=config.head_num, head_dim=config.head_dim, **arguments(sglang, config), **optional)


def mla(sglang: Installation, cls: Any, config: MlaConfig) -> Any:
    widths = {"kv_lora_rank": config.kv_lora_rank, "qk_rope_head_dim": config.qk_rope_head_dim}
    return cls(config.size, **widths, **arguments(sglang, config), **accepted(cls, index_head_dim=None))


_ASCEND = "hardware_backend.npu.memory_pool_npu"
PARTS = {
    MhaConfig.component: Part("mem_cache.memory_pool:MHATokenToKVPool", mha, "mha", f"{_ASCEND}:NPUMHATokenToKVPool"),
    MlaConfig.component: Part("mem_cache.memory_pool:MLATokenToKVPool", mla, "mla", f"{_ASCEND}:NPUMLATokenToKVPool"),
}
