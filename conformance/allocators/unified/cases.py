"""This family's part of the catalog."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from random import Random

import msgspec

from kvconform.conformance.allocators import illegal, moves, sweeps
from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.stories import step
from kvconform.conformance.allocators.traffic import Traffic, traffic_cases
from kvconform.conformance.allocators.unified import operations as unified
from kvconform.conformance.allocators.unified import stories
from kvconform.conformance.allocators.unified.components import UNIFIED
from kvconform.conformance.allocators.unified.moves import Drain, Flush, HandOver, LookUp, Slide
from kvconform.conformance.allocators.window_moves import FinishSideBySide
from kvconform.contract.allocators.unified import UnifiedSwaConfig
from kvconform.engine.component import Operation
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Case, Level, Move, Scenario, Step

COMPONENTS = [UNIFIED]


def cases() -> Iterator[Case]:
    yield from stories.cases()
    yield from _sweeps()
    yield from traffic_cases(UNIFIED, _traffic, (1, 2, 16, 256), flag="lazy")
    yield from _illegal()


def _config(
    num_pages: int, page_size: int, lazy: bool = True, layers: tuple[int, int] = (2, 1), layer_bytes: int = 2
) -> UnifiedSwaConfig:
    """Both sides hold `num_pages` at once, past the padding page."""
    size = (num_pages + 2) * page_size
    return UnifiedSwaConfig(
        size=size,
        size_swa=size,
        page_size=page_size,
        full_layers=layers[0],
        swa_layers=layers[1],
        layer_bytes=layer_bytes,
        lazy_compaction=lazy,
    )


def _traffic(page_size: int, lazy: bool, length: int, form: IndexForm, random: Random) -> Scenario:
    traffic = Traffic(random, page_size, num_requests := random.randint(2, 8))
    request, tokens = traffic.request, traffic.length
    traffic.weights |= {
        lambda: moves.Reserve(request(), random.randrange(4)): 2,
        lambda: Slide(request(), random.choice([0, tokens()]), tokens(), random.random() < 0.5): 6,
        lambda: FinishSideBySide(request()): 2,
        lambda: HandOver(request(), request()): 1,
        lambda: LookUp(request()): 1,
        Flush: 2,
    }
    layers = random.randint(1, 5), random.randint(1, 5)
    config = _config(num_requests * random.randint(2, 5), page_size, lazy, layers, random.choice([1, 2, 3, 8]))
    return Scenario(UNIFIED, config, [*traffic.draw(length), Drain()], random.randrange(1000), form)


def _every_hole_pattern(num_pages: int, lazy: bool) -> Scenario:
    """Frees each subset of some pages, and packs what is left."""
    steps: list[Move] = []
    for freed in product((False, True), repeat=num_pages):
        rows = [row for row in range(num_pages) if freed[row]]
        steps += [moves.Reset(), moves.Grow([(row, 1) for row in range(num_pages)]), moves.Finish(rows[::-1])]
        steps += [Flush(), moves.Reserve(num_pages, len(rows) + 1)] if lazy else []
    return Scenario(UNIFIED, _config(num_pages + 1, 1, lazy), steps, fill=0)


def _flush_limit() -> Scenario:
    """Each side has 4100 holes behind as many live pages."""
    steps: list[Step] = [moves.Reserve(0, 4100), moves.Reserve(1, 4100), moves.Finish([0])]
    steps += [step(unified.Flush(), count) for count in (8192, 8, 0)]
    return Scenario(UNIFIED, _config(8200, 1, layers=(1, 1), layer_bytes=4), [*steps, Drain()], fill=0)


def _sweeps() -> Iterator[Case]:
    for name, lazy in (("eager", False), ("lazy", True)):
        yield Case.fixed(f"sweep/holes-in-4-{name}", "standard", _every_hole_pattern(4, lazy))
        yield Case.fixed(f"sweep/holes-in-8-{name}", "deep", _every_hole_pattern(8, lazy))
    for size, size_swa in ((8, 40), (40, 8)):
        for name, layers in (("full", (3, 1)), ("window", (1, 3))):
            uneven = msgspec.structs.replace(_config(0, 1, layers=layers), size=size, size_swa=size_swa)
            steps: list[Step] = [moves.Reserve(0, 5), Slide(0, 0, 4, False), Drain()]
            scenario = Scenario(UNIFIED, uneven, steps, fill=0)
            yield Case.fixed(f"sweep/sizes-{size}-and-{size_swa}-more-{name}-layers", "standard", scenario)
    yield Case.fixed("sweep/flush-limit", "standard", _flush_limit())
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
    config = UnifiedSwaConfig(size=16, size_swa=16, page_size=4, full_layers=1, swa_layers=1, layer_bytes=4, debug=True)
    wrong: dict[str, list[Operation]] = {
        **illegal.PAGED_WRONG,
        "full-side-before-window": illegal.WINDOW_WRONG["full-side-before-peers"],
        "wrong-window-slots": [
            *(unified.FreeSwa([999]), unified.FreeSwa([-1]), unified.FreeSwa([4, 4]), unified.FreeSwa([4, 5], 1)),
            *(unified.TranslateFull([32]), unified.TranslateWindow([-2])),
        ],
    }
    for name, operations in wrong.items():
        yield illegal.refused(name, UNIFIED, config, [illegal.ROW], operations, Drain)
    yield illegal.refused_in_a_group(UNIFIED, config, Drain)
    dead, live, other, free = (list(range(page * 4, page * 4 + 4)) for page in (1, 2, 3, 4))
    pairs = [(live, other), (live, dead), (dead, dead), (free, live), (dead[:2], live[:2]), (dead, live + other)]
    transfers = [unified.Transfer(*pair) for pair in [*pairs, (dead, live[::-1])]]
    yield illegal.refused("wrong-transfer", UNIFIED, config, [op.Alloc(12), unified.FreeSwa(dead)], transfers, Drain)
