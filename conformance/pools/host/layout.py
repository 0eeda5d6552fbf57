"""Where a host pool keeps its rows. An MLA row is two fields, so that all layouts have the same ones."""

from typing import Any

import torch
from torch import Tensor

from kvconform.conformance.pools import layout
from kvconform.conformance.pools.fields import Field, Fields
from kvconform.contract.pools.host import HostConfig, HostMhaConfig

STORED_AXES = {
    "layer_first": (0, 1, 2, 3, 4),
    "page_first": (1, 2, 0, 3, 4),
    "page_first_direct": (1, 0, 2, 3, 4),
    "page_first_kv_split": (1, 0, 2, 3, 4),
    "page_head": (1, 3, 2, 0, 4),
}
"""The axes of `[layers, pages, page_size, heads, dim]`, from the outermost in memory to the innermost."""


def num_slots(config: HostConfig) -> int:
    by_ratio = int(config.size * config.host_to_device_ratio) // config.page_size + 1
    return config.host_size or by_ratio * config.page_size


def buffers(config: HostConfig) -> dict[str, dict[str, int]]:
    """For each of the pool's attributes: the fields in it, side by side, and their widths."""
    if isinstance(config, HostMhaConfig):
        return {"k_buffer": {"k": config.head_dim}, "v_buffer": {"v": config.v_head_dim or config.head_dim}}
    latent, rope = {"latent": config.kv_lora_rank}, {"rope": config.qk_rope_head_dim}
    if config.layout != "page_first_kv_split":
        return {"kv_buffer": latent | rope}
    return {"k_buffer": latent, "v_buffer": rope}


def names(config: HostConfig) -> list[str]:
    return [name for widths in buffers(config).values() for name in widths]


def page_shape(config: HostConfig, width: int) -> tuple[int, ...]:
    return config.layer_num, 1, config.page_size, getattr(config, "head_num", 1), width


def from_stored(stored: Tensor, config: HostConfig, width: int) -> Tensor:
    """Any number of stored pages, as a view `[layers, pages, page_size, heads, dim]`."""
    axes, (layers, _, *row) = STORED_AXES[config.layout], page_shape(config, width)
    return stored.view([(layers, -1, *row)[axis] for axis in axes]).movedim((0, 1, 2, 3, 4), axes)


def fields(pool: Any, config: HostConfig) -> Fields:
    views = {f"device_{name}": layers for name, layers in device_views(pool.device_pool, config).items()}
    ids = range(config.start_layer, config.start_layer + config.layer_num)
    found = {name: Field(layers, ids, config.page_size) for name, layers in views.items()}
    for attribute, widths in buffers(config).items():
        whole = from_stored(getattr(pool, attribute), config, sum(widths.values()))
        for name, columns in zip(widths, torch.split(whole, list(widths.values()), dim=-1), strict=True):
            found[f"host_{name}"] = Field(columns.unbind(), ids, config.page_size, padded=False)
    return found


def device_views(pool: Any, config: HostConfig) -> dict[str, list[Tensor]]:
    parts = layout.parts(pool, config)
    if isinstance(config, HostMhaConfig):
        return {name: views for name, (views,) in parts.items()}
    first, last = parts["kv"][0], parts["kv"][-1]
    return {
        "latent": [view[..., : config.kv_lora_rank] for view in first],
        "rope": [view[..., -config.qk_rope_head_dim :] for view in last],
    }
