"""SGLang's DeepSeek-V4 pool, and each of its parts."""

from typing import Any

import torch

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.limits import packed_obstacle, refuse
from kvconform.adapters.sglang.part import Part, accepted, not_on_ascend, takes
from kvconform.adapters.sglang.pools.dsa import check_index_layout
from kvconform.contract.pools.dsv4 import Dsv4Config, Dsv4IndexConfig, Dsv4KvConfig, HiSparseC4Config, PagesConfig
from kvconform.engine.errors import UnsupportedError

_MODULE = "mem_cache.deepseek_v4_memory_pool"
_WIDTHS = {"qk_nope_head_dim": 448, "qk_rope_head_dim": 64}
_FUSED_WRITES = ["set_key_buffer_fused", "set_swa_key_buffer_radix_fused", "set_extra_key_buffer_fused"]
_WRITES = [*_FUSED_WRITES, "set_key_buffer", "set_swa_key_buffer", "set_extra_key_buffer", "set_index_k_scale_buffer"]
_RENAMED = {
    "get_swa_key_buffer": "get_swa_key_buffer_radix",
    "set_swa_key_buffer": "set_swa_key_buffer_radix",
    "get_c128_state_buf_infos": "get_request_state_buf_infos",
    "clear_c128_req_state": "clear_request_scoped_state",
}


def _arguments(sglang: Installation, config: PagesConfig | Dsv4Config) -> dict[str, Any]:
    if getattr(config, "scale_floor", 1e-4) != 1e-4 and config.fp8_dtype == "float8_e4m3fn":
        raise UnsupportedError("SGLang's fused write has the scale floor 1e-4")
    return {
        "page_size": config.page_size,
        "dtype": getattr(torch, config.fp8_dtype),
        "device": sglang.device.type,
        "enable_memory_saver": False,
    }


def _part(sglang: Installation, config: PagesConfig) -> dict[str, Any]:
    if config.spare_slots is not None:
        raise UnsupportedError("SGLang's parts get their spare slots from the whole pool")
    return {"size": config.size, "layer_num": config.layer_num, **_arguments(sglang, config)}


def _limited(sglang: Installation, config: PagesConfig | Dsv4Config, pool: Any) -> Any:
    """The pool, whose writes are unsupported on a device with another fp8: each of them takes or makes fp8."""
    refuse(pool, _WRITES, packed_obstacle(sglang, config.fp8_dtype))
    quantizer = getattr(config, "scale_floor", None), getattr(config, "fnuz_limit", None)
    if config.fp8_dtype == "float8_e4m3fnuz" and quantizer != (1e-8, 240):
        refuse(pool, _FUSED_WRITES, "on ROCm, SGLang's fused write has the scale floor 1e-8 and the limit 240")
    return pool


def keys(sglang: Installation, cls: Any, config: Dsv4KvConfig) -> Any:
    return _limited(sglang, config, cls(**_WIDTHS, **_part(sglang, config)))


def index(sglang: Installation, cls: Any, config: Dsv4IndexConfig) -> Any:
    _check_index(sglang, config)
    return _limited(sglang, config, cls(index_head_dim=128, **_part(sglang, config)))


def _check_index(sglang: Installation, config: Dsv4IndexConfig) -> None:
    if config.layer_num:
        check_index_layout(sglang)
    if config.layer_num and config.page_size != 64:
        raise UnsupportedError("SGLang writes index pages of 64 slots only")


def whole(sglang: Installation, cls: Any, config: Dsv4Config, create: object) -> Any:
    """SGLang takes the ratios of the whole model, an exclusive `end_layer`, and its rings from the settings."""
    _check_index(sglang, config.parts()[3])
    draft = {"speculative_algorithm": "EAGLE", "speculative_num_draft_tokens": 4}
    sglang.configure(**(draft if config.speculative else {}))
    sizes = ("swa_size", "swa_page_size", "c4_size", "c128_size", "c4_state_pool_size", "c128_state_pool_size")
    pool = cls(
        max_num_reqs=0,
        c4_state_dtype=getattr(torch, config.state_dtype),
        c128_state_dtype=getattr(torch, config.state_dtype),
        indexer_head_dim=128,
        layer_num=len(config.compression_ratios),
        compression_ratios=[*[0] * config.start_layer, *config.compression_ratios],
        start_layer=config.start_layer,
        end_layer=config.start_layer + len(config.compression_ratios),
        enable_hisparse=config.enable_hisparse,
        **{name: getattr(config, name) for name in sizes},
        **accepted(cls, num_req_slots=0),
        **_WIDTHS,
        **_arguments(sglang, config),
    )
    for old, new in _RENAMED.items():
        if hasattr(pool, new) and not hasattr(pool, old):
            setattr(pool, old, getattr(pool, new))
    return _limited(sglang, config, pool)


def _left_out(sglang: Installation) -> list[str]:
    """The fused writes are compiled for a GPU. 0.5.14 reads one index sequence at a time, and has no ring per row."""
    pool, left_out = sglang.find(f"{_MODULE}:DeepSeekV4TokenToKVPool"), _FUSED_WRITES * (sglang.device.type != "cuda")
    if takes(pool.get_index_k_scale_buffer, "seq_len"):
        left_out += ["get_index_k_scale_buffer", "layer_waits"]
    if not any(hasattr(pool, name) for name in ("clear_c128_req_state", _RENAMED["clear_c128_req_state"])):
        left_out += ["clear_c128_req_state", "get_c128_state_buf_infos", "get_state_buf_infos"]
    return left_out


PARTS = {
    config.component: Part(f"{_MODULE}:{name}", build, obstacle=not_on_ascend, left_out=_left_out)
    for config, name, build in (
        (Dsv4KvConfig, "DeepSeekV4SingleKVPool", keys),
        (HiSparseC4Config, "HiSparseC4DevicePool", keys),
        (Dsv4IndexConfig, "DeepSeekV4IndexerPool", index),
        (Dsv4Config, "DeepSeekV4TokenToKVPool", whole),
    )
}
