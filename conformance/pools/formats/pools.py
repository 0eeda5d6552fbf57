"""A small config of each KV pool, and moves that make each of its writing calls once."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import msgspec

from kvconform.conformance.kit import Family
from kvconform.conformance.pools import family as plain
from kvconform.conformance.pools import mapping, moves
from kvconform.conformance.pools.host import family as host
from kvconform.conformance.pools.hybrid_linear import family as hybrid
from kvconform.conformance.pools.mla_indexed import family as indexed
from kvconform.conformance.pools.packed import family as packed
from kvconform.conformance.pools.packed import layout
from kvconform.conformance.pools.packed import moves as packed_moves
from kvconform.conformance.pools.packed.components import DSA
from kvconform.conformance.pools.swa import family as swa
from kvconform.contract.pools.dsa import DsaConfig
from kvconform.engine.component import Component
from kvconform.engine.scenario import Move, Scenario

BUILT_ON_OTHERS = ("pool.dsv4", "pool.hisparse_dsa", "pool.hisparse_c4", "pool.mla_indexed", "pool.hybrid_linear")
"""These pools write as other pools do, so they have fewer cases at the standard level."""

_SLOTS = [0, 5, 0, 0, 9, 6, 0]
"""Padding comes first, last and twice in a row, so a write that stops at it or drops its slots alone goes wrong."""
_PAIRS = [(5, 9), (9, 5), (7, 6)]
_SLOTS_AND_DTYPE: dict[str, Any] = {"size": 32, "page_size": 4, "dtype": "bfloat16"}
_ROWS = _SLOTS_AND_DTYPE | {"layer_num": 2}
_LATENT: dict[str, Any] = _ROWS | {"kv_lora_rank": 8, "qk_rope_head_dim": 4}
_HEADS: dict[str, Any] = {"head_num": 2, "head_dim": 4}
_WINDOW_LAYERS = {"full_attention_layer_ids": (0, 1), "swa_attention_layer_ids": (2, 3), "size_swa": 16}
_HYBRID_LAYERS = {"full_attention_layer_ids": (1, 2), "mamba_layer_ids": (0,), "mamba_size": 3, "start_layer": 0}


class Pool(NamedTuple):
    """One KV pool, as its own family has it."""

    component: Component
    draw: Callable[..., Scenario]
    """Draws the family's usual traffic."""
    fields: dict[str, Any]
    writes: Callable[[Any], list[Move]]
    """Gives the moves for a config. They write to a last layer, so that a stray row lands in the layer before."""
    suffix: str = ""
    """It ends the names of the cases, if another entry has the same component."""

    def each_write(self, page_size: int, **fields: Any) -> Scenario:
        config = self.component.config_type(**packed.in_whole_pages(self.fields | fields | {"page_size": page_size}))
        return Scenario(self.component, config, self.writes(config), fill=0)


def _plain(config: Any) -> list[Move]:
    stores = [moves.Store(_SLOTS, 1, in_parts=True), moves.Store(_SLOTS, 1, 1, "float32"), moves.Store([0], 1)]
    return [*stores, moves.Shift(_PAIRS), moves.Backup([5, 6, 7]), moves.Restore(0, 12), moves.Read([5, 9], 1)]


def _indexed(config: Any) -> list[Move]:
    return [indexed.StoreIndexK(_SLOTS, 1, 2, "float16"), indexed.StoreKeyAndValue(_SLOTS, 1, 3), *_plain(config)]


def _swa(config: Any) -> list[Move]:
    stores = [swa.Store(_SLOTS, 1), swa.Store(_SLOTS, 3, 1, "float32"), swa.Store(_SLOTS, 3, 2, paired=True)]
    mapped = swa.Slide([(slot, slot + 3) for slot in range(4, 13)])
    return [mapping.Attach(), mapped, *stores, swa.Shift(_PAIRS), swa.Retract([5, 6, 7], 5, [])]


def _packed(config: Any) -> list[Move]:
    steps: list[Move] = []
    if any(layout.translates(config, part) for part in layout.layer_ids(config)):
        steps += [packed_moves.Attach(16), packed_moves.Remap([(5, 7), (9, 3)])]  # Slot 6 stays unmapped.
    for part in layout.layer_ids(config):
        if part == "index":
            steps.append(packed_moves.StoreIndex(_SLOTS, -1))
        elif part == "kv":
            steps += [packed_moves.StoreRows(_SLOTS, -1, whole=whole) for whole in {False, not config.packed}]
        else:
            store = partial(packed_moves.StoreKeys, _SLOTS, cast(packed_moves.Part, part), -1)
            steps += [store(seed=0), store(seed=1, dtype="bfloat16")]
    if isinstance(config, DsaConfig):
        steps += [packed_moves.Shift(_PAIRS, only) for only in {False, layout.translates(config, "kv")}]
    return steps


def _hybrid(config: Any) -> list[Move]:
    return [hybrid.Store(_SLOTS, 1, in_parts=True), hybrid.Shift([5, 9]), hybrid.Retract([5, 6], [1])]


def _host(config: Any) -> list[Move]:
    return [host.Scatter([(1, 5), (2, 0), (4, 9)], layer=1), host.Swap(0, 1)]


def _pools(family: Family, writes: Callable[[Any], list[Move]], *fields: dict[str, Any]) -> Iterator[Pool]:
    """Pairs the family's first components with their fields."""
    for component, own in zip(family.components[: len(fields)], fields, strict=True):
        draw = next(traffic.draw for traffic in family.traffic if traffic.component is component)
        yield Pool(component, draw, own, writes)


POOLS = [
    *_pools(plain.FAMILY, _plain, _ROWS | _HEADS, _LATENT),
    *_pools(indexed.FAMILY, _indexed, _LATENT | {"index_head_dim": 2}),
    *_pools(swa.FAMILY, _swa, _SLOTS_AND_DTYPE | _HEADS | _WINDOW_LAYERS),
    *_pools(hybrid.FAMILY, _hybrid, _SLOTS_AND_DTYPE | _HEADS | _HYBRID_LAYERS),
    *_pools(packed.FAMILY, _packed, *map(msgspec.structs.asdict, packed.CONFIGS["usual"])),
    Pool(
        DSA, packed.FAMILY.traffic[0].draw, msgspec.structs.asdict(packed.CONFIGS["other-rows"][0]), _packed, "-plain"
    ),
    *_pools(host.FAMILY, _host, _ROWS | _HEADS, _LATENT),
]
