"""Stacks that track Mamba states. A few conversations share prefixes and branch, on too few slots and states."""

import math
from collections.abc import Iterator
from itertools import combinations
from random import Random
from typing import Any

from kvconform.conformance.kit import Family, Traffic, Variant
from kvconform.conformance.lifecycle import moves
from kvconform.conformance.lifecycle import operations as op
from kvconform.conformance.lifecycle.components import LIFECYCLE
from kvconform.conformance.lifecycle.states import stories
from kvconform.conformance.lifecycle.stories import EXAMPLES, span
from kvconform.contract.caches.configs import EVICTION_POLICIES
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.engine.component import Component
from kvconform.engine.scenario import Call, Case, Level, Move, Scenario
from kvconform.scheduling.scheduler import Policy

_LAZY = {"enable_mamba_extra_buffer_lazy": True}
_UNTRACKED = {"mamba_track_interval": None, "enable_mamba_extra_buffer": False, "cuts_at_pages": False}
_STACKS: dict[str, tuple[Level, dict[str, Any]]] = {
    "page2": ("standard", {"page_size": 2, "chunks": 2}),
    "page4-speculative": ("standard", {"page_size": 4, "chunks": 0.5, "speculative": True}),
    "page2-lazy": ("standard", {"page_size": 2, "chunks": 1, **_LAZY}),
    "page2-untracked": ("standard", {"page_size": 2, "chunks": 1, "strip_thinking_cache": True, **_UNTRACKED}),
    "page1": ("deep", {"page_size": 1, "chunks": 3}),
    "page1-untracked": ("deep", {"page_size": 1, "chunks": 2, "strip_thinking_cache": True, **_UNTRACKED}),
    "page4-stripped": ("deep", {"page_size": 4, "chunks": 1, "strip_thinking_cache": True}),
    "page8-any-cut": ("deep", {"page_size": 8, "chunks": 0.25, "cuts_at_pages": False}),
    "page16": ("deep", {"page_size": 16, "chunks": 1}),
    "page64": ("deep", {"page_size": 64, "chunks": 1, "speculative": True}),
    "page2-eagle": ("deep", {"page_size": 2, "chunks": 1, "speculative": True, "is_eagle": True}),
    "page2-eagle-untracked": ("deep", {"page_size": 2, "chunks": 1, "is_eagle": True, **_UNTRACKED}),
    "page2-lazy-speculative": ("deep", {"page_size": 2, "chunks": 1, "speculative": True, **_LAZY}),
}
"""Each with the level of its short scenario. `chunks` is the size of the model's chunk, in pages."""


def _draw(
    component: Component,
    random: Random,
    num_ticks: int,
    page_size: int,
    chunks: float,
    cuts_at_pages: bool = True,
    **fields: Any,
) -> Scenario:
    """Lengths are drawn in units of the grid, so that prompts and outputs pass its points at every page size."""
    chunk = max(int(page_size * chunks), 2)
    grid = max(chunk, page_size)
    drawn: dict[str, Any] = {
        "size": random.randint(12, 16) * grid,
        "mamba_size": random.randint(9, 12),
        "mamba_track_interval": random.choice([page_size, grid, 2 * grid]),
        "enable_mamba_extra_buffer": True,
        "eviction_policy": random.choice(EVICTION_POLICIES),
    }
    sizes: dict[str, Any] = {"page_size": page_size, "max_requests": 3, "max_context_len": 8 * grid}
    config = LifecycleConfig(mamba_chunk_size=chunk, **sizes, **drawn | fields)

    def arrival() -> Move:
        return moves.Arrive(
            prompt_len=random.randint(grid, 5 * grid),
            output_len=random.choice([0, 1, 3, 5, min(2 * grid, 20)]),
            shared=random.randint(grid, 6 * grid),
            variant=random.randrange(3),
            priority=random.randrange(3),
            reasons=random.random() < 0.5,
        )

    steps: list[Any] = [arrival(), arrival()]
    for _ in range(num_ticks):
        budget, drafts, cut = random.randint(grid, 6 * grid), random.randint(0, grid), page_size if cuts_at_pages else 1
        steps.append(moves.Tick(Policy(budget, drafts, back_up=random.random() < 0.5, cut=cut)))
        chances: dict[float, Move] = {
            0.5: arrival(),
            0.15: moves.Abort(random.randrange(3), keep=random.random() < 0.7),
            0.1: moves.Retract(random.randrange(3), back_up=random.random() < 0.5),
        }
        steps += [move for chance, move in chances.items() if random.random() < chance]
    return Scenario(component, config, [*steps, moves.Drain()])


def _sweeps() -> Iterator[Case]:
    """Every prompt of up to two grids and a token, cut into two chunks at every place."""
    for page_size, chunk in ((1, 3), (2, 4), (4, 2), (4, 6)):
        steps: list[Call] = []
        for first, length in combinations(range(2 * math.lcm(page_size, chunk) + 2), 2):
            name = f"{first} of {length}"
            steps += [Call(op.NewRequest(span(1, length), name), name=name), Call(op.Admit(name))]
            if first:
                steps += [Call(op.Extend([name], [first], [None])), Call(op.CacheUnfinished(name, chunked=True))]
            steps += [Call(op.Extend([name], [length], [None])), Call(op.Release(name))]
        fields = stories.TRACKING | {"size": 64, "page_size": page_size, "mamba_chunk_size": chunk}
        yield EXAMPLES.sweep(f"states-every-cut-page{page_size}-chunk{chunk}", *steps, level="deep", **fields)


_VARIANTS = {f"states-{name}": Variant(level, 10, **fields) for name, (level, fields) in _STACKS.items()}
_VARIANTS |= {f"states-{name}-long": Variant("deep", 120, **fields) for name, (_, fields) in _STACKS.items()}
FAMILY = Family([], [stories.cases, _sweeps], [Traffic(LIFECYCLE, _draw, _VARIANTS, kind="scheduler")])
