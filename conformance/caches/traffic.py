"""Seeded traffic: prompts that share prefixes pass through a pool that is too small for all of them."""

from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

from kvconform.conformance.caches import moves
from kvconform.conformance.caches.components import CHUNK, MAMBA_RADIX, RADIX, SWA_RADIX
from kvconform.contract.caches.configs import EVICTION_POLICIES
from kvconform.engine.component import Component
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Case, Level, Move, Scenario

NUM_MOVES = {"smoke": 10, "standard": 30, "deep": 300}


def _prompt(random: Random, page_size: int) -> moves.Prompt:
    path = random.choices(range(4), weights=(12, 3, 1, 1), k=random.randint(1, 5))
    namespace = random.choices([(None, None), ("a", None), (None, "a"), ("a", "b")], weights=(12, 1, 1, 1))[0]
    return moves.Prompt(path, random.randint(0, page_size), *namespace)


def _move(random: Random, page_size: int) -> Move:
    prompt, toss = _prompt(random, page_size), random.random
    weights: list[tuple[Move, int]] = [
        (moves.Insert(prompt, toss() < 0.5, random.choice([0, 0, 1, 2, 4]), random.randint(-1, 2), toss() < 0.2), 10),
        (moves.Match(prompt, lock=toss() < 0.6), 5),
        (moves.Unlock(random.randrange(4), window_only=toss() < 0.4), 3),
        (moves.Evict(slots=random.randint(0, 2 * page_size)), 1),
        (moves.Evict(slots=random.randrange(2), side=random.choice([1, 2, 2 * page_size])), 2),
    ]
    return random.choices([move for move, _ in weights], [weight for _, weight in weights])[0]


def _scenario(
    component: Component, fields: dict[str, Any], num_moves: int, form: IndexForm, random: Random
) -> Scenario:
    page_size = fields["page_size"]
    drawn: dict[str, Any] = {"size": random.randint(14, 24) * page_size}
    drawn["eviction_policy"] = random.choice(EVICTION_POLICIES)
    if component is SWA_RADIX:
        drawn["size_swa"] = random.randint(10, 16) * page_size
        drawn["sliding_window_size"] = random.randint(1, 3 * page_size)
    if component is MAMBA_RADIX:
        drawn |= {"mamba_size": random.randint(3, 7), "mamba_chunk_size": random.choice([1, 2, 3, 8])}
    steps = [*(_move(random, page_size) for _ in range(num_moves)), moves.Drain()]
    return Scenario(component, component.config_type(**drawn | fields), steps, indices=form)


def cases() -> Iterator[Case]:
    def case(component: Component, name: str, level: Level, form: IndexForm | None = None, **fields: Any) -> Case:
        build = partial(_scenario, component, {"page_size": 4} | fields, NUM_MOVES[level], form or IndexForm())
        return Case(f"{component.name}/traffic/{name}", level, build)

    yield case(CHUNK, "page4", "standard")
    for tree in (RADIX, SWA_RADIX, MAMBA_RADIX):
        yield case(tree, "page4", "smoke")
        yield case(tree, "page1", "standard", page_size=1)
        yield case(tree, "eagle-int32", "standard", IndexForm(slot_dtype="int32"), page_size=2, is_eagle=True)
        yield case(tree, "strided-sorted-long", "deep", IndexForm(stride=3), need_sort=True)
        for page_size in (1, 2, 16, 256):
            yield case(tree, f"page{page_size}-long", "deep", page_size=page_size, is_eagle=page_size in (2, 256))
    for policy in EVICTION_POLICIES:
        yield case(RADIX, f"{policy}-long", "deep", eviction_policy=policy)
