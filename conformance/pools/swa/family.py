"""The SWA pool. Its traffic writes, moves and copies rows while the window slides. Slots and layers wrap around."""

from collections.abc import Callable
from random import Random
from typing import Any

import torch

from kvconform.conformance.kit import Family, Options, Traffic, Variant, past_16_bits, past_32_bits
from kvconform.conformance.pools import layout, mapping, moves, queries
from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools.swa import operations as op
from kvconform.conformance.pools.swa import stories
from kvconform.conformance.pools.swa.components import SWA_POOL
from kvconform.contract.configs import DTYPE_NAMES, DtypeName
from kvconform.contract.pools.swa import SwaPoolConfig
from kvconform.engine.component import Component
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Move, Scenario, Session


class Slide(Move, frozen=True):
    pairs: list[tuple[int, int]]

    def play(self, session: Session) -> None:
        mapping.remap(session, self.pairs, session.config.size_swa + session.config.page_size)


class Store(Move, frozen=True):
    """As a model does it: translates the step's slots, then writes one layer."""

    slots: list[int]
    layer: int = 0
    seed: int = 0
    dtype: DtypeName | None = None
    scale: float | None = None
    paired: bool = False

    def play(self, session: Session) -> None:
        config = session.config
        ids = sorted(config.full_attention_layer_ids + config.swa_attention_layer_ids)
        layer_id, loc = ids[self.layer % len(ids)], moves.targets(config, self.slots)
        in_window = layer_id in config.swa_attention_layer_ids
        swa_loc = session.call(op.Translate([*loc, -1])).tensor[:-1].tolist()
        dtype = self.dtype or config.dtype
        k, v = (
            moves.make_rows(f"{self.seed} {name}", self.slots, shape, getattr(torch, dtype), dtype == config.dtype)
            for name, shape in layout.row_shapes(config.parts()[in_window]).items()
        )
        given = moves.record(k, "fused"), moves.record(v, "contiguous"), self.scale, self.scale and 2 * self.scale
        if self.paired:
            session.call(op.SetKv(layer_id, loc, *given, swa_loc))
        else:
            session.call(op.SetKv(layer_id, swa_loc if in_window else loc, *given))


class Shift(Move, frozen=True):
    """It leaves out pairs that would read the window pool's slot 0, whose content is undefined."""

    pairs: list[tuple[int, int]]

    def play(self, session: Session) -> None:
        if peers := mapping.entries(session):
            pairs = ([moves.real_slot(session.config, number) for number in pair] for pair in self.pairs)
            slots = {target: source for target, source in pairs if peers[source] or not peers[target]}
            session.call(op.MoveSlots(list(slots), list(slots.values())))


class Retract(Move, frozen=True):
    """Backs up slots, slides the window, and restores them to other slots."""

    slots: list[int]
    shift: int
    pairs: list[tuple[int, int]]

    def play(self, session: Session) -> None:
        old = list(dict.fromkeys(moves.real_slot(session.config, number) for number in self.slots))
        session.call(pool_op.Backup(old), "b")
        Slide(self.pairs).play(session)
        session.call(op.Restore("b", [moves.real_slot(session.config, slot + self.shift) for slot in old]))


class Inspect(Move, frozen=True):
    def play(self, session: Session) -> None:
        for probe in (queries.SizeBytes(), op.FullInfos(), op.WindowInfos()):
            session.call(probe)
        window = session.config.swa_attention_layer_ids
        ids = window + session.config.full_attention_layer_ids
        if max(ids) < len(ids):  # Where ids have gaps, SGLang's releases count layers in different ways.
            session.call(queries.LayerWaits(window[-1]))


def _draw(component: Component, random: Random, length: int, page_size: int, **fields: Any) -> Scenario:
    count = random.randint(3, 5)
    ids = random.sample(range(random.choice([count, 7])), count)
    split = random.randrange(1, len(ids))
    shape: dict[str, Any] = {
        "size": page_size * -(-random.randint(30, 60) // page_size),
        "size_swa": page_size * -(-random.randint(15, 29) // page_size),
        "full_attention_layer_ids": tuple(ids[:split]),
        "swa_attention_layer_ids": tuple(ids[split:]),
        "head_num": random.randint(1, 3),
        "head_dim": random.choice([3, 8, 24]),
        "v_head_dim": random.choice([None, 5]),
        "swa_head_num": random.choice([None, 4]),
        "swa_head_dim": random.choice([None, 16]),
        "swa_v_head_dim": random.choice([None, 7]),
    }
    config = SwaPoolConfig(page_size=page_size, **shape | fields)
    used = moves.used_slots(config.size + page_size)
    peers = range(-199, 0) if used.start else range(999)

    def slots() -> list[int]:
        return random.sample(used, random.choice([1, 5, 17, 30]))

    def pairs(count: int) -> list[tuple[int, int]]:
        return [(random.choice(used), random.choice([0, *[random.choice(peers)] * 5])) for _ in range(count)]

    def store() -> Move:
        source: DtypeName | None = random.choice([None, "bfloat16", "float32"])
        scale = random.choice([None, 0.3, 1.7])
        return Store(slots(), random.randrange(8), random.randrange(1000), source, scale, random.random() < 0.5)

    kinds: list[Callable[[], Move]] = [
        store,
        lambda: Shift(list(zip(chosen := slots(), chosen[1:] + chosen[:1], strict=True))),
        store,
        lambda: Retract(slots(), -7 if used.start else random.choice(used), pairs(9)),
    ]
    drawn = [kinds[at % len(kinds)]() for at in range(length)]
    random.shuffle(drawn)
    steps = [mapping.Attach(), Slide(pairs(2 * len(used))), *drawn, Inspect()]
    return Scenario(component, config, steps, random.randrange(1000))


_VARIANTS = {
    "bfloat16-page4": Variant("smoke", 4, dtype="bfloat16", page_size=4),
    "float8_e4m3fn-page1": Variant("standard", 12, dtype="float8_e4m3fn", page_size=1),
    "int32-slots": Variant("standard", 8, IndexForm(slot_dtype="int32"), dtype="float16", page_size=16),
    "strided-indices": Variant("standard", 4, IndexForm(stride=3), dtype="float32", page_size=2),
    **{
        f"{dtype}-page{page_size}-long": Variant("deep", 80, dtype=dtype, page_size=page_size)
        for dtype, page_size in zip(DTYPE_NAMES, (1, 2, 16, 64, 4), strict=True)
    },
}
_NARROW: dict[str, Any] = {"page_size": 16, "dtype": "bfloat16", "head_num": 1, "swa_head_num": 1}
_NARROW |= {"full_attention_layer_ids": (0,), "swa_attention_layer_ids": (1,)}
_NARROW |= dict.fromkeys(("head_dim", "v_head_dim", "swa_head_dim", "swa_v_head_dim"), 1)
_LARGE = past_16_bits(12, size=moves.LARGE, size_swa=moves.LARGE, **_NARROW)
for _name, _field in (("full", "head_dim"), ("window", "swa_head_dim")):
    _LARGE |= past_32_bits(12, _name, size=moves.HUGE, size_swa=moves.HUGE, **_NARROW | {_field: 2048})
_TRAFFIC = Traffic(
    SWA_POOL, _draw, _VARIANTS, _VARIANTS["bfloat16-page4"], options=Options(4, page_size=(1, 16)), large=_LARGE
)
FAMILY = Family([SWA_POOL], [stories.cases, stories.illegal], [_TRAFFIC])
