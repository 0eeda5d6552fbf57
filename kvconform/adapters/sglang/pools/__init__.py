"""SGLang's MHA and MLA pools."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import msgspec
import torch
from torch import Tensor

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.limits import limit_fp8, refuse
from kvconform.adapters.sglang.part import Part, Wrapper, accepted, takes
from kvconform.contract import MhaConfig, MlaConfig
from kvconform.contract.configs import KvPoolConfig
from kvconform.contract.pools.mla_indexed import MlaIndexedConfig
from kvconform.engine.errors import UnsupportedError

_MLA = "mem_cache.memory_pool:MLATokenToKVPool"
_MHA_WRITES = ("set_kv_buffer", "set_kv_buffer_prefix_valid")


def arguments(sglang: Installation, config: KvPoolConfig) -> dict[str, Any]:
    """The keywords that all of SGLang's KV pools take, after the size."""
    return {
        "page_size": config.page_size,
        "dtype": getattr(torch, config.dtype),
        "layer_num": config.layer_num,
        "device": sglang.device.type,
        "enable_memory_saver": False,
        "start_layer": config.start_layer,
        "end_layer": config.start_layer + config.layer_num - 1,
    }


@contextmanager
def declared_limits() -> Iterator[None]:
    """A pool's constructor raises NotImplementedError for a dtype that its device lacks, as MLU's do."""
    try:
        yield
    except NotImplementedError as error:
        raise UnsupportedError(f"the pool refuses this config: {error}") from error


def limit_mha(sglang: Installation, pool: Any, config: MhaConfig) -> None:
    """Makes the calls unsupported that SGLang's MHA pools cannot take on this device."""
    limit_fp8(sglang, pool, _MHA_WRITES)
    if sglang.device.type == "npu" and config.dtype == "float32" and not getattr(pool, "use_fia", True):
        refuse(pool, _MHA_WRITES, "_npu_reshape_and_cache takes no float32; with ASCEND_USE_FIA=1 SGLang avoids it")
    if sglang.device.type == "cuda" and config.v_head_dim not in (None, config.head_dim):
        refuse(pool, ["set_kv_buffer_prefix_valid"], "SGLang's kernel for prefixes needs a K and V of one width")
    if getattr(pool, "use_hnd", False):
        refuse(pool, ("get_cpu_copy", "load_cpu_copy"), "SGLang makes no CPU copy of a pool with the heads first")


def limit_mla(sglang: Installation, pool: Any) -> None:
    """Makes the calls unsupported that SGLang's MLA pools cannot take on this device."""
    casts = ("set_kv_buffer", "set_mla_kv_buffer", "get_mla_kv_buffer", "set_index_k_buffer")
    limit_fp8(sglang, pool, (*casts, "set_index_k_scale_buffer"))
    stock_write = getattr(sglang.find(_MLA), "set_kv_buffer", None)
    if stock_write and not takes(stock_write, "layer_id_override"):  # Before 0.5.19, a caller names the layer.
        write = pool.set_kv_buffer

        def set_kv_buffer(layer: Any, *rows: Any, layer_id_override: int | None = None, **scales: Any) -> None:
            write(layer if layer_id_override is None else SimpleNamespace(layer_id=layer_id_override), *rows, **scales)

        pool.set_kv_buffer = set_kv_buffer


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
    limit_mha(sglang, pool, config)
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
    widths = {"head_num": config.head_num, "head_dim": config.head_dim}
    with declared_limits():
        return cls(config.size, **widths, **arguments(sglang, config), **optional)


def mla(sglang: Installation, cls: Any, config: MlaConfig) -> Any:
    widths = {"kv_lora_rank": config.kv_lora_rank, "qk_rope_head_dim": config.qk_rope_head_dim}
    index = {"index_head_dim": config.index_head_dim} if isinstance(config, MlaIndexedConfig) else {}
    indexed_in_1_0 = bool(index) and sglang.version.major >= 1 and cls.__module__.endswith(_ASCEND)
    if indexed_in_1_0 and config.dtype.startswith("float8"):
        raise UnsupportedError("SGLang 1.0 has fp8 in this pool only as a packed record, and only on an Ascend 950")
    with declared_limits():
        pool = cls(config.size, **widths, **arguments(sglang, config), **(index or accepted(cls, index_head_dim=None)))
    limit_mla(sglang, pool)
    if indexed_in_1_0:  # It lists its index keys as state alone. The contract has them in both lists, as 0.5.19 does.
        rows, state = pool.get_contiguous_buf_infos, pool.get_state_buf_infos
        pool.get_contiguous_buf_infos = lambda: tuple(map(operator.add, rows(), state()))
    return pool


_ASCEND = "hardware_backend.npu.memory_pool_npu"
PARTS = {
    MhaConfig.component: Part("mem_cache.memory_pool:MHATokenToKVPool", mha, "mha", f"{_ASCEND}:NPUMHATokenToKVPool"),
    MlaConfig.component: Part(_MLA, mla, "mla", f"{_ASCEND}:NPUMLATokenToKVPool"),
    MlaIndexedConfig.component: Part(
        f"{_ASCEND}:NPUMLATokenToKVPool",
        mla,
        obstacle=lambda sglang: None if sglang.device.type == "npu" else "SGLang has it for Ascend only",
    ),
}
