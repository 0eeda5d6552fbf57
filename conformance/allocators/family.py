"""The token, paged and SWA allocators. In their traffic, requests come, grow and leave a pool that is too small."""

from random import Random
from typing import Any

from kvconform.conformance.allocators import illegal, moves, search, stories, sweeps, window_moves
from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.components import PAGED, SWA, TOKEN
from kvconform.conformance.allocators.traffic import (
    OPTIONS,
    PAGE_SIZES,
    USUAL,
    WHOLE_ROW,
    Requests,
    config_of,
    past,
    variants,
)
from kvconform.conformance.kit import (
    SLOT_16,
    Bounds,
    Do,
    Family,
    Options,
    Search,
    Space,
    Traffic,
    Variant,
    past_16_bits,
    weighted,
)
from kvconform.contract import SwaConfig
from kvconform.engine.component import Component
from kvconform.engine.scenario import Order, Scenario


def _draw(
    component: Component,
    random: Random,
    length: int,
    page_size: int,
    taken: int = 0,
    order: Order = "exact",
    window_segments: bool = False,
    **fields: Any,
) -> Scenario:
    """The traffic starts once `taken` slots are in use, so its own slots lie past those."""
    num_requests = random.randint(2, 12)
    requests = Requests(random, page_size, num_requests)
    weights = requests.weights() | (requests.of_a_window() if component is SWA else requests.of_one_pool())
    if window_segments:
        weights[lambda: window_moves.SlideSegment(random.randrange(num_requests), random.randint(0, 4))] = (
            sum(weights.values()) / 5
        )
    steps = weighted(random, weights, length)
    config = config_of(component, num_requests * random.randint(3, 6) + 1 + taken // page_size, page_size, **fields)
    if taken:
        steps = past(moves.Grow([(-1, taken)]) if component is SWA else Do(op.Alloc(taken)), steps)
    return Scenario(component, config, [*steps, moves.Drain()], order=order)


def _space(component: Component, page_size: int, **fields: Any) -> Space:
    """Request 0 grows, shrinks and leaves. Requests are alike, so request 1 only has to take a page and leave."""
    steps = search.moves_of_a_row(page_size)
    if component is SWA:
        config = SwaConfig(size=3 * page_size, size_swa=2 * page_size, page_size=page_size, **fields)
        steps += [window_moves.Slide(0, page_size), window_moves.GrowWithTail(0, 2 * page_size, skipped_pages=1)]
    else:
        config = config_of(component, 3, page_size, **fields)
        steps += [moves.Reserve(1, 1), moves.FinishInPieces(1, [(0, WHOLE_ROW)]), *[moves.Merge()] * config.need_sort]
    return Space(component, config, steps, state=search.state, closing=[moves.Drain()])


def _large(page_size: int) -> dict[str, Variant]:
    """The reference takes half a minute for 2**24 slots, so at the standard level only the invariants judge those."""
    fields: dict[str, Any] = {"page_size": page_size, "taken": 1 << 24}
    return past_16_bits(12, page_size=min(page_size, 2), taken=SLOT_16) | {
        "past-24-bits": Variant("standard", 12, order="any", **fields),
        "past-24-bits-in-order": Variant("deep", 12, **fields),
    }


_PAGE_STARTS = {
    "page1-page-starts": Variant("standard", 60, page_size=1, free_rule="page_start"),
    "page4-page-starts": Variant("standard", 60, page_size=4, free_rule="page_start"),
    "page1-page-starts-long": Variant("deep", 1000, page_size=1, free_rule="page_start"),
    "page4-page-starts-long": Variant("deep", 1000, page_size=4, free_rule="page_start"),
    "page1-window-segments": Variant("standard", 60, page_size=1, free_rule="page_start", window_segments=True),
    "page4-window-segments": Variant("smoke", 40, page_size=4, free_rule="page_start", window_segments=True),
}
_SEARCHED: dict[str, dict[str, Any]] = {
    "page2": {"page_size": 2},
    "page2-sorted": {"page_size": 2, "need_sort": True},
    "page2-page-starts": {"page_size": 2, "free_rule": "page_start"},
}

FAMILY = Family(
    [TOKEN, PAGED, SWA],
    [stories.cases, sweeps.cases, illegal.cases],
    [
        Traffic(
            TOKEN,
            _draw,
            variants([1]),
            Variant("standard", 40, page_size=1),
            options=Options(15, page_size=(1,)),
            large=_large(1),
        ),
        Traffic(PAGED, _draw, variants(PAGE_SIZES), USUAL, options=OPTIONS, large=_large(256)),
        Traffic(
            SWA,
            _draw,
            variants(PAGE_SIZES) | _PAGE_STARTS,
            USUAL,
            options=OPTIONS,
            large=past_16_bits(12, page_size=2, taken=SLOT_16),
        ),
    ],
    [
        Search(
            TOKEN,
            _space,
            Bounds(3, 3),
            Bounds(4, 9),
            {"page1": {"page_size": 1}, "page1-sorted": {"page_size": 1, "need_sort": True}},
        ),
        Search(PAGED, _space, Bounds(3, 2), Bounds(4, 9), _SEARCHED),
        Search(SWA, _space, Bounds(2, 2), Bounds(4, 5), _SEARCHED | {"page1": {"page_size": 1}}),
    ],
)
