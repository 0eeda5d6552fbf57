"""Retraction into host pools: its stories, illegal calls and traffic."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import msgspec

from kvconform.conformance.caches import family as caches
from kvconform.conformance.caches import operations as cache_op
from kvconform.conformance.kit import SLOT_16, Examples, Family, Options, Traffic, Variant, past_16_bits
from kvconform.conformance.lifecycle import moves
from kvconform.conformance.lifecycle import operations as op
from kvconform.conformance.tiers.retraction.components import HOST_LIFECYCLE, MAMBA_HOST, SWA_HOST
from kvconform.conformance.tiers.sizes import only
from kvconform.contract.tiers.retraction import HostLifecycleConfig, MambaHostConfig
from kvconform.engine.component import Component, Operation
from kvconform.engine.scenario import Call, Case, Level, Move, Scenario, Session, Step
from kvconform.engine.values import Value
from kvconform.scheduling.scheduler import Policy

_BACKUP, _RESTORE, _DISCARD = (kind("a", "host_pool") for kind in (op.Backup, op.Restore, op.Discard))
_WINDOW: dict[str, Any] = {"size_swa": 32, "sliding_window_size": 4, "host_size_swa": 16}
_STATES: dict[str, Any] = {"mamba_size": 4, "host_size_mamba": 1}
_TOKENS = list(range(101, 111))


def _config(**fields: Any) -> HostLifecycleConfig:
    sizes: dict[str, Any] = {"size": 32, "page_size": 4, "host_size": 16, "max_requests": 4, "max_context_len": 32}
    return HostLifecycleConfig(**sizes | fields)


def _prefill(name: str, tokens: list[int], sampled: int | None = 7) -> list[Call]:
    return [
        Call(op.NewRequest(tokens), name=name),
        Call(op.Admit(name)),
        Call(op.Extend([name], [len(tokens)], [sampled])),
    ]


def _resume(length: int = 10) -> list[Call]:
    """Another request has used the slots meanwhile."""
    other = [*_prefill("b", list(range(201, 221))), Call(op.Release("b", is_insert=False))]
    again = [Call(op.Admit("a")), Call(op.Extend(["a"], [length], [None], compute=False))]
    return [Call(op.Release("a", is_insert=False)), *other, *again]


def _room(full: int, window: int | None = None) -> dict[str, Value]:
    return {"host_available_size": full} | ({} if window is None else {"swa_host_available_size": window})


_A = _prefill("a", _TOKENS)
_STORIES: dict[str, tuple[Level, HostLifecycleConfig, list[Call]]] = {
    "a-request-comes-back-from-the-host": (
        "standard",
        _config(),
        [
            *(*_A, Call(_BACKUP, True, _room(4)), *_resume()),
            *(Call(_RESTORE, state=_room(16)), Call(op.ReadKv("a"), {"full": _TOKENS})),
        ],
    ),
    "the-last-window-comes-back-too": (
        "smoke",
        _config(**_WINDOW),
        [
            *(*_A, Call(_BACKUP, True, _room(4, 8)), *_resume(), Call(_RESTORE, state=_room(16, 16))),
            *(Call(op.Slide("a", 10)), Call(op.ReadKv("a"), {"full": _TOKENS, "swa": [None] * 4 + _TOKENS[4:]})),
        ],
    ),
    "a-state-comes-back-too": (
        "standard",
        _config(page_size=1, **_STATES),
        [
            *(*_A, Call(_BACKUP, True, {"host_available_size": 6, "mamba_host_available_size": 0}), *_resume()),
            Call(_RESTORE, state={"host_available_size": 16, "mamba_host_available_size": 1, "states_to_clear": []}),
        ],
    ),
    "a-state-that-does-not-fit-holds-nothing": (
        "standard",
        _config(**_STATES),
        [*_prefill("b", [1, 2]), Call(op.Backup("b", "host_pool"), True), *_A, Call(_BACKUP, False, _room(12))],
    ),
    "a-backup-that-does-not-fit-holds-nothing": (
        "standard",
        _config(host_size=8),
        [*_A, Call(_BACKUP, False, _room(8)), Call(_DISCARD, state=_room(8))],
    ),
    "a-window-that-does-not-fit-holds-nothing": (
        "standard",
        _config(**_WINDOW | {"host_size_swa": 4}),
        [*_A, Call(_BACKUP, False, _room(16, 4))],
    ),
    "a-short-pool-evicts-the-whole-amount": (
        "standard",
        _config(),
        [
            *(*_prefill("b", [1, 2, 3, 4]), Call(op.Release("b")), *_prefill("c", [5, 6, 7, 8]), Call(op.Release("c"))),
            *(Call(op.MakeRoom(32), state=_room(8)), *_A, Call(_BACKUP, True, _room(4) | {"host_nodes": []})),
            *(Call(_DISCARD, state=_room(16)), Call(_DISCARD, state=_room(16))),
        ],
    ),
    "one-token-saves-nothing": (
        "standard",
        _config(),
        [*_prefill("a", [1], sampled=None), Call(_BACKUP, True, _room(16)), Call(_RESTORE)],
    ),
}


class _ToHost:
    """A session in which a scheduler's backups go to the host pool."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def call(self, operation: Operation, name: str | None = None) -> Value:
        if isinstance(operation, op.Backup | op.Restore | op.Discard):
            operation = msgspec.structs.replace(operation, backend="host_pool")
        return self._session.call(operation, name)


class WithHostPool(Move, frozen=True):
    step: Step

    def play(self, session: Session) -> None:
        redirected: Any = _ToHost(session)
        self.step.play(redirected)


def _sizes(page_size: int, window: bool, taken: int) -> dict[str, int]:
    """Each pool has some pages, and those on the device have `taken` more slots."""
    unit = max(page_size, 4)
    sizes = {"size": 8 * unit + taken, "host_size": 4 * unit, "max_context_len": 32 + taken}
    return sizes | (
        {"size_swa": 8 * unit + taken, "sliding_window_size": 6, "host_size_swa": 4 * unit} if window else {}
    )


def _draw(
    component: Component, random: Random, num_ticks: int, window: bool = False, taken: int = 0, **fields: Any
) -> Scenario:
    steps: list[Step] = [*moves.cached_prompt(taken)]
    for _ in range(num_ticks):
        lengths = random.randint(1, 11), random.randint(2, 9), random.randrange(16)
        chances: dict[float, Step] = {
            0.6: moves.Arrive(*lengths, variant=random.randrange(3)),
            1.0: moves.Tick(Policy(random.randint(4, 16), random.randrange(4), back_up=True)),
            0.5: moves.Retract(random.randrange(4), back_up=True),
            0.15: moves.Abort(random.randrange(6), keep=True),
        }
        steps += [step for chance, step in chances.items() if random.random() < chance]
    config = _config(**_sizes(fields["page_size"], window, taken) | fields)
    return Scenario(component, config, [*map(WithHostPool, steps if taken else [*steps, moves.Drain()])])


def _tree_config(**fields: Any) -> Any:
    side = "host_size_mamba" if "mamba_size" in fields else "host_size_swa"
    return _config(**fields, **dict.fromkeys(("host_size", side), 4 * fields["page_size"])).prefix_cache()


def _draw_for_a_tree(
    component: Component, random: Random, length: int, layout: Any = "layer_first", **fields: Any
) -> Scenario:
    drawn = caches.draw(component, random, length, configure=_tree_config, **fields)
    return replace(drawn, config=msgspec.structs.replace(drawn.config, layout=layout))


def _examples() -> Iterator[Case]:
    for name, (level, config, calls) in _STORIES.items():
        yield Examples(HOST_LIFECYCLE, config).story(name, *calls, level=level)
    examples = Examples(HOST_LIFECYCLE, _config())
    slid = *_prefill("a", [*_TOKENS, 1, 2], sampled=None), Call(op.Slide("a", 12))
    yield examples.illegal("window-slots-are-gone", *slid, _BACKUP, **_WINDOW)
    grown = *_prefill("a", _TOKENS[:8]), Call(_BACKUP, True), Call(op.Decode(["a"], [8]))
    yield examples.illegal("restore-at-another-length", *grown, _RESTORE)

    slots = [4, 5, 6, 7]
    as_a_tree = [
        *(Call(cache_op.Alloc(4), slots), Call(cache_op.Insert([1, 2, 3, 4], slots), {"prefix_len": 0})),
        Call(cache_op.Evict(swa_num_tokens=1), {"num_tokens": 4, "swa_num_tokens": 4}, {"tree": []}),
    ]
    tree = Examples(SWA_HOST, _config(**_WINDOW).prefix_cache())
    yield tree.story("an-evicted-node-does-not-go-to-the-host", *as_a_tree)
    with_state = [
        *(Call(cache_op.Alloc(4), slots), Call(cache_op.MambaAlloc(1), [1])),
        Call(cache_op.Insert([1, 2, 3, 4], slots, mamba_slot=1), state={"mamba_evictable_size": 1}),
        Call(cache_op.Evict(mamba_num=1), {"num_tokens": 4, "mamba_num": 1}, {"tree": []}),
    ]
    tree = Examples(MAMBA_HOST, _config(**_STATES).prefix_cache())
    yield tree.story("an-evicted-node-does-not-go-to-the-host", *with_state)


_VARIANTS = {
    "paged": Variant("standard", 10, page_size=4, host_size=24),
    "window": Variant("standard", 10, page_size=4, size_swa=32, sliding_window_size=6, host_size_swa=16),
    "states": Variant("standard", 4, page_size=1, mamba_size=6, host_size_mamba=2),
    "states-long": Variant("deep", 150, page_size=4, mamba_size=6, host_size_mamba=2),
    "token-long": Variant("deep", 150, page_size=1, eviction_policy="lfu"),
    "speculative-long": Variant("deep", 150, page_size=4, speculative=True, is_eagle=True, need_sort=True),
    "window-long": Variant("deep", 150, page_size=2, size_swa=32, sliding_window_size=5, host_size_swa=8),
}
FAMILY = Family(
    [HOST_LIFECYCLE, SWA_HOST, MAMBA_HOST],
    [_examples],
    [
        Traffic(
            HOST_LIFECYCLE,
            _draw,
            _VARIANTS,
            kind="scheduler",
            options=Options(3, page_size=(1, 4), window=(False, True)),
            large=past_16_bits(3, page_size=64, taken=SLOT_16),
        ),
        Traffic(SWA_HOST, _draw_for_a_tree, {}, options=Options(2, page_size=(1, 4)), large=caches.LARGE),
        Traffic(
            MAMBA_HOST,
            partial(_draw_for_a_tree, mamba_size=5),
            {},
            options=Options(2, **only(MambaHostConfig, page_size=(1, 4), debug=(False, True))),
            large=caches.LARGE,
        ),
    ],
)
