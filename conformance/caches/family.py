"""The prefix caches. In their traffic, prompts that share prefixes pass through a pool that is too small."""

from functools import partial
from random import Random
from typing import Any

from kvconform.conformance.caches import illegal, moves, stories
from kvconform.conformance.caches.components import CHUNK, MAMBA_RADIX, RADIX, SWA_RADIX
from kvconform.conformance.kit import Family, Traffic, Variant, Weights, weighted
from kvconform.contract.caches.configs import EVICTION_POLICIES
from kvconform.engine.component import Component
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Move, Scenario


def _prompt(random: Random, page_size: int) -> moves.Prompt:
    path = random.choices(range(4), weights=(12, 3, 1, 1), k=random.randint(1, 5))
    namespace = random.choices([(None, None), ("a", None), (None, "a"), ("a", "b")], weights=(12, 1, 1, 1))[0]
    return moves.Prompt(path, random.randint(0, page_size), *namespace)


def _move(random: Random, page_size: int) -> Move:
    prompt, toss = _prompt(random, page_size), random.random
    insert = toss() < 0.5, random.choice([0, 0, 1, 2, 4]), random.randint(-1, 2), toss() < 0.2
    weights: Weights = {
        partial(moves.Insert, prompt, *insert): 10,
        partial(moves.Match, prompt, lock=toss() < 0.6): 5,
        partial(moves.Unlock, random.randrange(4), window_only=toss() < 0.4): 3,
        partial(moves.Evict, slots=random.randint(0, 2 * page_size)): 1,
        partial(moves.Evict, slots=random.randrange(2), side=random.choice([1, 2, 2 * page_size])): 2,
    }
    return weighted(random, weights, 1)[0]


def _draw(component: Component, random: Random, length: int, **fields: Any) -> Scenario:
    page_size = fields["page_size"]
    drawn: dict[str, Any] = {"size": random.randint(14, 24) * page_size}
    drawn["eviction_policy"] = random.choice(EVICTION_POLICIES)
    if component is SWA_RADIX:
        drawn["size_swa"] = random.randint(10, 16) * page_size
        drawn["sliding_window_size"] = random.randint(1, 3 * page_size)
    if component is MAMBA_RADIX:
        drawn |= {"mamba_size": random.randint(3, 7), "mamba_chunk_size": random.choice([1, 2, 3, 8])}
    steps = [*(_move(random, page_size) for _ in range(length)), moves.Drain()]
    return Scenario(component, component.config_type(**drawn | fields), steps)


_USUAL = Variant("standard", 30, page_size=4)
_OF_A_TREE = {
    "page4": Variant("smoke", 10, page_size=4),
    "page1": Variant("standard", 30, page_size=1),
    "eagle-int32": Variant("standard", 30, IndexForm(slot_dtype="int32"), page_size=2, is_eagle=True),
    "strided-sorted-long": Variant("deep", 300, IndexForm(stride=3), page_size=4, need_sort=True),
    **{f"page{size}-long": Variant("deep", 300, page_size=size, is_eagle=size in (2, 256)) for size in (1, 2, 16, 256)},
}
_POLICIES = {f"{name}-long": Variant("deep", 300, page_size=4, eviction_policy=name) for name in EVICTION_POLICIES}

FAMILY = Family(
    [RADIX, SWA_RADIX, MAMBA_RADIX, CHUNK],
    [stories.cases, illegal.cases],
    [
        Traffic(RADIX, _draw, _OF_A_TREE | _POLICIES, _USUAL),
        Traffic(SWA_RADIX, _draw, _OF_A_TREE, _USUAL),
        Traffic(MAMBA_RADIX, _draw, _OF_A_TREE, _USUAL),
        Traffic(CHUNK, _draw, {"page4": _USUAL}, _USUAL),
    ],
)
