"""The Mamba allocator: its stories, sweep, illegal calls and traffic."""

from collections.abc import Iterator
from itertools import product
from random import Random
from typing import Any

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators import search
from kvconform.conformance.allocators.mamba import (
    MAMBA,
    BeginReserve,
    Drain,
    EndReserve,
    ReserveBegin,
    ReserveEnd,
    ToggleReserve,
)
from kvconform.conformance.allocators.moves import Finish, Reserve, Reset
from kvconform.conformance.allocators.traffic import past
from kvconform.conformance.kit import (
    SLOT_16,
    Bounds,
    Examples,
    Family,
    Options,
    Search,
    Space,
    Traffic,
    Variant,
    Weights,
    past_16_bits,
    step,
    weighted,
)
from kvconform.engine.component import Component
from kvconform.engine.scenario import Case, Move, Scenario

_MAMBA = Examples(MAMBA)


def _stories() -> Iterator[Case]:
    yield _MAMBA.story(
        "freed-slots-go-to-the-back",
        step(op.Alloc(3), [1, 2, 3], available_size=1, size=4),
        step(op.Free([3, 1])),
        step(op.Alloc(4), None),
        step(op.Alloc(3), [4, 3, 1]),
        size=4,
    )
    yield _MAMBA.story(
        "only-single-slots-use-the-reserve",
        step(ReserveBegin(3), available_size=3),
        step(op.Alloc(2), [4, 5]),
        step(op.Alloc(1), [1], available_size=1),
        step(op.Alloc(2), None),
        step(ReserveEnd(), available_size=3),
        step(ReserveBegin(4), available_size=3),
        step(op.Alloc(1), [6]),
        step(ReserveEnd()),
        step(op.Alloc(2), [2, 3]),
        size=6,
    )
    yield _MAMBA.story(
        "clear-drops-the-reserve",
        step(ReserveBegin(1)),
        step(op.Clear(), available_size=4),
        step(op.Alloc(1), [1]),
        step(op.Alloc(1), [2]),
        size=4,
    )


def _drained() -> Iterator[Case]:
    examples, steps = _MAMBA.but(closing=[Drain()]), list[Move]()
    for reserved, first, second in product(range(5), range(3), range(1, 3)):
        steps += [ToggleReserve(reserved), Reserve(0, first), Reserve(1, second), ToggleReserve(0), Finish([1, 0])]
    yield examples.sweep("reserves", *steps, size=3)
    wrong = [op.Free([1, 1]), op.Free([1, 3]), op.Free([0]), op.Free([5]), op.Alloc(-1), ReserveBegin(-1)]
    yield examples.illegal("wrong-slots", step(op.Alloc(2)), *wrong, size=4)
    yield examples.illegal("in-a-group", step(ReserveBegin(2)), op.Free([1]), ReserveBegin(1), size=4)


def _draw(component: Component, random: Random, length: int, taken: int = 0, **fields: Any) -> Scenario:
    weights: Weights = {
        lambda: Reserve(random.randrange(5), random.choice([0, 1, 1, 1, 2, 3])): 10,
        lambda: Finish(random.sample(range(5), 2), random.randrange(9)): 3,
        lambda: ToggleReserve(random.randrange(6)): 4,
        Reset: 0.3,
    }
    config = component.config_type(**{"size": random.randint(4, 12) + taken} | fields)
    steps = weighted(random, weights, length)
    return Scenario(component, config, [*(past(Reserve(-1, taken), steps) if taken else steps), Drain()])


def _space(component: Component) -> Space:
    steps = [Reset(), Reserve(0, 1), Reserve(1, 2), Finish([0]), Finish([1]), BeginReserve(2), EndReserve()]
    return Space(component, component.config_type(size=3), steps, state=search.state, closing=[Drain()])


_VARIANTS = {"mixed": Variant("smoke", 60), "long": Variant("deep", 3000)}
_LARGE = past_16_bits(15, taken=SLOT_16)
FAMILY = Family(
    [MAMBA],
    [_stories, _drained],
    [Traffic(MAMBA, _draw, _VARIANTS, _VARIANTS["mixed"], options=Options(15), large=_LARGE)],
    [Search(MAMBA, _space, Bounds(3, 3), Bounds(5, 9), {"three-slots": {}})],
)
