"""A block-scaled pool's bytes as fields in the order of their slots, however they lie in memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvconform.conformance.pools.fields import Field, Fields
from kvconform.conformance.pools.layout import row_shapes
from kvconform.conformance.pools.scaled import rules
from kvconform.engine.errors import BrokenRuleError, Difference


def block_size(config: Any) -> int:
    return 32 if config.kv_format == "mxfp8" else 16


def is_interleaved(config: Any) -> bool:
    return bool(config.kv_format == "mxfp8" and config.page_size == 128)


def dequantizes(config: Any) -> bool:
    """Says whether the getters of keys and values give numbers, and not the stored bytes."""
    return bool(config.kv_format.startswith("fp4"))


def byte_shapes(config: Any) -> dict[str, tuple[int, int]]:
    """Gives the heads and the bytes per head of each field: "k" and "v", or "kv", each followed by its "_scale"."""
    shapes = {}
    for name, (heads, dim) in row_shapes(config).items():
        shapes[name] = heads, dim if config.kv_format == "mxfp8" else dim // 2
        shapes[f"{name}_scale"] = heads, dim // block_size(config)
    return shapes


def num_bytes(config: Any, *names: str) -> int:
    """Counts the bytes of these fields, or of all, in every layer."""
    per_slot = sum(heads * width for name, (heads, width) in byte_shapes(config).items() if name in names or not names)
    return int(config.layer_num * (config.size + config.page_size) * per_slot)


def by_slot(buffer: Tensor, config: Any, name: str) -> Tensor:
    """Views one layer's buffer with heads and bytes as its last two axes. The axes before them count slots."""
    (heads, width), due = byte_shapes(config)[name], num_bytes(config, name) // config.layer_num
    if buffer.nbytes != due or not buffer.is_contiguous():
        seen = f"{buffer.nbytes} bytes of shape {list(buffer.shape)} and strides {list(buffer.stride())}"
        raise BrokenRuleError(rules.LAYOUT, Difference(f"a layer of {name}_buffer", f"{due} contiguous bytes", seen))
    flat, page = buffer.view(torch.uint8).view(-1), config.page_size
    match name, config.kv_format:
        case "k_scale" | "v_scale", _ if is_interleaved(config):
            return flat.view(-1, heads, 32, 4, width).permute(0, 3, 2, 1, 4)
        case "k_scale", "nvfp4_native":
            return flat.view(-1, heads, page, width).permute(0, 2, 1, 3)
        case "v_scale", "nvfp4_native":
            return flat.view(-1, heads, page // 4, width, 4).permute(0, 2, 4, 1, 3)
    return flat.view(-1, heads, width)


def at_slots(view: Tensor, slots: list[int]) -> tuple[Tensor, ...]:
    """Gives the index of these slots in a view that `by_slot` made."""
    index = np.unravel_index(np.array(slots, np.int64), view.shape[:-2])
    return tuple(torch.from_numpy(axis.copy()).to(view.device) for axis in index)


def fields(pool: Any, config: Any) -> Fields:
    layer_ids = range(config.start_layer, config.start_layer + config.layer_num)
    return {
        name: Field(
            [by_slot(each, config, name) for each in getattr(pool, f"{name}_buffer")], layer_ids, config.page_size
        )
        for name in byte_shapes(config)
    }
