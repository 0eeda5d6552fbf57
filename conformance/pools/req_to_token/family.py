"""The request table: its stories, sweeps, traffic and illegal calls."""

from collections.abc import Iterator
from itertools import product
from random import Random
from typing import Any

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
    past_32_bits,
    weighted,
)
from kvconform.conformance.pools.req_to_token import moves
from kvconform.conformance.pools.req_to_token import operations as op
from kvconform.conformance.pools.req_to_token.components import OBSERVED_ROWS, TABLE
from kvconform.contract import ReqToTokenConfig
from kvconform.engine.component import Component, Operation
from kvconform.engine.scenario import Call, Case, Scenario

_TABLE = Examples(TABLE, fill=0)


def _stories() -> Iterator[Case]:
    yield _TABLE.story(
        "rows-come-from-the-end",
        *(Call(op.NewRequest(), name=name) for name in "abc"),
        Call(op.Alloc(["a", "b"]), [2, 3], {"free_slots": [1]}),
        Call(op.AllocRows(2), None),
        Call(op.AllocRows(0), [], {"available_size": 1}),
        Call(op.Free("a"), state={"free_slots": [1, 2]}),
        Call(op.Alloc(["c", "b", "a"]), [1, 3, 2], {"req_generation": [0, 1, 2, 1]}),
        Call(op.Clear(), state={"free_slots": [1, 2, 3], "req_generation": [0, 0, 0, 0]}),
        generation_rule="reset",
        size=3,
        max_context_len=1,
    )
    yield _TABLE.story(
        "generations-outlast-a-clear",
        Call(op.AllocRows(2), [2, 3]),
        Call(op.Clear(), state={"free_slots": [1, 2, 3], "req_generation": [0, 0, 1, 1]}),
        Call(op.AllocRows(1), [3], {"req_generation": [0, 0, 1, 2]}),
        generation_rule="kept",
        size=3,
        max_context_len=1,
    )
    yield _TABLE.story(
        "cells-outlast-their-request",
        Call(op.AllocRows(1), [2]),
        Call(op.WriteRun(2, 0, [40, 41, 42])),
        Call(op.WriteCells([2, 1], [3, 0], [2**31 - 1, 7])),
        Call(op.FreeRows([2])),
        Call(op.Clear()),
        Call(op.LastLoc([2, 2, 2, 1, 0], [0, 1, 4, 1, 0]), [-1, 40, 2**31 - 1, 7, -1]),
        size=2,
        max_context_len=4,
    )


def _sweeps() -> Iterator[Case]:
    runs = [moves.Prefill(1, start, length) for start in range(5) for length in range(6 - start)]
    yield _TABLE.sweep("every-run", *runs, size=2, max_context_len=5)
    long_runs = [
        moves.Prefill(1, start, length) for start, length in product((0, 1), (511, 513, 1023, 1024, 1025, 2100))
    ]
    yield _TABLE.sweep("long-runs", *long_runs, size=2, max_context_len=2100)
    yield _TABLE.sweep(
        "every-prefix", moves.LookUp(list(product(range(33), range(35)))), level="smoke", size=32, max_context_len=34
    )
    batches = [[(row, row * 5) for row in range(size)] for size in (1, 2, 255, 257, 1023, 1024, 1025)]
    steps = [move(batch) for batch in batches for move in (moves.Decode, moves.LookUp)]
    yield _TABLE.sweep(
        "batch-sizes", moves.TakeRows(1025), *steps, moves.ReturnRows(1025), size=1025, max_context_len=7
    )


def _draw(component: Component, random: Random, length: int, size: int = 0, width: int = 0, **fields: Any) -> Scenario:
    """In a large table, the traffic writes the last positions of the last rows."""
    size, width = size or random.randint(2, 8), width or random.randint(1, 70)
    rows, positions = range(size + 1)[-OBSERVED_ROWS:], range(width + 1)[-71:]

    def cells() -> list[tuple[int, int]]:
        return [(random.choice(rows), random.choice(positions)) for _ in range(random.randrange(9))]

    weights: Weights = {
        lambda: moves.Admit(random.sample(range(size + 1), random.randint(0, min(size, 3)))): 10,
        lambda: moves.Finish(random.randint(0, size)): 16,
        lambda: moves.TakeRows(random.randrange(3)): 3,
        lambda: moves.ReturnRows(random.randrange(4)): 4,
        lambda: moves.Prefill(random.choice(rows), random.choice(positions[:-1]), random.randrange(len(positions))): 6,
        lambda: moves.Decode(cells()): 6,
        lambda: moves.LookUp(cells()): 6,
        moves.Reset: 1,
    }
    config = ReqToTokenConfig(size=size, max_context_len=width, **fields)
    return Scenario(component, config, weighted(random, weights, length), random.randrange(1000))


def _space(component: Component) -> Space:
    steps = [moves.Reset(), moves.Admit([0]), moves.Admit([1, 0]), moves.Finish(0), moves.Finish(1)]
    steps += [moves.TakeRows(1), moves.ReturnRows(1), moves.Prefill(2, 0, 1)]
    return Space(component, ReqToTokenConfig(size=2, max_context_len=2), steps, 0, state=moves.holders)


def _illegal() -> Iterator[Case]:
    start = Call(op.NewRequest(), name="a"), Call(op.AllocRows(1), [3])
    wrong: dict[str, list[Operation]] = {
        "wrong-rows": [
            *(op.FreeRows([3, row]) for row in (0, 2, 3, 4)),
            *(op.Free("a"), op.Alloc(["a", "a"]), op.AllocRows(-1)),
        ],
        "cell-out-of-range": [
            *(op.WriteRun(row, start, [7, 8]) for row, start in ((4, 0), (-1, 0), (3, 3), (3, -1))),
            *(op.WriteRun(3, -2, [7]), op.WriteRun(3, 5, [])),
            *(op.WriteCells([3, row], [0, position], [7, 8]) for row, position in ((4, 0), (3, 4), (3, -1))),
            *(op.LastLoc([row], [length]) for row, length in ((4, 1), (3, 5), (3, -1))),
        ],
        "repeated-cell": [op.WriteCells([3, 3], [1, 1], [7, 8])],
        "wrong-lengths": [op.WriteCells([3], [0, 1], [7, 8]), op.LastLoc([3, 3], [1])],
    }
    yield from _TABLE.but(config={"size": 3, "max_context_len": 4}, opening=start).each_illegal(wrong)


_VARIANTS = {"mixed": Variant("smoke", 60), "long": Variant("deep", 3000)}
_LARGE = past_16_bits(30, size=2, width=2 * SLOT_16) | past_32_bits(60, size=2**13 + 16, width=2 * SLOT_16)
FAMILY = Family(
    [TABLE],
    [_stories, _sweeps, _illegal],
    [Traffic(TABLE, _draw, _VARIANTS, _VARIANTS["mixed"], options=Options(25), large=_LARGE)],
    [Search(TABLE, _space, Bounds(3, 3), Bounds(5, 9), {"two-rows": {}})],
)
