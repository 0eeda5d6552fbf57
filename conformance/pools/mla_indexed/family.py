"""The MLA pool with an index-K buffer. Its traffic is any MLA pool's, with index-K writes and reads among it."""

from collections.abc import Iterator
from random import Random
from typing import Any, get_args

import torch

from kvconform.conformance.kit import Family, Options, Traffic, Variant, past_16_bits, past_32_bits
from kvconform.conformance.pools import moves, queries
from kvconform.conformance.pools.family import draw_moves, each_call_at_the_end, fill_of
from kvconform.conformance.pools.mla_indexed import operations as op
from kvconform.conformance.pools.mla_indexed import stories
from kvconform.conformance.pools.mla_indexed.components import INDEXED
from kvconform.contract.configs import DTYPE_NAMES, DtypeName
from kvconform.contract.pools.mla_indexed import MlaIndexedConfig
from kvconform.engine.component import Component
from kvconform.engine.scenario import Level, Move, Scenario, Session
from kvconform.engine.tensors import TensorRecord


class _Store(Move, frozen=True):
    slots: list[int]
    layer: int = 0
    seed: int = 0
    dtype: DtypeName | None = None
    """Of the rows. None is the pool's."""
    memory: moves.Memory = "contiguous"

    def rows(self, session: Session, width: int) -> TensorRecord:
        dtype = self.dtype or session.config.dtype
        any_bits = dtype == session.config.dtype
        rows = moves.make_rows(f"{self.seed} {width}", self.slots, (1, width), getattr(torch, dtype), any_bits)
        return moves.record(rows, self.memory)

    def where(self, session: Session) -> tuple[int, list[int]]:
        return moves.layer_id(session.config, self.layer), moves.targets(session.config, self.slots)


class StoreKeyAndValue(_Store, frozen=True):
    def play(self, session: Session) -> None:
        widths = session.config.kv_lora_rank, session.config.qk_rope_head_dim
        session.call(op.SetKv(*self.where(session), self.rows(session, widths[0]), self.rows(session, widths[1])))


class StoreIndexK(_Store, frozen=True):
    def play(self, session: Session) -> None:
        session.call(op.SetIndexK(*self.where(session), self.rows(session, session.config.index_head_dim)))


class ReadIndexK(Move, frozen=True):
    slots: list[int]
    layer: int = 0

    def play(self, session: Session) -> None:
        slots = [moves.real_slot(session.config, number) for number in self.slots]
        session.call(op.ReadIndexK(moves.layer_id(session.config, self.layer), slots))


class Inspect(Move, frozen=True):
    def play(self, session: Session) -> None:
        for operation in (queries.SizeBytes(), op.BufferInfos(), op.StateInfos(), op.Views(session.config.start_layer)):
            session.call(operation)


class ReadEndPages(Move, frozen=True):
    """Reads the first and last pages by their addresses."""

    def play(self, session: Session) -> None:
        for page in (1, session.config.size // session.config.page_size):
            session.call(op.ReadPage(page))


def _draw_own_moves(random: Random, num_slots: int) -> list[Move]:
    slots = [
        *random.sample(moves.used_slots(num_slots), random.choice([0, 1, 2, 5, 17])),
        *[0] * random.choice([0, 0, 2]),
    ]
    random.shuffle(slots)
    dtypes: list[DtypeName | None] = [None, None, "bfloat16", "float16", "float32"]
    layer, seed, dtype = random.randrange(8), random.randrange(1000), random.choice(dtypes)
    index_k = StoreIndexK(slots, layer, seed, dtype, random.choice(get_args(moves.Memory)))
    other = StoreKeyAndValue(slots, layer, seed + 1, dtype, index_k.memory), ReadIndexK(slots * 2, layer)
    return [index_k, random.choice(other)]


def _draw(component: Component, random: Random, rounds: int, page_size: int, **fields: Any) -> Scenario:
    drawn: dict[str, Any] = {
        "size": page_size * -(-random.randint(20, 70) // page_size),
        "layer_num": random.randint(1, 3),
        "start_layer": random.choice([0, 5]),
        "kv_lora_rank": random.choice([3, 24, 64]),
        "qk_rope_head_dim": random.choice([1, 8, 24]),
        "index_head_dim": random.choice([1, 5, 24, 128]),
    }
    config = MlaIndexedConfig(page_size=page_size, **drawn | fields)
    num_slots = config.size + page_size
    steps = [
        move for _ in range(rounds) for move in (*_draw_own_moves(random, num_slots), *draw_moves(random, num_slots, 3))
    ]
    return Scenario(
        component,
        config,
        [*each_call_at_the_end(num_slots), *steps, Inspect(), ReadEndPages()],
        fill_of(config, random),
    )


def _variants() -> Iterator[tuple[str, Variant]]:
    for dtype, page_size in zip(DTYPE_NAMES, (1, 128, 16, 64, 4), strict=True):
        level: Level = "smoke" if dtype == "float8_e4m3fn" else "standard"
        yield f"{dtype}-page{page_size}", Variant(level, 4, dtype=dtype, page_size=page_size)
        yield f"{dtype}-page{page_size}-long", Variant("deep", 40, dtype=dtype, page_size=page_size)


_USUAL = Variant("standard", 4, dtype="bfloat16", page_size=4)
_NARROW: dict[str, Any] = {"page_size": 16, "dtype": "bfloat16", "layer_num": 1}
_NARROW |= {"kv_lora_rank": 3, "qk_rope_head_dim": 1, "index_head_dim": 2}
_LARGE = past_16_bits(3, size=moves.LARGE, **_NARROW)
for _name, _field in (("latent", "kv_lora_rank"), ("index", "index_head_dim")):
    _LARGE |= past_32_bits(3, _name, size=moves.HUGE, **_NARROW | {_field: 2048})
FAMILY = Family(
    [INDEXED],
    [stories.cases, stories.illegal],
    [Traffic(INDEXED, _draw, dict(_variants()), _USUAL, options=Options(1, page_size=(1, 16)), large=_LARGE)],
)
