"""Seeded traffic: requests come, grow and leave a pool that is too small for all of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from random import Random

import msgspec

from kvconform.conformance.allocators import moves, window_moves
from kvconform.conformance.allocators.components import PAGED, SWA, TOKEN
from kvconform.contract import PagedConfig, SwaConfig, TokenConfig
from kvconform.contract.configs import AllocatorConfig
from kvconform.engine.component import Component
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Case, Level, Move, Scenario

WHOLE_ROW = 1 << 30
PAGE_SIZES = tuple(1 << exponent for exponent in range(9))


class Traffic:
    """Draws moves. It does not know what was refused, so a move may find a row shorter than it expects."""

    def __init__(self, random: Random, page_size: int, num_requests: int) -> None:
        self.random, self.page_size, self.num_requests = random, page_size, num_requests
        self.weights: dict[Callable[[], Move], float] = {
            lambda: moves.Grow([(request, self.length()) for request in self.batch()]): 8,
            lambda: moves.decode(self.batch()): 6,
            lambda: moves.Finish(self.batch(), random.choice([0, random.randrange(99)]), random.random() < 0.3): 3,
            lambda: moves.FinishInPieces(self.request(), self.pieces()): 4,
            lambda: moves.RollBack(self.request(), self.length()): 2,
            moves.ToggleGroup: 3,
            moves.Reset: 0.2,
        }

    def with_one_pool(self) -> "Traffic":
        self.weights |= {lambda: moves.Reserve(self.request(), self.random.randrange(4)): 2, moves.Merge: 0.5}
        return self

    def with_window(self) -> "Traffic":
        self.weights |= {
            lambda: window_moves.Slide(self.request(), self.length()): 4,
            lambda: window_moves.GrowWithTail(self.request(), self.length(), self.random.randrange(3)): 2,
            lambda: window_moves.LookUp(self.request()): 1,
            lambda: window_moves.HandOver(self.request(), self.request()): 1,
            lambda: window_moves.FinishSideBySide(self.request()): 2,
        }
        return self

    def draw(self, count: int) -> list[Move]:
        return [make() for make in self.random.choices(list(self.weights), list(self.weights.values()), k=count)]

    def request(self) -> int:
        return self.random.randrange(self.num_requests)

    def batch(self) -> list[int]:
        return self.random.sample(range(self.num_requests), self.random.randint(1, self.num_requests))

    def length(self) -> int:
        """Half of them are within one token of a page edge."""
        if self.random.random() < 0.5:
            return max(self.random.randrange(4) * self.page_size + self.random.randint(-1, 1), 0)
        return self.random.randint(1, 3 * self.page_size + 2)

    def pieces(self) -> list[tuple[int, int]]:
        """They cover every page of the row."""
        return [*((0, self.length()) for _ in range(self.random.randrange(4))), (0, WHOLE_ROW)]


def config_of(component: Component, num_pages: int, page_size: int, need_sort: bool = False) -> AllocatorConfig:
    if component is TOKEN:
        return TokenConfig(size=num_pages, need_sort=need_sort)
    if component is PAGED:
        return PagedConfig(size=num_pages * page_size, page_size=page_size, need_sort=need_sort)
    size = num_pages * page_size
    return SwaConfig(size=size + size // 4, size_swa=size, page_size=page_size, need_sort=need_sort)


def _scenario(
    component: Component, page_size: int, need_sort: bool, length: int, form: IndexForm, random: Random
) -> Scenario:
    num_requests = random.randint(2, 12)
    traffic = Traffic(random, page_size, num_requests)
    steps = (traffic.with_window() if component is SWA else traffic.with_one_pool()).draw(length)
    config = config_of(component, num_requests * random.randint(3, 6) + 1, page_size, need_sort)
    return Scenario(component, config, [*steps, moves.Drain()], indices=form)


def traffic_cases(
    component: Component,
    build: Callable[[int, bool, int, IndexForm, Random], Scenario],
    page_sizes: Sequence[int] = PAGE_SIZES,
    flag: str = "sorted",
) -> Iterator[Case]:
    """`build` takes a page size, whether `flag` is set, a number of moves, and the form of the indices."""
    plain, usual = IndexForm(), 16 if 16 in page_sizes else page_sizes[0]
    variants: dict[str, tuple[Level, int, bool, int, IndexForm]] = {
        "int32-slots": ("standard", usual, False, 40, IndexForm(slot_dtype="int32")),
        "strided-indices": ("standard", usual, False, 40, IndexForm(stride=3)),
    }
    for page_size in page_sizes:
        for is_set in (False, True):
            name = f"page{page_size}{f'-{flag}' * is_set}"
            variants[name] = ("smoke" if page_size == usual else "standard", page_size, is_set, 40, plain)
            variants[f"{name}-long"] = ("deep", page_size, is_set, 1000, plain)
    for name, variant in variants.items():
        yield Case(f"{component.name}/traffic/{name}", variant[0], partial(build, *variant[1:]))


def _with_page_starts(page_size: int, length: int, random: Random) -> Scenario:
    scenario = _scenario(SWA, page_size, False, length, IndexForm(), random)
    return replace(scenario, config=msgspec.structs.replace(scenario.config, free_rule="page_start"))


def cases() -> Iterator[Case]:
    for component in (TOKEN, PAGED, SWA):
        yield from traffic_cases(component, partial(_scenario, component), [1] if component is TOKEN else PAGE_SIZES)
    for page_size in (1, 4):
        name = f"{SWA.name}/traffic/page{page_size}-page-starts"
        yield Case(name, "standard", partial(_with_page_starts, page_size, 60))
        yield Case(f"{name}-long", "deep", partial(_with_page_starts, page_size, 1000))
