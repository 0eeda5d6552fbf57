"""Every alignment, where there are few enough, and the sizes around a kernel's block edges."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations_with_replacement, product
from random import Random
from typing import Any, get_args

from kvconform.conformance.allocators.components import PAGED, SWA, TOKEN
from kvconform.conformance.allocators.moves import Drain, Finish, FinishInPieces, Grow, Reset, ToggleGroup, decode
from kvconform.conformance.allocators.traffic import PAGE_SIZES, WHOLE_ROW, config_of
from kvconform.conformance.allocators.window_moves import FinishSideBySide, GrowWithTail, Slide
from kvconform.conformance.kit import Examples
from kvconform.contract.configs import AllocatorConfig, MergeRule
from kvconform.engine.component import Component
from kvconform.engine.scenario import Case, Level, Move, Scenario

Sweep = tuple[int, list[Move]]
"""The pages that it needs, and its moves."""
SweepOf = Callable[[int], Sweep]
"""From a page size."""


def _lengths(page_size: int) -> list[int]:
    """Up to two pages and a token: all of them for small pages, else those around the edges."""
    edges = {edge * page_size + by for edge in range(3) for by in (-1, 0, 1)} | {page_size // 2}
    return [length for length in range(2 * page_size + 2) if page_size <= 16 or length in edges]


def extend_alignments(page_size: int) -> Sweep:
    prefixes, gains = zip(*product(_lengths(page_size), repeat=2), strict=True)
    return 5 * len(gains), [Grow(list(enumerate(prefixes))), Grow(list(enumerate(gains)))]


def extend_alignments_alone(page_size: int) -> Sweep:
    num_pages, (prefill, extend) = extend_alignments(page_size)
    assert isinstance(extend, Grow)
    return num_pages, [prefill, *(Grow([request]) for request in extend.batch)]


def decode_alignments(page_size: int) -> Sweep:
    lengths = _lengths(page_size)
    return 6 * len(lengths), [Grow(list(enumerate(lengths))), *[decode(range(len(lengths)))] * 3]


def batch_sizes(*sizes: int) -> SweepOf:
    def sweep(page_size: int) -> Sweep:
        steps: list[Move] = []
        for size in sizes:
            prefill = Grow([(request, request * 7 % (page_size + 2)) for request in range(size)])
            steps += [prefill, decode(range(size)), prefill, Finish(list(range(size)), shuffle=size)]
        return 6 * max(sizes), steps

    return sweep


def long_rows(page_size: int) -> Sweep:
    """One long request between short ones, freed as a segment of over 1,024 pages."""
    long = 1030 * page_size + 1
    grow = Grow([(0, 1), (1, long), (2, 0), (3, page_size + 1)])
    return 2100, [grow, grow, FinishInPieces(1, [(1, WHOLE_ROW)])]


def doubling(longest: int) -> SweepOf:
    """Each power of two, in a row of its own: a kernel must serve them all with the same block."""

    def sweep(page_size: int) -> Sweep:
        lengths = [1 << exponent for exponent in range(longest.bit_length())]
        steps = [step for length in lengths for step in (Grow([(0, length)]), Finish([0]))]
        return longest // page_size, list(steps)

    return sweep


def _freeing(page_size: int, frees: list[Move], grouped: bool = False) -> Sweep:
    """Each free has a row of its own. Rows grow in turns, so their pages are apart."""
    turn = Grow([(request, page_size) for request in range(len(frees))])
    return 3 * len(frees), [turn, turn, turn, *[ToggleGroup()] * grouped, *frees]


def _bounds(page_size: int) -> Iterator[tuple[int, tuple[int, int]]]:
    return enumerate(combinations_with_replacement(range(2 * page_size + 2), 2))


def segment_bounds(page_size: int, grouped: bool = False) -> Sweep:
    frees: list[Move] = [FinishInPieces(row, [(start, end - start)]) for row, (start, end) in _bounds(page_size)]
    return _freeing(page_size, frees, grouped)


def _cuts(first: int, second: int) -> list[tuple[int, int]]:
    return [(0, first), (0, second - first), (0, WHOLE_ROW)]


def segment_cuts(page_size: int, grouped: bool = False) -> Sweep:
    return _freeing(page_size, [FinishInPieces(row, _cuts(*at)) for row, at in _bounds(page_size)], grouped)


def segment_gaps(page_size: int) -> Sweep:
    frees: list[Move] = [
        FinishInPieces(row, [(0, first), (second - first, WHOLE_ROW)]) for row, (first, second) in _bounds(page_size)
    ]
    return _freeing(page_size, frees)


def full_segment_cuts(page_size: int, grouped: bool = False) -> Sweep:
    return _freeing(page_size, [FinishSideBySide(row, _cuts(*at)) for row, at in _bounds(page_size)], grouped)


def slides(page_size: int) -> Sweep:
    num_pages, steps = _freeing(page_size, [Slide(row, length) for row, length in enumerate(_lengths(page_size))])
    return num_pages, [*steps, *steps[-2:], Finish(list(range(len(_lengths(page_size)))))]


def tails(page_size: int) -> Sweep:
    shapes = list(product(range(page_size + 1), _lengths(page_size), range(2)))
    prefill = Grow([(row, prefix) for row, (prefix, _, _) in enumerate(shapes)])
    return 4 * len(shapes), [prefill, *(GrowWithTail(row, *shape[1:]) for row, shape in enumerate(shapes))]


def sweep_case(
    component: Component,
    name: str,
    level: Level,
    page_size: int,
    sweep: SweepOf,
    sized: Callable[[int, int], AllocatorConfig] | None = None,
    drain: Callable[[], Move] = Drain,
) -> Case:
    """`sized` gives a config from a number of pages and a page size."""

    def build(_: Random) -> Scenario:
        num_pages, steps = sweep(page_size)
        config = (sized or partial(config_of, component))(num_pages + 30, page_size)
        # Every third page goes back first, then the others, so that no run of free pages is long or ascending.
        scatter = [Grow([(row, page_size) for row in range(30)]), *(Finish(list(range(at, 30, 3))) for at in range(3))]
        return Scenario(component, config, [*scatter, *steps, drain()])

    return Case(f"{component.name}/sweep/{name}-page{page_size}", level, build)


def _merge_threshold(component: Component, name: str, level: Level, page_size: int, **fields: Any) -> Case:
    """Low pages are released, and 0 to 7 high ones are ready. Which ones a call gets shows whether it merged."""
    steps: list[Move] = []
    for ready, call in product(range(8), [Grow([(1, page_size + 1), (2, 0), (3, 1)]), decode([1, 2, 3])]):
        taken = [(0, 4 * page_size), (1, page_size), (2, 1), (4, (10 - ready) * page_size)]
        steps += [Reset(), Grow(taken), Finish([0]), call, Grow([(5, 1)])]
    return Examples(component, config_of(component, 16, page_size, need_sort=True, **fields)).sweep(
        name, *steps, level=level
    )


def cases() -> Iterator[Case]:
    yield sweep_case(TOKEN, "batch-sizes", "standard", 1, batch_sizes(1, 2, 1023, 1025))
    yield sweep_case(TOKEN, "segment-cuts", "standard", 1, segment_cuts)
    yield _merge_threshold(TOKEN, "merge", "standard", 1)
    yield sweep_case(PAGED, "doubling", "smoke", 16, doubling(1 << 10))
    yield sweep_case(PAGED, "doubling", "standard", 128, doubling(1 << 17))
    for component in (PAGED, SWA):
        for page_size in PAGE_SIZES:
            usual: Level = "smoke" if page_size == 4 else "standard"
            yield sweep_case(component, "extend", usual, page_size, extend_alignments)
            yield sweep_case(component, "decode", usual, page_size, decode_alignments)
        for page_size in (2, 4, 8):
            level: Level = "standard" if page_size == (4 if component is PAGED else 2) else "deep"
            yield sweep_case(component, "extend-alone", level, page_size, extend_alignments_alone)
            yield sweep_case(component, "segment-bounds", level, page_size, segment_bounds)
            yield sweep_case(component, "segment-bounds-grouped", level, page_size, lambda at: segment_bounds(at, True))
            yield sweep_case(component, "segment-cuts", level, page_size, segment_cuts)
            yield sweep_case(component, "segment-cuts-grouped", level, page_size, lambda at: segment_cuts(at, True))
            yield sweep_case(component, "segment-gaps", level, page_size, segment_gaps)
            if component is SWA:
                yield sweep_case(SWA, "full-segment-cuts", level, page_size, full_segment_cuts)
                yield sweep_case(
                    SWA, "full-segment-cuts-grouped", level, page_size, lambda at: full_segment_cuts(at, True)
                )
                yield sweep_case(SWA, "slide", level, page_size, slides)
                yield sweep_case(SWA, "tail", level, page_size, tails)
        yield sweep_case(component, "batch-of-1100", "smoke", 4, batch_sizes(1100))
        yield sweep_case(
            component, "batch-sizes", "standard", 4, batch_sizes(1, 2, 3, 32, 33, 128, 129, 1023, 1024, 1025)
        )
        yield sweep_case(component, "batch-sizes-large", "deep", 16, batch_sizes(2047, 2048, 2049, 4097, 8193))
        yield sweep_case(component, "long-rows", "standard", 4, long_rows)
        yield sweep_case(component, "long-rows", "deep", 64, long_rows)
        for rule in get_args(MergeRule):
            level = "standard" if component is PAGED else "deep"
            yield _merge_threshold(component, f"merge-{rule.replace('_', '-')}", level, 4, merge_rule=rule)
