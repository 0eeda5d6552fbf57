"""Slot -1 as padding, in each call of each KV pool that takes slots to write."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import msgspec

from kvconform.conformance.kit import Examples, Family, Traffic, Variant
from kvconform.conformance.pools import moves
from kvconform.conformance.pools import operations as op
from kvconform.conformance.pools.components import MHA, MLA
from kvconform.conformance.pools.formats.declared import only_with
from kvconform.conformance.pools.formats.pools import BUILT_ON_OTHERS, POOLS, Pool
from kvconform.conformance.pools.packed.operations import Transfer
from kvconform.conformance.pools.stories import read, rows
from kvconform.engine.component import Component, Operation
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Call, Case, Level, Move, Scenario, Session, T
from kvconform.engine.values import Value


class PadWithMinusOne(Move, frozen=True):
    """Plays a move with -1 as its padding. A move of slots gains two padding pairs, and a restore skips a row."""

    move: Any

    def play(self, session: Session) -> None:
        self.move.play(_PaddedSession(session))


class _PaddedSession:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.config, self.state = session.config, session.state

    def perform(self, call: Call) -> Value:
        result = self._session.perform(replace(call, operation=_padded(call.operation)))
        self.state = self._session.state
        return result

    def call(self, operation: Operation, name: str | None = None) -> Value:
        return self.perform(Call(operation, name=name))

    def memory(self, kind: type[T]) -> T:
        return self._session.memory(kind)


def _padded(operation: Any) -> Any:
    match operation:
        case op.MoveSlots(targets, sources) | Transfer(targets, sources) if sources:
            return type(operation)([-1, *targets, -1], [-1, *sources, sources[0]])
        case _ if operation.op == "load_cpu_copy" and operation.target_fields and operation.indices:
            return msgspec.structs.replace(operation, indices=[-1, *operation.indices[1:]])
    return operation.padded_with_minus_one()


def _with_minus_one(scenario: Scenario) -> Scenario:
    return replace(scenario, steps=[*map(PadWithMinusOne, scenario.steps)])


def _each_write(pool: Pool, component: Component, random: Random, length: int, **fields: Any) -> Scenario:
    return _with_minus_one(pool.each_write(**fields))


def _large_batch(pool: Pool, component: Component, random: Random, length: int, **fields: Any) -> Scenario:
    """A few tokens and `length` padding rows, as in a graph that was captured for a larger batch."""
    steps = [moves.Store([*range(4, 15), *[0] * length], layer=1, in_parts=True)]
    return _with_minus_one(replace(pool.each_write(**fields), steps=steps))


def _traffic(pool: Pool, component: Component, random: Random, length: int, **fields: Any) -> Scenario:
    return _with_minus_one(pool.draw(component, random, length, **fields))


def _drawn_cases() -> Iterator[Case]:
    for pool in POOLS:
        page = {"page_size": pool.fields["page_size"]}
        level: Level = "deep" if pool.suffix or pool.component.name in BUILT_ON_OTHERS else "standard"
        wide, narrow = Variant("standard", 0, **page), Variant(level, 0, IndexForm("int32"), **page)
        variants: dict[Any, dict[str, Variant]] = {_each_write: {"minus-one-int64": wide, "minus-one-int32": narrow}}
        if not pool.component.name.startswith("pool.host"):  # Their traffic loads whole pages, and has no padding.
            variants[_traffic] = {"minus-one-traffic": Variant("deep", 12, IndexForm("int32", 2), **pool.fields)}
        if pool.component in (MHA, MLA):
            variants[_large_batch] = {"minus-one-in-a-large-batch": Variant("standard", 1100, **page)}
        for draw, named in variants.items():
            yield from only_with(
                Traffic(pool.component, partial(draw, pool), named, kind="padding").cases(), -1, suffix=pool.suffix
            )


def _stories() -> Iterator[Case]:
    mha = Examples(MHA, {"size": 7, "page_size": 1, "layer_num": 2, "head_num": 1, "head_dim": 1, "dtype": "float16"})
    three, batch, held = rows("float16", [3]), rows("float16", [1], [9]), rows("float16", [1], [3])
    opening = [Call(op.SetKv(layer, [7], three, three)) for layer in (0, 1)]
    yield mha.story(
        "slot-minus-one-is-not-the-last-slot",
        *opening,
        Call(op.SetKv(1, [4, -1], batch, batch)),
        read(op.Read(1, [4, 7]), k=held, v=held),
        read(op.Read(0, [7]), k=three, v=three),
    )
    drafts, kept = rows("float16", [5], [6], [7], [8], [9], [2]), rows("float16", [5], [8], [0], [3])
    yield mha.story(
        "both-padding-slots-in-one-commit",
        *opening,
        Call(op.SetPrefixes(1, [1, -1, 0, 2, -1, 3], drafts, drafts, commit_lens=[3, 1])),
        Call(op.MoveSlots([0, -1], [-1, 1])),
        read(op.Read(1, [1, 2, 3, 7]), k=kept, v=kept),
        level="standard",
    )
    reads = op.MoveSlots([4], [-1]), op.MoveSlots([0], [-2]), op.MoveSlots([0], [8]), op.Backup([-1])
    yield from only_with([mha.but(fill=0).illegal("slot-minus-one-is-never-read", *reads)], -1)


FAMILY = Family([], [_stories, _drawn_cases], [])
