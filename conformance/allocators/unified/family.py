"""The unified SWA allocator: its traffic, sweeps and illegal calls."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from random import Random
from typing import Any

from kvconform.conformance.allocators import illegal, moves, search, sweeps
from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.traffic import Requests, past, variants
from kvconform.conformance.allocators.unified import operations as unified
from kvconform.conformance.allocators.unified import stories
from kvconform.conformance.allocators.unified.components import UNIFIED
from kvconform.conformance.allocators.unified.moves import Drain, Flush, HandOver, LookUp, Slide
from kvconform.conformance.allocators.window_moves import FinishSideBySide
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
    past_16_bits,
    step,
    weighted,
)
from kvconform.contract.allocators.unified import UnifiedSwaConfig
from kvconform.engine.component import Component, Operation
from kvconform.engine.scenario import Case, Level, Move, Scenario


def _config(num_pages: int, page_size: int, **fields: Any) -> UnifiedSwaConfig:
    """Both sides hold `num_pages` at once, past the padding page."""
    size = (num_pages + 2) * page_size
    usual: dict[str, Any] = {"full_layers": 2, "swa_layers": 1, "layer_bytes": 2, "lazy_compaction": True}
    usual |= {"size": size, "size_swa": size, "page_size": page_size}
    return UnifiedSwaConfig(**usual | fields)


def _draw(component: Component, random: Random, length: int, page_size: int, taken: int = 0, **fields: Any) -> Scenario:
    requests = Requests(random, page_size, num_requests := random.randint(2, 8))
    request, tokens = requests.request, requests.length
    weights = requests.weights() | {
        lambda: moves.Reserve(request(), random.randrange(4)): 2,
        lambda: Slide(request(), random.choice([0, tokens()]), tokens(), random.random() < 0.5): 6,
        lambda: FinishSideBySide(request()): 2,
        lambda: HandOver(request(), request()): 1,
        lambda: LookUp(request()): 1,
        Flush: 2,
    }
    drawn = {"full_layers": random.randint(1, 5), "swa_layers": random.randint(1, 5)}
    num_pages = num_requests * random.randint(2, 5) + taken // page_size
    config = _config(num_pages, page_size, **drawn | {"layer_bytes": random.choice([1, 2, 3, 8])} | fields)
    steps = weighted(random, weights, length)
    steps = past(moves.Grow([(-1, taken)]), steps) if taken else steps
    return Scenario(component, config, [*steps, Drain()], random.randrange(1000))


def _space(component: Component, page_size: int, **fields: Any) -> Space:
    """Request 1 holds a page behind those of request 0, so a free leaves a hole."""
    steps = [*search.moves_of_a_row(page_size), Slide(0, 0, page_size), moves.Reserve(1, 1), Flush()]
    return Space(component, _config(3, page_size, **fields), steps, 0, state=search.state, closing=[Drain()])


def _every_hole_pattern(name: str, level: Level, num_pages: int, lazy: bool) -> Case:
    """Frees each subset of some pages, and packs what is left."""
    steps: list[Move] = []
    for freed in product((False, True), repeat=num_pages):
        rows = [row for row in range(num_pages) if freed[row]]
        steps += [moves.Reset(), moves.Grow([(row, 1) for row in range(num_pages)]), moves.Finish(rows[::-1])]
        steps += [Flush(), moves.Reserve(num_pages, len(rows) + 1)] if lazy else []
    config = _config(num_pages + 1, 1, lazy_compaction=lazy)
    return Examples(UNIFIED, config, fill=0).sweep(f"holes-in-{num_pages}-{name}", *steps, level=level)


def _sweeps() -> Iterator[Case]:
    for name, lazy in (("eager", False), ("lazy", True)):
        yield _every_hole_pattern(name, "standard", 4, lazy)
        yield _every_hole_pattern(name, "deep", 8, lazy)
    uneven = Examples(UNIFIED, _config(0, 1), [moves.Reserve(0, 5), Slide(0, 0, 4, False), Drain()], fill=0)
    for (size, size_swa), (more, full, window) in product(((8, 40), (40, 8)), (("full", 3, 1), ("window", 1, 3))):
        name = f"sizes-{size}-and-{size_swa}-more-{more}-layers"
        yield uneven.sweep(name, size=size, size_swa=size_swa, full_layers=full, swa_layers=window)
    yield Examples(UNIFIED, _config(8200, 1, full_layers=1, layer_bytes=4), fill=0).sweep(
        "flush-limit",  # Each side has 4100 holes behind as many live pages.
        *(moves.Reserve(0, 4100), moves.Reserve(1, 4100), moves.Finish([0])),
        *(step(unified.Flush(), count) for count in (8192, 8, 0)),
        Drain(),
    )
    shared: list[tuple[str, Level, int, sweeps.SweepOf]] = [
        ("extend", "standard", 4, sweeps.extend_alignments),
        ("decode", "standard", 4, sweeps.decode_alignments),
        ("batch-sizes", "standard", 2, sweeps.batch_sizes(1, 1025)),
        ("segment-cuts", "standard", 2, sweeps.segment_cuts),
        ("segment-bounds", "deep", 4, sweeps.segment_bounds),
        ("segment-cuts-grouped", "deep", 4, partial(sweeps.segment_cuts, grouped=True)),
        ("full-segment-cuts", "standard", 2, sweeps.full_segment_cuts),
        ("full-segment-cuts", "deep", 4, sweeps.full_segment_cuts),
        ("long-rows", "deep", 4, sweeps.long_rows),
    ]
    for sweep in shared:
        yield sweeps.sweep_case(UNIFIED, *sweep, _config, Drain)


def _illegal() -> Iterator[Case]:
    config = UnifiedSwaConfig(size=16, size_swa=16, page_size=4, full_layers=1, swa_layers=1, layer_bytes=4)
    examples = Examples(UNIFIED, config, [illegal.ROW], [Drain()])
    wrong: dict[str, list[Operation]] = {
        **illegal.PAGED_WRONG,
        "full-side-before-window": illegal.WINDOW_WRONG["full-side-before-peers"],
        "wrong-window-slots": [
            *(unified.FreeSwa([999]), unified.FreeSwa([-1]), unified.FreeSwa([4, 4]), unified.FreeSwa([4, 5], 1)),
            *(unified.TranslateFull([32]), unified.TranslateWindow([-2])),
        ],
    }
    yield from examples.each_illegal({**wrong, "in-a-group": illegal.IN_A_GROUP})
    dead, live, other, free = (list(range(page * 4, page * 4 + 4)) for page in (1, 2, 3, 4))
    pairs = [(live, other), (live, dead), (dead, dead), (free, live), (dead[:2], live[:2]), (dead, live + other)]
    transfers = [unified.Transfer(*pair) for pair in [*pairs, (dead, live[::-1])]]
    yield examples.but(opening=[step(op.Alloc(12)), step(unified.FreeSwa(dead))]).illegal("wrong-transfer", *transfers)


_USUAL = Variant("standard", 40, page_size=16, lazy_compaction=False)
FAMILY = Family(
    [UNIFIED],
    [stories.cases, _sweeps, _illegal],
    [
        Traffic(
            UNIFIED,
            _draw,
            variants((1, 2, 16, 256), "lazy_compaction", "lazy"),
            _USUAL,
            options=Options(10, page_size=(1, 4)),
            large=past_16_bits(12, page_size=256, taken=SLOT_16),
        )
    ],
    [
        Search(
            UNIFIED,
            _space,
            Bounds(2, 2),
            Bounds(3, 5),
            {"page2-lazy": {"page_size": 2}, "page2": {"page_size": 2, "lazy_compaction": False}},
        )
    ],
)
