"""Where each kind of value lies in a page, and which layers have which part."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvconform.conformance.pools.fields import Field, Fields
from kvconform.contract.pools.dsa import DsaConfig, HiSparseDsaConfig
from kvconform.contract.pools.dsv4 import Dsv4Config, Dsv4IndexConfig, HiSparseC4Config
from kvconform.engine.tensors import dtype_name

GETTERS = {
    "kv": "get_key_buffer",
    "key": "get_key_buffer",
    "swa": "get_swa_key_buffer",
    "c4": "get_extra_key_buffer",
    "c128": "get_extra_key_buffer",
    "index": "get_index_k_with_scale_buffer",
}
STATE_GETTERS = {
    "c4": "get_attention_compress_states",
    "c128": "get_attention_compress_states",
    "index": "get_indexer_compress_states",
}


def layer_ids(config: Any) -> dict[str, list[int]]:
    """For each part that has any layers."""
    if isinstance(config, Dsv4Config):
        ratios = dict(enumerate(config.compression_ratios, config.start_layer))
        c4, c128 = ([layer_id for layer_id in ratios if ratios[layer_id] == ratio] for ratio in (4, 128))
        ids = {"swa": list(ratios), "c4": c4, "c128": c128, "index": c4}
    elif isinstance(config, DsaConfig):
        skips = dict(enumerate(config.skip_topk_layers or [False] * config.layer_num, config.start_layer))
        ids = {"kv": list(skips), "index": [layer_id for layer_id in skips if not skips[layer_id]]}
    else:
        ids = {"index" if isinstance(config, Dsv4IndexConfig) else "key": list(range(config.layer_num))}
    return {part: layers for part, layers in ids.items() if layers}


def part_config(config: Any, part: str) -> Any:
    """It has the part's `size` and `page_size`."""
    if isinstance(config, Dsv4Config):
        return config.parts()[("swa", "c4", "c128", "index").index(part)]
    if isinstance(config, HiSparseDsaConfig) and part == "index":
        return Dsv4IndexConfig(size=config.size * config.host_to_device_ratio, page_size=config.page_size, layer_num=1)
    return config


def quantized_as(config: Any) -> tuple[torch.dtype, int]:
    """Gives the format of the rows that the pool quantizes, and the magnitude that it scales each group to."""
    if (config.dtype if isinstance(config, DsaConfig) else config.fp8_dtype) == "float8_e4m3fn":
        return torch.float8_e4m3fn, 448
    return torch.float8_e4m3fnuz, getattr(config, "fnuz_limit", None) or 224


def translates(config: Any, part: str) -> bool:
    return isinstance(part_config(config, part), HiSparseDsaConfig | HiSparseC4Config)


def mapping_holder(pool: Any, config: Any) -> Any:
    """A scenario has one mapping. With HiSparse it is the ratio-4 pool's, and otherwise the window pool's."""
    return pool.c4_kv_pool if isinstance(config, Dsv4Config) and config.enable_hisparse else pool


def state_pools(pool: Any, config: Any) -> dict[str, list[Any]]:
    if not isinstance(config, Dsv4Config):
        return {}
    parts = {part: ids for part, ids in layer_ids(config).items() if part in STATE_GETTERS}
    return {part: [getattr(pool, STATE_GETTERS[part])(layer_id) for layer_id in ids] for part, ids in parts.items()}


def key_dtypes(pool: Any, config: Any) -> dict[str, str]:
    """Gives the dtype in which the pool shows each part that has keys."""
    parts = {part: ids for part, ids in layer_ids(config).items() if part != "index"}
    return {part: dtype_name(getattr(pool, GETTERS[part])(ids[0]).dtype) for part, ids in parts.items()}


def fields(pool: Any, config: Any) -> Fields:
    found: Fields = {}
    for part, ids in layer_ids(config).items():
        buffers = [getattr(pool, GETTERS[part])(layer_id) for layer_id in ids]
        page_size = part_config(config, part).page_size
        if part == "kv":
            found[part] = Field(buffers, ids, page_size)
        else:
            split = _index_page if part == "index" else _packed_page
            lanes = split(
                [buffer.view(torch.uint8) for buffer in buffers], ids, page_size, getattr(torch, config.fp8_dtype)
            )
            found |= {f"{part}_{name}": lane for name, lane in lanes.items()}
    for part, states in state_pools(pool, config).items():
        rows = [state.kv_score_buffer.kv_score[:, None] for state in states]
        found[f"{part}_state"] = Field(rows, layer_ids(config)[part], states[0].ratio, padded=False)
    return found


def _runs(buffers: Sequence[Tensor], start: int, pitch: int, page_size: int) -> list[Tensor]:
    return [buffer[:, start : start + pitch * page_size].view(-1, page_size, 1, pitch) for buffer in buffers]


def _index_page(buffers: Sequence[Tensor], ids: list[int], page_size: int, fp8: torch.dtype) -> Fields:
    keys, scales = _runs(buffers, 0, 128, page_size), _runs(buffers, 128 * page_size, 4, page_size)
    return {
        "k": Field([run.view(fp8) for run in keys], ids, page_size),
        "scale": Field([run.view(torch.float32) for run in scales], ids, page_size),
    }


def _packed_page(buffers: Sequence[Tensor], ids: list[int], page_size: int, fp8: torch.dtype) -> Fields:
    values, scales = _runs(buffers, 0, 576, page_size), _runs(buffers, 576 * page_size, 8, page_size)
    return {
        "nope": Field([run[..., :448].view(fp8) for run in values], ids, page_size),
        "rope": Field([run[..., 448:].view(torch.bfloat16) for run in values], ids, page_size),
        "scales": Field([run[..., :7] for run in scales], ids, page_size),
        "eighth_scale": Field([run[..., 7:] for run in scales], ids, page_size, padded=False),
        "page_tail": Field([buffer[:, None, 584 * page_size :] for buffer in buffers], ids, 1, padded=False),
    }
