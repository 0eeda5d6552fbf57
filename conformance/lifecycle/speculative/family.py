"""Speculative decoding's index functions: their sweeps and their traffic."""

from collections.abc import Iterator
from itertools import combinations, product
from random import Random
from typing import Any, get_args

from kvconform.conformance.kit import SLOT_16, Examples, Family, Options, Traffic, Variant, past_16_bits
from kvconform.conformance.lifecycle.speculative import moves, stories
from kvconform.conformance.lifecycle.speculative.components import SPECULATIVE
from kvconform.contract.lifecycle.speculative import SpeculativeConfig
from kvconform.engine.component import Component
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Case, Move, Scenario

_SWEEPS = Examples(SPECULATIVE, {"size": 1 << 20}, fill=0)


def _outcomes(random: Random, rows: list[int], width: int) -> list[tuple[int, list[int]]]:
    """Draws the accepted drafts of each request. It is often none of them, and often all."""
    counts = (random.choice([0, width - 1, random.randrange(width), random.randrange(width)]) for _ in rows)
    return [(row, random.sample(range(1, width), count)) for row, count in zip(rows, counts, strict=True)]


def _every_call(random: Random, rows: list[int], topk: int, num_steps: int, width: int) -> list[Move]:
    """Moves that together call each function on this batch."""

    def outcomes() -> list[tuple[int, list[int]]]:
        return _outcomes(random, rows, width)

    return [
        moves.Draft(rows, topk, num_steps),
        moves.Draft(rows, topk, num_steps, "parts"),
        moves.Draft(rows, 1, topk * num_steps, "parts"),
        moves.ReadRagged([(row, random.randint(0, width)) for row in rows], width),
        moves.FindSources(outcomes(), width, random.choice([0, 2, 5])),
        moves.FindTargets(outcomes(), width),
        moves.FindSpare(outcomes(), width),
        moves.Verify(outcomes(), width, width, "uniform"),
        moves.Verify(outcomes(), width),
    ]


def _sweeps() -> Iterator[Case]:
    random = Random(0)
    paths = [list(path) for count in range(4) for path in combinations(range(1, 4), count)]
    requests = list(enumerate(product(range(4), paths), 1))
    outcomes = [(row, path) for row, (_, path) in requests]
    yield _SWEEPS.sweep(
        "every-path",
        moves.Admit([(row, length) for row, (length, _) in requests], 4),
        *(moves.FindSpare(outcomes, 4), moves.Verify(outcomes, 4)),
        page_size=2,
        max_requests=len(requests),
        max_context_len=8,
    )
    yield _SWEEPS.sweep(
        "every-partial-page",
        moves.Admit([(9 - length, length) for length in range(9)], 44),
        *(moves.Draft([*range(1, 10)], 3, num_steps) for num_steps in (1, 2, 3, 4, 5, 9)),
        page_size=4,
        max_requests=9,
        max_context_len=48,
    )
    yield _SWEEPS.sweep(
        "the-end-of-the-table",
        moves.Admit([(2, 9), (1, 3)]),
        *_every_call(random, [2, 1], 2, 1, 3)[:-1],
        *(moves.Admit([(1, 7), (2, 11)]), moves.Verify([(1, []), (2, [])], 1, by="runs")),
        page_size=2,
        max_requests=2,
        max_context_len=12,
    )
    for size in (257, 31, 32, 33, 64, 65, 128, 129, 1025):
        rows = random.sample(range(1, size + 1), size)
        yield _SWEEPS.sweep(
            f"batch-of-{size}",
            moves.Admit([(row, random.randrange(5)) for row in rows], 14),
            *_every_call(random, rows, 3, 2, 4),
            level="standard" if size == 257 else "deep",
            page_size=2,
            max_requests=size,
            max_context_len=20,
        )
    for width in (130, 31, 32, 33, 64, 65, 128, 257, 1025):
        yield _SWEEPS.sweep(
            f"window-of-{width}",
            moves.Admit([(2, 3), (1, 70)], 8 * width),
            *_every_call(random, [2, 1], 10, width // 10, width),
            level="standard" if width == 130 else "deep",
            page_size=4,
            max_requests=2,
            max_context_len=8 * width + 77,
        )


def _draw(
    component: Component, random: Random, length: int, page_size: int, prompt: int = 0, **fields: Any
) -> Scenario:
    """Draws rounds of decoding for a few requests. Each prompt is a little longer than `prompt`."""
    topk, num_steps, width = random.randint(2, 4), random.randint(1, 5), random.randint(3, 9)
    num_pages = -(-(prompt + 24) // page_size) + 2 + topk * (num_steps // page_size + 2)
    rows = range(1, 7)

    def some_rows() -> list[int]:
        return random.sample(rows, random.choice([1, 3, 3, 5, 6]))

    def admit(admitted: list[int]) -> Move:
        return moves.Admit([(row, prompt + random.randrange(2 * page_size + 3)) for row in admitted])

    steps: list[Move] = [admit(random.sample(rows, len(rows)))] if length else []
    others: list[Move] = []
    for number in range(length):
        batch, finder = some_rows(), get_args(moves.Finder)[number % 3]
        others = others or random.sample(_every_call(random, some_rows(), topk, num_steps, width)[1:7], 6)
        steps += [
            moves.ReserveAhead(batch, random.choice([1, 2]) * width),
            moves.Draft(batch, 1 if number % 3 == 2 else topk, num_steps),
            moves.Verify(_outcomes(random, batch, width), width, num_steps + 1, finder),
            *(others.pop(), others.pop()),
        ]
        if number % 3 == 2:
            steps += [moves.Verify(_outcomes(random, batch, width), width, reuses_a_row=True), admit(some_rows())]
    row_width = num_pages * page_size + random.randrange(4)  # A server's rows need not end with a page.
    sizes: dict[str, Any] = {"size": page_size << 14, "max_requests": len(rows), "max_context_len": row_width}
    return Scenario(component, SpeculativeConfig(page_size=page_size, **sizes | fields), steps, random.randrange(1000))


_VARIANTS = {
    "page1": Variant("standard", 3, page_size=1),
    "page16": Variant("standard", 3, page_size=16),
    "int32": Variant("standard", 3, IndexForm("int32"), page_size=4, widths="int32"),
    "strided-indices": Variant("standard", 3, IndexForm(stride=3), page_size=2, widths="int64"),
    **{f"page{size}-long": Variant("deep", 60 if size < 64 else 9, page_size=size) for size in (1, 2, 4, 64, 256)},
}
_LARGE = past_16_bits(3, page_size=4, size=1 << 19, prompt=SLOT_16) | {
    "past-24-bits": Variant("standard", 3, page_size=2, size=1 << 30)
}
FAMILY = Family(
    [SPECULATIVE],
    [stories.stories, _sweeps, stories.illegal],
    [Traffic(SPECULATIVE, _draw, _VARIANTS, options=Options(1, page_size=(1, 8)), large=_LARGE)],
)
