"""A pool's logical content, whatever its layout: each named buffer as `[layers, slots, heads, dim]`."""

import math
from typing import Any

import torch
from torch import Tensor

from kvconform.conformance.pools.fields import OBSERVED_SLOTS
from kvconform.contract import MhaConfig, MlaConfig
from kvconform.contract.pools import KvPool
from kvconform.engine.tensors import MAX_TENSOR_BYTES, bits

Views = list[Tensor]
"""One part of a buffer: a view of the pool's own memory for each layer, in any shape."""


def row_shapes(config: MhaConfig | MlaConfig) -> dict[str, tuple[int, int]]:
    if isinstance(config, MlaConfig):
        return {"kv": (1, config.kv_lora_rank + config.qk_rope_head_dim)}
    return {"k": (config.head_num, config.head_dim), "v": (config.head_num, config.v_head_dim or config.head_dim)}


def shapes(config: Any) -> dict[str, tuple[int, int, int, int]]:
    return {name: (config.layer_num, config.size + config.page_size, *row) for name, row in row_shapes(config).items()}


def num_bytes(config: Any, num_layers: int, num_slots: int) -> int:
    itemsize: int = getattr(torch, config.dtype).itemsize
    return num_layers * num_slots * sum(map(math.prod, row_shapes(config).values())) * itemsize


def first_observed(config: Any) -> int:
    """Observations leave out slot 0, which takes padding. Of a huge pool they have only the last slots."""
    num_slots = config.size + config.page_size
    index_bytes = config.layer_num * num_slots * getattr(config, "index_head_dim", 0)
    is_huge = num_bytes(config, config.layer_num, num_slots) + index_bytes > MAX_TENSOR_BYTES
    return int(max(num_slots - OBSERVED_SLOTS, 1)) if is_huge else 1


def parts(pool: KvPool, config: Any) -> dict[str, list[Views]]:
    """A row is its parts, side by side. Where an MLA key is only the latent part, the value is the rope part."""
    layers = range(config.start_layer, config.start_layer + config.layer_num)
    keys, values = ([get(layer) for layer in layers] for get in (pool.get_key_buffer, pool.get_value_buffer))
    if not isinstance(config, MlaConfig):
        return {"k": [keys], "v": [values]}
    return {"kv": [keys, values] if keys[0].shape[-1] == config.kv_lora_rank else [keys]}


def as_rows(view: Tensor, config: Any, slots: list[int] | slice = slice(None)) -> Tensor:
    """As integers `[slots, heads, dim]` on the CPU. It may share the pool's memory."""
    return bits(view).reshape(config.size + config.page_size, -1, view.shape[-1])[slots].cpu()


def content(pool: KvPool, config: Any, slots: slice = slice(None)) -> dict[str, Tensor]:
    """A copy, in the dtype that the getters give."""
    return {
        name: torch.cat(
            [torch.stack([as_rows(view, config, slots) for view in views]) for views in split], dim=-1
        ).view(split[0][0].dtype)
        for name, split in parts(pool, config).items()
    }


def overwrite(pool: KvPool, config: Any, new: dict[str, Tensor]) -> None:
    for name, split in parts(pool, config).items():
        columns = torch.split(bits(new[name]), [views[0].shape[-1] for views in split], dim=-1)
        for views, layers in zip(split, columns, strict=True):
            for view, layer in zip(views, layers, strict=True):
                bits(view).copy_(layer.reshape(view.shape))
