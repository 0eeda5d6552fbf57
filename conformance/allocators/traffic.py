"""What the traffic of every allocator has in common: its moves, its configs and its variants."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from kvconform.conformance.allocators import moves, window_moves
from kvconform.conformance.allocators.components import SWA
from kvconform.conformance.kit import Options, Variant, Weights
from kvconform.engine.component import Component
from kvconform.engine.scenario import Move

WHOLE_ROW = 1 << 30
PAGE_SIZES = tuple(1 << exponent for exponent in range(9))
USUAL = Variant("standard", 40, page_size=16)
OPTIONS = Options(15, page_size=(1, 4, 64))


@dataclass(frozen=True)
class Requests:
    """Draws the moves of some requests. It does not know what was refused, so a move may find a shorter row."""

    random: Random
    page_size: int
    num_requests: int

    def weights(self) -> Weights:
        random = self.random
        return {
            lambda: moves.Grow([(request, self.length()) for request in self.batch()]): 8,
            lambda: moves.decode(self.batch()): 6,
            lambda: moves.Finish(self.batch(), random.choice([0, random.randrange(99)]), random.random() < 0.3): 3,
            lambda: moves.FinishInPieces(self.request(), self.pieces()): 4,
            lambda: moves.RollBack(self.request(), self.length()): 2,
            moves.ToggleGroup: 3,
            moves.Reset: 0.2,
        }

    def of_one_pool(self) -> Weights:
        return {lambda: moves.Reserve(self.request(), self.random.randrange(4)): 2, moves.Merge: 0.5}

    def of_a_window(self) -> Weights:
        return {
            lambda: window_moves.Slide(self.request(), self.length()): 4,
            lambda: window_moves.GrowWithTail(self.request(), self.length(), self.random.randrange(3)): 2,
            lambda: window_moves.LookUp(self.request()): 1,
            lambda: window_moves.HandOver(self.request(), self.request()): 1,
            lambda: window_moves.FinishSideBySide(self.request()): 2,
        }

    def request(self) -> int:
        return self.random.randrange(self.num_requests)

    def batch(self) -> list[int]:
        return self.random.sample(range(self.num_requests), self.random.randint(1, self.num_requests))

    def length(self) -> int:
        """Half of the lengths are within one token of a page edge."""
        if self.random.random() < 0.5:
            return max(self.random.randrange(4) * self.page_size + self.random.randint(-1, 1), 0)
        return self.random.randint(1, 3 * self.page_size + 2)

    def pieces(self) -> list[tuple[int, int]]:
        """The pieces cover every page of a row."""
        return [*((0, self.length()) for _ in range(self.random.randrange(4))), (0, WHOLE_ROW)]


def config_of(component: Component, num_pages: int, page_size: int, **fields: Any) -> Any:
    """A config of the token, paged or SWA allocator. The SWA allocator's full pool is a quarter larger."""
    size = num_pages * page_size
    sizes = {"size": size + size // 4, "size_swa": size} if component is SWA else {"size": size}
    return component.config_type(**sizes | {"page_size": page_size} | fields)


def past(first: Move, steps: list[Move]) -> list[Move]:
    """The steps after a move that takes the low slots. A reset would give those back, so there is none."""
    return [first, *(step for step in steps if not isinstance(step, moves.Reset))]


def variants(page_sizes: Sequence[int], flag: str = "need_sort", suffix: str = "sorted") -> dict[str, Variant]:
    """A short and a long variant for each page size, with the config field `flag` off and on."""
    made = {}
    for page_size in page_sizes:
        for name, is_set in ((f"page{page_size}", False), (f"page{page_size}-{suffix}", True)):
            fields: dict[str, Any] = {"page_size": page_size, flag: is_set}
            made[name] = Variant("smoke" if page_size == 16 or len(page_sizes) == 1 else "standard", 40, **fields)
            made[f"{name}-long"] = Variant("deep", 1000, **fields)
    return made
