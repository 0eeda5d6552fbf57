"""What keeps the cases of a group of host pools small."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

from kvconform.conformance.kit.pairs import options_of
from kvconform.conformance.pools.components import MAX_LAYERS
from kvconform.conformance.pools.host.components import HOST_MHA, MAX_SLOTS
from kvconform.contract.configs import Config
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig
from kvconform.contract.tiers.group import PoolEntry
from kvconform.engine.errors import BadInputError
from kvconform.engine.tensors import MAX_TENSOR_BYTES

MAX_POOLS = 16
_INDEX_BYTES = 132


def check_entry_sizes(entries: Sequence[PoolEntry]) -> None:
    """Raises BadInputError if a group from a file is too large to run."""
    if len(entries) > MAX_POOLS:
        raise BadInputError(f"{len(entries)} pools are past the limit of {MAX_POOLS}")
    for entry in entries:
        device: Any = entry.device
        if isinstance(entry.host, Config):
            HOST_MHA.check_size(entry.host)
            continue
        if isinstance(device, HybridReqToTokenConfig):
            layers, slots = len(device.mamba_layer_ids), device.mamba_size + device.size * device.max_context_len
            values = sum(map(math.prod, (*device.conv_shapes, device.temporal_shape)))
        else:
            layers, slots = device.layer_num, device.size
            values = sum(
                getattr(device, name, 0) for name in device.__struct_fields__ if name.endswith(("dim", "rank"))
            )
            values = values * getattr(device, "head_num", 1) + _INDEX_BYTES
        slots += entry.host_size
        if layers > MAX_LAYERS or slots > MAX_SLOTS or 4 * layers * slots * values > 8 * MAX_TENSOR_BYTES:
            raise BadInputError(f"the pool {entry.name} is past the limit of {MAX_LAYERS} layers, or is too large")


def only(config_type: type[Config], **choices: tuple[Any, ...]) -> dict[str, Any]:
    """Gives choices that leave all other options at their defaults, where a simpler component has covered those."""
    defaults = {field.name: field.default for field in msgspec.structs.fields(config_type)}
    return {name: (defaults[name],) for name in options_of(config_type, {})} | choices
