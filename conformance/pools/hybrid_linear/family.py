"""The hybrid pool. Its traffic writes, moves and copies rows and states. Slots and layers wrap around."""

from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import torch

from kvconform.conformance.kit import Examples, Family, Options, Traffic, Variant, past_16_bits, past_32_bits
from kvconform.conformance.pools import layout, moves, queries
from kvconform.conformance.pools.hybrid_linear import operations as op
from kvconform.conformance.pools.hybrid_linear.components import HYBRID_LINEAR
from kvconform.conformance.pools.stories import read, rows
from kvconform.contract.pools.hybrid_linear import HybridLinearConfig
from kvconform.engine.component import Component
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Call, Case, Move, Scenario, Session


def _layer_id(config: HybridLinearConfig, number: int) -> int:
    return config.full_attention_layer_ids[number % len(config.full_attention_layer_ids)]


class Store(Move, frozen=True):
    """Writes one layer, and reads the rows back. A scale comes with float32 rows, which the caller gives up."""

    slots: list[int]
    layer: int = 0
    seed: int = 0
    scale: float | None = None
    in_parts: bool = False

    def play(self, session: Session) -> None:
        config, rank = session.config, session.config.kv_lora_rank
        layer_id, loc = _layer_id(config, self.layer), moves.targets(config, self.slots)
        dtype = "float32" if self.scale else config.dtype
        first, *rest = (
            moves.make_rows(f"{self.seed} {name}", self.slots, shape, getattr(torch, dtype), dtype == config.dtype)
            for name, shape in layout.row_shapes(config.full()).items()
        )
        if config.use_mla and self.in_parts:
            parts = (moves.record(part, "contiguous") for part in (first[..., :rank], first[..., rank:]))
            session.call(op.SetParts(layer_id, loc, *parts))
            session.call(op.GetParts(layer_id, [slot for slot in loc if slot]))
            return
        v = moves.record(rest[0], "contiguous") if rest else None
        write = op.SetKv(layer_id, loc, moves.record(first, "fused"), v, self.scale, self.scale and 2 * self.scale)
        session.perform(Call(write, gives_up_inputs=self.scale is not None))
        session.call(op.Read(layer_id, [slot for slot in loc if slot]))


class Shift(Move, frozen=True):
    slots: list[int]

    def play(self, session: Session) -> None:
        slots = list(dict.fromkeys(moves.real_slot(session.config, number) for number in self.slots))
        session.call(op.MoveSlots(slots, slots[1:] + slots[:1]))


class Retract(Move, frozen=True):
    """Backs up slots and states, and restores them to their neighbours. One state goes in as a request has it."""

    slots: list[int]
    states: list[int]
    saves_states: bool = True
    loads_states: bool = True

    def play(self, session: Session) -> None:
        config = session.config

        def places(shift: int, with_states: bool) -> tuple[list[int], Any]:
            slots = list(dict.fromkeys(moves.real_slot(config, number + shift) for number in self.slots))
            states = list(dict.fromkeys((number + shift) % config.mamba_size + 1 for number in self.states))
            return slots, (states[0] if len(states) == 1 else states or None) if with_states else None

        session.call(op.Backup(*places(0, self.saves_states)), "b")
        session.call(op.Restore("b", *places(-1, self.loads_states)))


class Inspect(Move, frozen=True):
    def play(self, session: Session) -> None:
        config = session.config
        last_page, last_layer = op.ReadPage(config.size // config.page_size), op.LayerWaits(_layer_id(config, -1))
        for probe in (queries.SizeBytes(), op.BufferInfos(), last_page, op.StateInfos(), last_layer):
            session.call(probe)


class AwaitParts(Move, frozen=True):
    def play(self, session: Session) -> None:
        if session.config.use_mla:
            session.call(op.PartsWait(_layer_id(session.config, -1)))


def _draw(component: Component, random: Random, length: int, page_size: int, **fields: Any) -> Scenario:
    """The first layer of a stage is linear, so that no full-attention layer has its id for its number."""
    start = random.choice([0, 5])
    ids = [start, *random.sample(range(start + 1, start + 5), 4)]
    shape: dict[str, Any] = {
        "size": page_size * -(-random.randint(20, 40) // page_size),
        "start_layer": start,
        "mamba_layer_ids": tuple(sorted(ids[:3])),
        "full_attention_layer_ids": tuple(sorted(ids[3:])),
        "mamba_size": random.randint(4, 6),
        "head_num": random.randint(1, 3),
        "head_dim": random.choice([3, 8, 24]),
        "kv_lora_rank": random.choice([8, 16]),
        "qk_rope_head_dim": random.choice([2, 4]),
        "conv_shapes": random.choice([((3, 2),), ((3, 2), (4, 1))]),
        "temporal_shape": random.choice([(2, 3), (2, 3), (0, 3)]),
    }
    config = HybridLinearConfig(page_size=page_size, **shape | fields)
    used = moves.used_slots(config.size + page_size)[1:]

    def slots() -> list[int]:
        return random.sample(used, random.choice([1, 5, 17]))

    def store(in_parts: bool) -> Move:
        scale = None if config.use_mla else random.choice([None, 0.3])
        return Store(slots(), random.randrange(2), random.randrange(1000), scale, in_parts)

    kinds: list[Callable[[], Move]] = [
        lambda: store(in_parts=True),
        lambda: Retract(slots(), random.sample(range(4), random.choice([1, 3]))),
        lambda: store(in_parts=False),
        lambda: Shift(slots()),
        lambda: Retract(slots(), [random.randrange(4)], *random.sample([False, True], 2)),
    ]
    drawn = [kinds[at % len(kinds)]() for at in range(length)]
    random.shuffle(drawn)
    return Scenario(component, config, [*drawn, Inspect(), AwaitParts()], random.randrange(1000))


_CONFIG = HybridLinearConfig(
    size=8,
    page_size=2,
    dtype="float16",
    start_layer=4,
    full_attention_layer_ids=(5, 7),
    mamba_layer_ids=(4, 6),
    mamba_size=3,
)
_EXAMPLES = Examples(HYBRID_LINEAR, _CONFIG)


def _write(layer_id: int, loc: list[int], *values: float) -> op.SetKv:
    column = rows("float16", *([value] for value in values))
    return op.SetKv(layer_id, loc, column, column)


def _holds(layer_id: int, loc: list[int], *values: float) -> Call:
    column = rows("float16", *([value] for value in values))
    return read(op.Read(layer_id, loc), k=column, v=column)


def _stories() -> Iterator[Case]:
    yield _EXAMPLES.story(
        "only-full-attention-layers-have-kv",
        Call(_write(7, [2, 3], 20, 30)),
        _holds(7, [2, 3], 20, 30),
        _holds(5, [2, 3], 0, 0),
        Call(queries.SizeBytes(), [40, 40]),
        Call(op.LayerWaits(7), {"get_key_buffer": [3], "get_value_buffer": [3], "get_kv_buffer": [3]}),
    )
    conv = ["conv0 4", "conv0 6"]
    yield _EXAMPLES.story(
        "a-state-is-an-item",
        Call(
            op.StateInfos(),
            {"starts": [*conv, "temporal 4", "temporal 6"], "lens": [48, 48, 16, 16], "item_lens": [12, 12, 4, 4]},
        ),
        conv_shapes=((3, 2),),
    )
    yield _EXAMPLES.story(
        "an-empty-state-is-no-buffer",
        Call(op.StateInfos(), {"starts": conv, "lens": [8, 8], "item_lens": [2, 2]}),
        temporal_shape=(0,),
    )


def _illegal() -> Iterator[Case]:
    one = rows("float16", [1])
    return _EXAMPLES.but(fill=0, opening=[Call(op.Backup([2, 3], [1, 2]), name="b")]).each_illegal(
        {
            "not-a-full-attention-layer": [_write(6, [2], 1), _write(1, [2], 1), op.Read(4, [2])],
            "not-mla": [op.SetParts(5, [2], one, one), op.GetParts(5, [2])],
            "half-a-restore": [
                *(op.Restore("b", [4, 5], states) for states in ([3], [3, 3], [3, 4], [0, 3])),
                *(op.Restore("b", [4], [2, 3]), op.Restore("b", [4, 10], [2, 3]), op.Backup([2], 4)),
            ],
        }
    )


_VARIANTS = {
    "mha": Variant("smoke", 2, dtype="bfloat16", page_size=4),
    "mla": Variant("standard", 5, dtype="bfloat16", page_size=2, use_mla=True),
    "int32-slots": Variant("standard", 5, IndexForm("int32"), dtype="float16", page_size=1),
    "strided-indices": Variant("standard", 2, IndexForm(stride=3), dtype="float16", page_size=4, use_mla=True),
    "mha-long": Variant("deep", 60, dtype="float8_e4m3fn", page_size=16),
    "mla-long": Variant("deep", 60, dtype="float16", page_size=64, use_mla=True),
}
_NARROW: dict[str, Any] = {"page_size": 16, "dtype": "bfloat16", "head_num": 1}
_ONE_FULL_LAYER: dict[str, Any] = {"start_layer": 0, "mamba_layer_ids": (0, 2), "full_attention_layer_ids": (1,)}
_LARGE = past_16_bits(2, size=moves.LARGE, head_dim=1, **_NARROW) | past_32_bits(
    4, size=moves.HUGE, use_mla=True, kv_lora_rank=2048, **_NARROW | _ONE_FULL_LAYER
)
_OPTIONS = Options(1, page_size=(1, 16), dtype=("bfloat16", "float8_e4m3fn"))
FAMILY = Family(
    [HYBRID_LINEAR], [_stories, _illegal], [Traffic(HYBRID_LINEAR, _draw, _VARIANTS, options=_OPTIONS, large=_LARGE)]
)
