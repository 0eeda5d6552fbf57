"""Sessions. Several of them talk at once, beside plain requests, on pools that are too small for them all."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from random import Random
from typing import Any

from kvconform.conformance.kit import SLOT_16, Do, Family, Options, Traffic, Variant, Weights, past_16_bits, weighted
from kvconform.conformance.kit.fitting import fitted
from kvconform.conformance.lifecycle import operations as lifecycle
from kvconform.conformance.lifecycle.session import moves, stories
from kvconform.conformance.lifecycle.session import operations as op
from kvconform.conformance.lifecycle.session.components import SESSION
from kvconform.contract import Backend
from kvconform.contract.lifecycle.session import SessionConfig
from kvconform.contract.profiles import VALUES
from kvconform.engine.component import Component
from kvconform.engine.scenario import Case, Level, Move, Plan, Scenario

_WINDOW = {"page_size": 4, "window": True}
_MAMBA = {"page_size": 1, "mamba_size": 9}
_BUFFER = {"page_size": 1, "mamba_size": 16, "enable_mamba_extra_buffer": True}
_TRACKING = _BUFFER | {"mamba_chunk_size": 2, "mamba_track_interval": 2}
STACKS: dict[str, dict[str, Any]] = {
    "token": {"page_size": 1},
    "paged": {"page_size": 4},
    "paged-speculative": {"page_size": 4, "speculative": True, "is_eagle": True},
    "paged-chunk": {"page_size": 16, "cache": "chunk", "speculative": True, "need_sort": True},
    "page-edge": {"page_size": 4, "resume_at_page_edge": True},
    "swa": _WINDOW,
    "swa-page1": _WINDOW | {"page_size": 1},
    "swa-speculative": _WINDOW | {"speculative": True},
    "swa-chunk": _WINDOW | {"cache": "chunk", "speculative": True, "resume_at_page_edge": True},
    "unified": _WINDOW | {"unified": True},
    "mamba": _MAMBA,
    "mamba-speculative": _MAMBA | {"speculative": True},
    "mamba-chunk": _MAMBA | {"page_size": 4, "cache": "chunk"},
    "mamba-tracking": _TRACKING,
    "mamba-tracking-speculative": _TRACKING | {"speculative": True},
    "mamba-tracking-paged": _TRACKING | {"page_size": 4, "mamba_track_interval": 4, "speculative": True},
    "mamba-lazy-tracking": _TRACKING | {"enable_mamba_extra_buffer_lazy": True},
    "mamba-lazy-chunk": _BUFFER | {"enable_mamba_extra_buffer_lazy": True, "cache": "chunk"},
}


def _config(random: Random, *, page_size: int, window: bool = False, **fields: Any) -> SessionConfig:
    """A turn has up to 3 *spans* of tokens and the pool 12 to 18, so a few conversations exhaust it."""
    span = max(page_size, 3)
    size = random.randint(12, 18) * span
    if window:
        width = random.choice([span, random.randint(1, 2 * span)])
        fields |= {"size_swa": random.randint(10, 14) * span, "sliding_window_size": width}
    return SessionConfig(size=size, page_size=page_size, max_requests=4, max_context_len=size, **fields)


def _draw(component: Component, random: Random, num_moves: int, **fields: Any) -> Scenario:
    config = _config(random, **fields)
    span, name, number = max(config.page_size, 3), partial(random.choice, "aabc"), partial(random.randint, 0)

    def say(session: str) -> Move:
        input_len = random.choice([0, 1, number(span), number(3 * span), number(3 * span)])
        return moves.Say(session, input_len, number(4), random.choice([0, 1, number(3 * span)]), number(4 * span))

    def tick() -> moves.Tick:
        return moves.Tick(random.randint(span, 4 * span), number(2 * span), random.random() < 0.3)

    weights: Weights = {
        tick: 10,
        moves.Admit: 1,
        lambda: say(name()): 7,
        lambda: moves.Ask(number(3 * span), number(3), number(4 * span)): 1.5,
        lambda: moves.Abort(number(3)): 1,
        lambda: moves.Retract(number(3)): 1.5,
        lambda: Do(op.Open(name())): 2.5,
        lambda: Do(op.Close(name())): 0.7,
        lambda: Do(op.Reap()): 1.5,
        lambda: Do(lifecycle.MakeRoom(config.size)): 0.5,
    }
    steps: list[Move] = [
        Do(op.Open("a")),
        Do(op.Open("b")),
        moves.Say("a", span + 1 + number(span), 1 + (num_moves > 1), 0, span),
    ]
    steps += [moves.Serve(), say("a"), tick(), *weighted(random, weights, num_moves - 1)]
    return Scenario(component, config, [*steps, moves.Drain()])


def _draw_large(component: Component, random: Random, _: int, page_size: int) -> Scenario:
    """Another request reserves the low slots while the session takes its own. That computes and caches nothing."""
    size = SLOT_16 + 4 * page_size
    config = SessionConfig(size=size, page_size=page_size, max_requests=2, max_context_len=size, speculative=True)
    steps: list[Move] = [Do(op.Open("a")), moves.Ask(1, 9), moves.Tick(), moves.Say("a", 2), moves.Admit()]
    steps += [Do(lifecycle.SpecDecode(["r1"], [SLOT_16], [[]])), moves.Tick(), moves.Abort()]
    return Scenario(component, config, [*steps, moves.Say("a", random.randint(1, 3)), moves.Tick(), Do(op.Close("a"))])


_INTERRUPTIONS: list[list[Move]] = [
    [moves.Abort()],
    [moves.Retract()],
    [moves.Retract(), moves.Abort()],
    [moves.Retract(), moves.Tick(2), moves.Retract(), moves.Say("a", 1)],
    [moves.Say("a", 1), moves.Say("a", 1)],
    [Do(op.Close("a")), Do(op.Reap()), moves.Say("a", 1)],
    [Do(op.Close("a")), moves.Abort()],
    [Do(op.Close("a")), moves.Retract(), Do(op.Reap())],
]


def _interrupted(random: Random, moment: int, is_first: bool, interruption: list[Move], **fields: Any) -> Scenario:
    """The turn is waiting, admitted, between two chunks, prefilled or decoding. It starts with a prompt of the tree."""
    config = _config(random, **fields)
    span = max(config.page_size, 3)
    tick, serve = moves.Tick(span + 1, span), moves.Serve(moves.Tick(drafts=span))
    steps: list[Move] = [moves.Ask(span + 1, 0, span), serve, Do(op.Open("a"))]
    steps += [] if is_first else [moves.Say("a", span + 1 + random.randrange(span), 2, 0, span), serve]
    steps += [moves.Say("a", span * (1 + is_first) + 2, 3, span, span), *[moves.Admit(), tick, tick, tick][:moment]]
    steps += [*interruption, serve, Do(op.Reap()), Do(op.Open("a")), moves.Say("a", 1), serve, moves.Drain()]
    return Scenario(SESSION, config, steps)


def _sweeps() -> Iterator[Case]:
    """Every interruption comes at every moment of a first turn and of a later one.

    The deep level has them all on each stack. The standard level has each once, on stacks that take turns.
    """
    yield _sweep("every-interruption", "standard", [STACKS[each] for each in _IN_TURN])
    for name, fields in STACKS.items():
        yield _sweep(f"every-interruption-{name}", "deep", [fields])


def _sweep(name: str, level: Level, stacks: list[dict[str, Any]]) -> Case:
    points = list(product(range(5), (False, True), _INTERRUPTIONS))

    def fit(random: Random, target: Backend) -> Plan:
        every = _EVERY[target.mode] if level == "standard" else 7 if target.mode == "interpreted" else 1
        drawn = [
            fitted(partial(_interrupted, random, *point), stacks[at % len(stacks)], target)
            for at, point in enumerate(points)
            if at % every == every // 2
        ]
        notes = [note for _, some in drawn for note in some]
        notes += [f"one point in {every} runs, as the backend is {target.mode}"] * (every > 1)
        return Plan([scenario for scenario, _ in drawn], fitted=sorted(set(notes)))

    return Case(
        f"{SESSION.name}/sweep/{name}", level, lambda random: _interrupted(random, *points[0], **stacks[0]), fit
    )


_IN_TURN = ("swa-speculative", "paged", "mamba-tracking", "token", "page-edge", "mamba-tracking-speculative", "swa")
_EVERY = {"hardware": 1, "emulated": 19, "interpreted": 80}
_VARIANTS = {name: Variant("standard", 30, **STACKS[name]) for name in ("paged", "swa-speculative", "mamba-tracking")}
_VARIANTS |= {f"{name}-long": Variant("deep", 300, **fields) for name, fields in STACKS.items()}
_FOLLOW_THE_PROFILE = set(SessionConfig.__struct_fields__).intersection(VALUES) - {"checkpoint_rule", "node_free_rule"}
_OPTIONS = Options(
    1,
    None,
    page_size=(1, 4),
    window=(False, True),
    mamba_size=(None, 11),
    eviction_policy=("lru",),
    **dict.fromkeys(("need_sort", "strip_thinking_cache", "lazy_compaction"), (False,)),
    **dict.fromkeys(sorted(_FOLLOW_THE_PROFILE), (None,)),
)
"""The lifecycle's own cases have the pairs of the options that no rule of sessions depends on."""
FAMILY = Family(
    [SESSION],
    [stories.cases, _sweeps],
    [
        Traffic(SESSION, _draw, _VARIANTS, options=_OPTIONS),
        Traffic(SESSION, _draw_large, {}, large=past_16_bits(1, page_size=64)),
    ],
)
