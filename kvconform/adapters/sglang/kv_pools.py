"""SGLang's MHA and MLA pools."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, Wrapper, accepted
from kvconform.contract import MhaConfig, MlaConfig
from kvconform.contract.configs import KvPoolConfig
from kvconform.contract.mla_indexed import MlaIndexedConfig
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


class HeadMajor(Wrapper):
    """A pool that has its heads on an earlier axis. The getters give views with them second to last."""

    def __init__(self, pool: Any, head_axis: int) -> None:
        super().__init__(pool)
        self._head_axis = head_axis

    def get_key_buffer(self, layer_id: int) -> Tensor:
        return self._moved(self.wrapped.get_key_buffer(layer_id))

    def get_value_buffer(self, layer_id: int) -> Tensor:
        return self._moved(self.wrapped.get_value_buffer(layer_id))

    def get_kv_buffer(self, layer_id: int) -> tuple[Tensor, ...]:
        return tuple(map(self._moved, self.wrapped.get_kv_buffer(layer_id)))

    def _moved(self, buffer: Tensor) -> Tensor:
        return buffer.movedim(self._head_axis, -2)


def mha(sglang: Installation, cls: Any, config: MhaConfig) -> Any:
    pool = _mha(sglang, cls, config)
    *sizes, _ = pool.get_key_buffer(config.start_layer).shape
    if config.head_num == 1 or config.head_num not in sizes[:-1]:
        return pool
    # Another axis may have that size by chance. The heads' is the one that grows with them.
    wider = _mha(sglang, cls, msgspec.structs.replace(config, head_num=2 * config.head_num, layer_num=1))
    grown = [axis for axis, size in enumerate(sizes) if wider.get_key_buffer(config.start_layer).shape[axis] != size]
    return pool if grown in ([], [len(sizes) - 1]) else HeadMajor(pool, grown[0])


def _mha(sglang: Installation, cls: Any, config: MhaConfig) -> Any:
    """SGLang 0.5.19 passes a platform's pool neither of the optional keywords, so that pool need not take them."""
    v_head_dim = config.v_head_dim or config.head_dim
    optional = accepted(cls, v_head_dim=v_head_dim, enable_kv_cache_copy=True)
    if v_head_dim != config.head_dim and "v_head_dim" not in optional:
        raise UnsupportedError(f"{cls.__name__} takes no v_head_dim")
    return cls(config.size, head_num=config.head_num, head_dim=config.head_dim, **arguments(sglang, config), **optional)


def mla(sglang: Installation, cls: Any, config: MlaConfig) -> Any:
    widths = {"kv_lora_rank": config.kv_lora_rank, "qk_rope_head_dim": config.qk_rope_head_dim}
    index = {"index_head_dim": config.index_head_dim} if isinstance(config, MlaIndexedConfig) else {}
    return cls(config.size, **widths, **arguments(sglang, config), **(index or accepted(cls, index_head_dim=None)))


_ASCEND = "hardware_backend.npu.memory_pool_npu"
PARTS = {
    MhaConfig.component: Part("mem_cache.memory_pool:MHATokenToKVPool", mha, "mha", f"{_ASCEND}:NPUMHATokenToKVPool"),
    MlaConfig.component: Part("mem_cache.memory_pool:MLATokenToKVPool", mla, "mla", f"{_ASCEND}:NPUMLATokenToKVPool"),
    MlaIndexedConfig.component: Part(
        f"{_ASCEND}:NPUMLATokenToKVPool",
        mla,
        obstacle=lambda sglang: None if sglang.device.type == "npu" else "SGLang has it for Ascend only",
    ),
}
