"""The token, paged and SWA allocators. In their traffic, requests come, grow and leave a pool that is too small."""

from random import Random
from typing import Any

from kvconform.conformance.allocators import illegal, moves, stories, sweeps
from kvconform.conformance.allocators.components import PAGED, SWA, TOKEN
from kvconform.conformance.allocators.traffic import PAGE_SIZES, USUAL, Requests, config_of, variants
from kvconform.conformance.kit import Family, Traffic, Variant, weighted
from kvconform.engine.component import Component
from kvconform.engine.scenario import Scenario


def _draw(component: Component, random: Random, length: int, page_size: int, **fields: Any) -> Scenario:
    num_requests = random.randint(2, 12)
    requests = Requests(random, page_size, num_requests)
    weights = requests.weights() | (requests.of_a_window() if component is SWA else requests.of_one_pool())
    steps = weighted(random, weights, length)
    config = config_of(component, num_requests * random.randint(3, 6) + 1, page_size, **fields)
    return Scenario(component, config, [*steps, moves.Drain()])


_PAGE_STARTS = {
    "page1-page-starts": Variant("standard", 60, page_size=1, free_rule="page_start"),
    "page4-page-starts": Variant("standard", 60, page_size=4, free_rule="page_start"),
    "page1-page-starts-long": Variant("deep", 1000, page_size=1, free_rule="page_start"),
    "page4-page-starts-long": Variant("deep", 1000, page_size=4, free_rule="page_start"),
}

FAMILY = Family(
    [TOKEN, PAGED, SWA],
    [stories.cases, sweeps.cases, illegal.cases],
    [
        Traffic(TOKEN, _draw, variants([1]), Variant("standard", 40, page_size=1)),
        Traffic(PAGED, _draw, variants(PAGE_SIZES), USUAL),
        Traffic(SWA, _draw, variants(PAGE_SIZES) | _PAGE_STARTS, USUAL),
    ],
)
