"""The prefix caches. In their traffic, prompts that share prefixes pass through a pool that is too small."""

from collections.abc import Callable, Hashable
from functools import partial
from random import Random
from typing import Any

from kvconform.conformance.caches import illegal, moves, stories
from kvconform.conformance.caches import operations as op
from kvconform.conformance.caches.components import CHUNK, MAMBA_RADIX, RADIX, SWA_RADIX
from kvconform.conformance.caches.observations import shape_of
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
    Weights,
    past_16_bits,
    weighted,
)
from kvconform.contract.caches.configs import EVICTION_POLICIES, SwaRadixConfig
from kvconform.engine.component import Component
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Move, Scenario, Session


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


def draw(
    component: Component,
    random: Random,
    length: int,
    taken: int = 0,
    configure: Callable[..., Any] | None = None,
    **fields: Any,
) -> Scenario:
    """The caller first takes `taken` slots and states for itself, so the tree's lie past those."""
    page_size = fields["page_size"]
    drawn: dict[str, Any] = {"size": random.randint(14, 24) * page_size + taken}
    drawn["eviction_policy"] = random.choice(EVICTION_POLICIES)
    if issubclass(component.config_type, SwaRadixConfig):
        drawn["size_swa"] = random.randint(10, 16) * page_size + taken
        drawn["sliding_window_size"] = random.randint(1, 3 * page_size)
    if component is MAMBA_RADIX:
        drawn |= {"mamba_size": random.randint(3, 7) + taken, "mamba_chunk_size": random.choice([1, 2, 3, 8])}
    opening = [Do(op.Alloc(taken)), *[Do(op.MambaAlloc(taken))] * (component is MAMBA_RADIX)] if taken else []
    steps = [*opening, *(_move(random, page_size) for _ in range(length)), moves.Drain()]
    return Scenario(
        component, configure(**drawn | fields) if configure else component.config_type(**drawn | fields), steps
    )


def _space(component: Component, page_size: int, **fields: Any) -> Space:
    """Two prompts of three and two pages share their first page. The pool has room for both, and for one page more."""
    run = page_size + -(-page_size // 2)
    long, short = moves.Prompt([0, 0], 2 * run - 3 * page_size), moves.Prompt([0, 1], 2 * run - 2 * page_size)
    steps = [moves.Reset(), moves.Insert(long), moves.Insert(short, from_match=True), moves.Match(long, lock=True)]
    steps += [moves.Match(short), moves.Unlock(), moves.Evict(1)]
    if component is SWA_RADIX:
        fields |= {"size_swa": 5 * page_size, "sliding_window_size": page_size}
        steps += [moves.Evict(side=1), moves.Unlock(window_only=True)]
    if component is MAMBA_RADIX:
        fields |= {"mamba_size": 2, "mamba_chunk_size": 1}
        steps.append(moves.Evict(side=1))
    config = component.config_type(size=5 * page_size, page_size=page_size, **fields)
    return Space(component, config, steps, state=_state, closing=[moves.Drain()])


def _state(session: Session) -> Hashable:
    return shape_of(session.state), *session.memory(moves.Caller).locks.values()


_USUAL = Variant("standard", 30, page_size=4)
_OF_A_TREE = {
    "page4": Variant("smoke", 10, page_size=4),
    "page1": Variant("standard", 30, page_size=1),
    "eagle-int32": Variant("standard", 30, IndexForm(slot_dtype="int32"), page_size=2, is_eagle=True),
    "strided-sorted-long": Variant("deep", 300, IndexForm(stride=3), page_size=4, need_sort=True),
    **{f"page{size}-long": Variant("deep", 300, page_size=size, is_eagle=size in (2, 256)) for size in (1, 2, 16, 256)},
}
_POLICIES = {f"{name}-long": Variant("deep", 300, page_size=4, eviction_policy=name) for name in EVICTION_POLICIES}
_TLRU = {"tlru": Variant("standard", 60, page_size=2, eviction_policy="tlru", tlru_threshold=6)}
_JOINT_LRU = {"joint_lru": Variant("standard", 30, page_size=2, eviction_policy="joint_lru")}
_STATE_COST = {"state_cost": Variant("standard", 60, page_size=1, eviction_policy="state_cost")}
OPTIONS = Options(8, page_size=(1, 4))
LARGE = past_16_bits(8, page_size=16, taken=SLOT_16)
_SEARCHED: dict[str, dict[str, Any]] = {
    "page2": {"page_size": 2},
    "page1-fifo": {"page_size": 1, "eviction_policy": "fifo"},
}

FAMILY = Family(
    [RADIX, SWA_RADIX, MAMBA_RADIX, CHUNK],
    [stories.cases, illegal.cases],
    [
        Traffic(RADIX, draw, _OF_A_TREE | _POLICIES | _TLRU, _USUAL, options=OPTIONS, large=LARGE),
        Traffic(SWA_RADIX, draw, _OF_A_TREE | _JOINT_LRU, _USUAL, options=OPTIONS, large=LARGE),
        Traffic(MAMBA_RADIX, draw, _OF_A_TREE | _STATE_COST, _USUAL, options=OPTIONS, large=LARGE),
        Traffic(CHUNK, draw, {"page4": _USUAL}, _USUAL, options=Options(2, page_size=(1, 4)), large=LARGE),
    ],
    [
        *(Search(tree, _space, Bounds(2, 2), Bounds(4, 5), _SEARCHED) for tree in (RADIX, SWA_RADIX, MAMBA_RADIX)),
        Search(CHUNK, _space, Bounds(2, 1), Bounds(3, 2), {"page2": _SEARCHED["page2"]}),
    ],
)
