"""A group of host pools: one for the KV, and one for each thing that lies beside the KV and must travel with it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, get_args

import msgspec
import torch
from torch import Tensor

from kvconform.contract.configs import Config, DtypeName, MhaConfig, MlaConfig
from kvconform.contract.errors import IllegalCallError
from kvconform.contract.pools.dsa import DsaConfig
from kvconform.contract.pools.host import HostConfig, HostMhaConfig, HostMlaConfig, HostPool, MhaLayout, MlaLayout
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig, StateDtypeName
from kvconform.contract.pools.mla_indexed import MlaIndexedConfig
from kvconform.contract.pools.scaled import ScaledMhaConfig, ScaledMlaConfig
from kvconform.contract.tiers.stores import Scope

KV, SWA, MAMBA = "kv", "swa", "mamba"
"""SGLang's names for the pools of the KV, the window and the states."""

Slots = Mapping[str, Tensor]
"""Slots in whole pages, by the name of their pool. A sidecar is not named, as it uses those of another pool."""

Buffers = list[list[Tensor]]
"""For each buffer and each layer, a uint8 view `[pages, bytes]` of device memory. It is empty if the layer has none."""

PoolKind = Literal["mha", "mla", "dsa", "mla_indexed", "scaled_mha", "scaled_mla", "mamba"]
_CONFIGS: dict[str, type[Config]] = {"mha": MhaConfig, "mla": MlaConfig, "dsa": DsaConfig}
_CONFIGS |= {"mla_indexed": MlaIndexedConfig, "scaled_mha": ScaledMhaConfig, "scaled_mla": ScaledMlaConfig}
_CONFIGS |= {"mamba": HybridReqToTokenConfig}
_SIZES = ("size", "mamba_size", "max_context_len")
"""The fields that change no byte of a page, and so are no part of its scope."""

_BUFFERS: dict[str, dict[str, tuple[str, ...]]] = {
    "dsa": {"indexer": ("get_index_k_with_scale_buffer",)},
    "mla_indexed": {"": ("get_key_buffer", "get_value_buffer"), "indexer": ("get_index_k_buffer",)},
    "scaled_mha": {"": ("k_buffer", "v_buffer"), "scales": ("k_scale_buffer", "v_scale_buffer")},
    "scaled_mla": {"": ("kv_buffer",), "scales": ("kv_scale_buffer",)},
}
"""For each kind, the host pools that move by whole pages, each with the getters or attributes that have its buffers.

The empty name is the pool's own. A kind that lacks it has plain rows, which go to a `pool.host_mha` or `pool.host_mla`.
"""


class PoolEntry(NamedTuple):
    """One host pool of a group, and the device memory that it mirrors."""

    name: str
    device_name: str
    """The name of the device pool. One with index keys or scales has two entries."""
    device: Config
    host: HostConfig | Callable[[Any], Buffers]
    """The config of a host pool of rows, or a function that finds the buffers in the device pool."""
    host_size: int
    page_size: int
    indices_from_pool: str
    """The pool whose slots it uses, on the device and on the host. If that is another one, this is a *sidecar*."""
    trailing_pages: int | None = None
    """A prefix needs only so many last pages of this pool. With None it needs all."""
    page_layout: str = ""
    """All that gives the bytes of a page their meaning."""

    def scope(self, kv_scope: Scope) -> Scope:
        """Gives the scope of this pool's stored pages. The KV's own does not depend on what lies beside it."""
        if self.name == KV:
            return kv_scope
        return kv_scope._replace(layout=f"{kv_scope.layout} pool={self.name} {self.page_layout}")


class PoolSpec(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """One device pool that travels through the tiers.

    `kind` names its component, and the fields from `dtype` on are those of that component's config. It ignores the
    ones that its config lacks. The kind "mamba" is a hybrid request table's states, of which a page is one state.
    """

    name: str
    kind: PoolKind = "mha"
    indices_from_pool: str | None = None
    """With this, it is a sidecar: it has the slots, the sizes and the `trailing_pages` of that earlier pool."""
    size: int = 0
    host_size: int = 0
    trailing_pages: int | None = None
    """A prefix needs only so many last pages of this pool: those of a window, or one for a state."""
    dtype: DtypeName = "float16"
    layer_num: int = 1
    start_layer: int = 0
    head_num: int = 1
    head_dim: int = 8
    v_head_dim: int | None = None
    kv_lora_rank: int = 8
    qk_rope_head_dim: int = 8
    packed: bool = False
    skip_topk_layers: tuple[bool, ...] = ()
    fp8_dtype: str = "float8_e4m3fn"
    index_head_dim: int = 8
    kv_format: str | None = None
    conv_shapes: tuple[tuple[int, ...], ...] = ((4,),)
    conv_dtype: StateDtypeName = "bfloat16"
    temporal_shape: tuple[int, ...] = (2,)
    temporal_dtype: StateDtypeName = "float32"

    def __post_init__(self) -> None:
        if self.kind not in _CONFIGS:
            raise ValueError(f"kind must be one of {', '.join(_CONFIGS)}, not {self.kind!r}")
        if self.indices_from_pool is not None and (self.size or self.host_size or self.trailing_pages):
            raise ValueError(f"{self.name} is a sidecar, so it takes no size, host_size or trailing_pages")
        if self.trailing_pages is not None and self.trailing_pages < 1:
            raise ValueError(f"trailing_pages of {self.name} must be at least 1, not {self.trailing_pages}")

    def entries(self, source: "PoolSpec", page_size: int, layout: str, debug: bool) -> list[PoolEntry]:
        """Lists the host pools for all of this pool's buffers. `source` is the pool whose slots it has."""
        config_type, page_size = _CONFIGS[self.kind], 1 if self.kind == "mamba" else page_size
        if source.host_size < 1 or source.host_size % page_size:
            raise ValueError(f"host_size {source.host_size} of {source.name} is not one or more pages of {page_size}")
        given = msgspec.structs.asdict(self) | {"size": source.size, "page_size": page_size}
        if self.kind == "mamba":
            layers = tuple(range(self.start_layer, self.start_layer + self.layer_num))
            given |= {"size": 1, "max_context_len": 1, "mamba_size": source.size, "mamba_layer_ids": layers}
        fields = {name: given[name] for name in config_type.__struct_fields__ if name in given}
        shape = " ".join(f"{name}={value}" for name, value in fields.items() if name not in _SIZES)
        device, prefix = config_type(**fields, debug=debug), "" if self.name == KV else f"{self.name}_"

        buffers = {prefix + name if name else self.name: each for name, each in _BUFFERS.get(self.kind, {}).items()}
        hosts: dict[str, HostConfig | Callable[[Any], Buffers]] = {}
        if self.kind == "mamba":
            hosts[self.name] = partial(_states, device)
        elif self.name not in buffers:
            hosts[self.name] = _host_of_rows(device, source.host_size, layout)
        hosts |= {name: partial(_named_buffers, device, members) for name, members in buffers.items()}
        shared = source.host_size, page_size, source.name, source.trailing_pages, f"{self.kind} {shape} layout={layout}"
        return [PoolEntry(name, self.name, device, host, *shared) for name, host in hosts.items()]


def entries_of(specs: Sequence[PoolSpec], page_size: int, layout: str, debug: bool) -> list[PoolEntry]:
    """Lists the host pools of a group. It raises ValueError if the specs do not fit together."""
    if layout not in (layouts := dict.fromkeys(get_args(MhaLayout) + get_args(MlaLayout))):
        raise ValueError(f"layout must be one of {', '.join(layouts)}, not {layout!r}")
    if not specs or specs[0].name != KV or specs[0].kind == "mamba" or specs[0].trailing_pages:
        raise ValueError("the first pool must be the KV: it is named kv, and a prefix needs all of its pages")
    entries: list[PoolEntry] = []
    with_slots: dict[str, PoolSpec] = {}
    for spec in specs:
        if spec.indices_from_pool is None:
            with_slots[spec.name] = spec
        if (source := with_slots.get(spec.indices_from_pool or spec.name)) is None:
            raise ValueError(f"{spec.name} takes the slots of {spec.indices_from_pool}, and no earlier pool has those")
        if (source.kind == "mamba") != (spec.kind == "mamba"):
            raise ValueError(f"{spec.name} cannot take the slots of {source.name}: only one of them holds states")
        if spec.kind == "mamba" and source.trailing_pages != 1:
            raise ValueError(f"a prefix needs only its last state, so trailing_pages of {source.name} must be 1")
        entries += spec.entries(source, page_size, layout, debug)
    if len({entry.name for entry in entries}) < len(entries):
        raise ValueError(f"the pools' names repeat: {', '.join(entry.name for entry in entries)}")
    return entries


def entry_of_rows(name: str, host: HostConfig) -> PoolEntry:
    """Describes a host pool of rows that has slots of its own."""
    return PoolEntry(name, name, host.parts()[0], host, host.host_size or 0, host.page_size, name)


def entry_of_states(table: HybridReqToTokenConfig, host_size: int) -> PoolEntry:
    """Describes a host pool for the states of a hybrid request table."""
    return PoolEntry(MAMBA, MAMBA, table, partial(_states, table), host_size, 1, MAMBA, 1)


def parts_of(entries: Iterable[PoolEntry]) -> tuple[Config, ...]:
    """Gives the configs of the components that a group builds."""
    return tuple(each for entry in entries for each in (entry.device, entry.host) if isinstance(each, Config))


def _host_of_rows(device: Any, host_size: int, layout: Any) -> HostConfig:
    """A pool whose kind lacks the layout gets the one that is nearest to it."""
    is_mha = isinstance(device, MhaConfig)
    fields = {name: getattr(device, name) for name in (MhaConfig if is_mha else MlaConfig).__struct_fields__}
    if getattr(device, "packed", False):  # The scales and the rope values are the 144 last bytes of a row.
        fields["qk_rope_head_dim"] = 656 - 512
    layout = layout if layout in get_args(MhaLayout if is_mha else MlaLayout) else "page_first_direct"
    return (HostMhaConfig if is_mha else HostMlaConfig)(**fields, host_size=host_size, layout=layout)


def _named_buffers(config: Any, members: Sequence[str], pool: Any) -> Buffers:
    if missing := [name for name in members if not hasattr(pool, name)]:
        raise IllegalCallError(f"the device pool is no {config.component}: it has no {missing[0]}")
    for name in ("size", "page_size", "layer_num", "start_layer"):
        if (found := getattr(pool, name)) != (due := getattr(config, name)):
            raise IllegalCallError(f"the device pool has {name} {found}, and the config {due}")
    num_pages, layer_ids = pool.size // pool.page_size + 1, range(pool.start_layer, pool.start_layer + pool.layer_num)

    def layers(member: Any) -> list[Tensor]:
        """A getter gives one page in each row. That of DSA's index keys may have a spare page at its end."""
        return [member(layer_id)[:num_pages] for layer_id in layer_ids] if callable(member) else list(member)

    return [[_as_pages(layer, num_pages) for layer in layers(getattr(pool, name))] for name in members]


def _states(config: Any, table: Any) -> Buffers:
    """A stored state is its temporal part and then each convolution's, as in SGLang."""
    if not hasattr(table, "mamba_pool"):
        raise IllegalCallError("the pool of states must be a hybrid request table")
    tensors = [table.mamba_pool.mamba_cache.temporal, *table.mamba_pool.mamba_cache.conv]
    layers_and_slots = len(config.mamba_layer_ids), config.mamba_size + 1
    parts = [
        (config.temporal_dtype, config.temporal_shape),
        *((config.conv_dtype, each) for each in config.conv_shapes),
    ]
    due = [f"torch.{dtype} {[*layers_and_slots, *shape]}" for dtype, shape in parts]
    if (found := [f"{tensor.dtype} {list(tensor.shape)}" for tensor in tensors]) != due:
        raise IllegalCallError(f"the table's states are {', '.join(found)}, and the config's {', '.join(due)}")
    return [[_as_pages(layer, len(layer)) for layer in tensor] for tensor in tensors]


def _as_pages(buffer: Tensor, num_pages: int) -> Tensor:
    if not buffer.numel():
        return buffer.new_empty((num_pages, 0), dtype=torch.uint8)
    return buffer.view(num_pages, -1).view(torch.uint8)


class HostPoolGroup(Protocol):
    """The host pools of a cache or a controller. Each copy and each stored page covers all of them."""

    device_pools: Mapping[str, Any]
    """The device pools, by the names of their specs."""

    def get_pool(self, name: str) -> HostPool:
        """Gives one host pool. One of index keys or of states moves whole pages only, and its flat pages are uint8."""
