"""The decode server's request table. It has the plain table's calls, observations and invariants."""

from collections.abc import Iterator
from random import Random
from typing import Any

from kvconform.conformance.kit import (
    SLOT_16,
    Bounds,
    Do,
    Examples,
    Family,
    Options,
    Search,
    Space,
    Traffic,
    Variant,
    Weights,
    past_16_bits,
    past_32_bits,
    step,
    weighted,
)
from kvconform.conformance.pools.decode_table import rules
from kvconform.conformance.pools.req_to_token import moves
from kvconform.conformance.pools.req_to_token import operations as op
from kvconform.conformance.pools.req_to_token.components import OBSERVED_ROWS, TableComponent
from kvconform.contract import Backend
from kvconform.contract.pools.decode_table import DecodeReqToTokenConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Component, Invariants, Operation, State
from kvconform.engine.scenario import Case, Move, Scenario, Session


class DecodeTableComponent(TableComponent):
    def check_size(self, config: Any) -> None:
        super().check_size(config.plain())

    def fill(self, subject: Any, config: Any, seed: int) -> None:
        super().fill(subject, config.plain(), seed)

    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        sizes = {"size": subject.size, "pre_alloc_size": subject.pre_alloc_size}
        return sizes | dict(super().observe(subject, config.plain(), backend))

    def invariants(self, config: Any) -> Invariants:
        return super().invariants(config.plain())

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        takes_rows = isinstance(operation, op.Alloc) and observation in ("result", "free_slots")
        if takes_rows or observation.endswith("size"):
            return rules.EXTRA_ROWS
        return super().blame(config, operation, observation, index)


DECODE_TABLE = DecodeTableComponent(
    DecodeReqToTokenConfig, [op.NewRequest, op.Alloc, op.Free, op.Clear, op.WriteRun, op.WriteCells]
)


class Admit(moves.Admit, frozen=True):
    """Of the requests that have a row already, only one stays in the batch. SGLang 0.5.14 takes no more."""

    def play(self, session: Session) -> None:
        holders: Any = moves.holders(session)
        again = [number for number in self.requests if f"r{number}" in holders[0]]
        moves.Admit([number for number in self.requests if number not in again[1:]]).play(session)


def _examples() -> Iterator[Case]:
    requests = [step(op.NewRequest(), name=name) for name in "abcd"]
    examples = Examples(DECODE_TABLE, {"size": 1, "pre_alloc_size": 2, "max_context_len": 2}, requests, fill=0)
    yield examples.story(
        "more-rows-than-may-run",
        step(op.Alloc(["a", "b"]), [1, 2], size=1, free_slots=[3]),
        step(op.Alloc(["c", "d"]), None),
        step(op.Free("a"), free_slots=[3, 1]),
        step(op.Alloc(["c", "b", "d"]), [3, 2, 1], available_size=0),
        step(op.WriteRun(3, 0, [40, 41])),
        step(op.Clear(), free_slots=[1, 2, 3]),
    )
    wrong = op.Free("a"), op.Alloc(["a", "a"]), op.WriteRun(4, 0, [7]), op.WriteCells([4], [0], [7])
    yield examples.illegal("wrong-rows", *wrong)


def _draw(component: Component, random: Random, length: int, size: int = 0, width: int = 9, **fields: Any) -> Scenario:
    """The traffic writes the last positions of the last rows, which include the extra ones."""
    fields = {"size": size or random.randint(1, 4), "pre_alloc_size": random.randint(1, 4)} | fields
    config = DecodeReqToTokenConfig(max_context_len=width, **fields)
    rows = range(config.plain().size + 1)[-OBSERVED_ROWS:]

    def slots(count: int) -> list[int]:
        return [random.randrange(2**31) for _ in range(count)]

    def write_run() -> Move:
        count = random.randint(1, 9)
        return Do(op.WriteRun(random.choice(rows), width - count, slots(random.randint(0, count))))

    def write_cells() -> Move:
        chosen = random.sample(rows, 2)
        return Do(op.WriteCells(chosen, [width - random.randint(1, 9) for _ in chosen], slots(2)))

    weights: Weights = {
        lambda: Admit(random.sample(range(9), random.randrange(4))): 10,
        lambda: moves.Finish(random.randrange(9)): 16,
        write_run: 2,
        write_cells: 2,
        moves.Reset: 1,
    }
    return Scenario(component, config, [*weighted(random, weights, length), write_run()], random.randrange(1000))


def _space(component: Component) -> Space:
    steps = [moves.Reset(), Admit([0]), Admit([1, 0]), Admit([2]), moves.Finish(0), moves.Finish(1)]
    config = DecodeReqToTokenConfig(size=1, pre_alloc_size=1, max_context_len=1)
    return Space(component, config, steps, 0, state=moves.holders)


_VARIANTS = {"mixed": Variant("standard", 40), "long": Variant("deep", 2000)}
_LARGE = past_16_bits(5, size=1, width=2 * SLOT_16) | past_32_bits(40, size=2**13 + 16, width=2 * SLOT_16)
_TRAFFIC = Traffic(
    DECODE_TABLE, _draw, _VARIANTS, Variant("standard", 20), options=Options(15, pre_alloc_size=(0, 3)), large=_LARGE
)
FAMILY = Family(
    [DECODE_TABLE],
    [_examples],
    [_TRAFFIC],
    [Search(DECODE_TABLE, _space, Bounds(2, 2), Bounds(4, 9), {"two-rows": {}})],
)
