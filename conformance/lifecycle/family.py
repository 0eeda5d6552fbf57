"""The lifecycle. Its traffic goes through the scheduler and the whole stack, on pools that are too small for it."""

from random import Random
from typing import Any

from kvconform.conformance.kit import SLOT_16, Family, Options, Traffic, Variant, past_16_bits
from kvconform.conformance.lifecycle import defects, illegal, moves, stories
from kvconform.conformance.lifecycle.components import LIFECYCLE
from kvconform.contract.caches.configs import EVICTION_POLICIES
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.engine.component import Component
from kvconform.engine.scenario import Level, Move, Scenario
from kvconform.scheduling.scheduler import Policy

_WINDOW = {"page_size": 4, "window": True}
_MAMBA = {"page_size": 1, "mamba_size": 6}
_TRACKING = {"page_size": 1, "mamba_size": 11, "enable_mamba_extra_buffer": True}
STACKS: dict[str, tuple[Level, dict[str, Any]]] = {
    "token": ("standard", {"page_size": 1, "strip_thinking_cache": True}),
    "paged": ("smoke", {"page_size": 4}),
    "paged-speculative": ("standard", {"page_size": 4, "speculative": True, "is_eagle": True, "need_sort": True}),
    "paged-chunk": ("deep", {"page_size": 16, "cache": "chunk", "speculative": True}),
    "paged-page64": ("deep", {"page_size": 64, "strip_thinking_cache": True}),
    "swa": ("standard", _WINDOW | {"strip_thinking_cache": True}),
    "swa-page1": ("deep", _WINDOW | {"page_size": 1}),
    "swa-speculative": ("deep", _WINDOW | {"speculative": True, "is_eagle": True}),
    "swa-chunk": ("deep", _WINDOW | {"cache": "chunk", "speculative": True}),
    "swa-dead-side-segments": ("deep", _WINDOW | {"dead_side_rule": "segments", "strip_thinking_cache": True}),
    "unified": ("standard", _WINDOW | {"unified": True}),
    "unified-lazy": ("deep", _WINDOW | {"unified": True, "lazy_compaction": True, "speculative": True}),
    "unified-page1": ("deep", _WINDOW | {"page_size": 1, "unified": True, "lazy_compaction": True}),
    "unified-chunk": ("deep", _WINDOW | {"unified": True, "cache": "chunk"}),
    "mamba": ("standard", _MAMBA),
    "mamba-paged": ("deep", _MAMBA | {"page_size": 4, "speculative": True}),
    "mamba-chunk": ("deep", _MAMBA | {"cache": "chunk", "mamba_size": 3}),
    "mamba-tracking": ("deep", _TRACKING),
    "mamba-lazy-tracking": ("deep", _TRACKING | {"enable_mamba_extra_buffer_lazy": True}),
}
"""Each with the level of its short scenario. All have a long one at the deep level."""


def _config(random: Random, *, page_size: int, window: bool = False, taken: int = 0, **fields: Any) -> LifecycleConfig:
    """A prompt has up to 3 *spans* of tokens and the pool 6 to 9, so a few requests that decode exhaust it."""
    span = max(page_size, 3)
    size = random.randint(6, 9) * span + taken
    if window:
        fields |= {"size_swa": random.randint(5, 8) * span, "sliding_window_size": random.randint(1, 2 * span)}
    fields = {"size": size, "eviction_policy": random.choice(EVICTION_POLICIES)} | fields
    return LifecycleConfig(page_size=page_size, max_requests=4, max_context_len=size, **fields)


def _arrival(random: Random, span: int) -> Move:
    return moves.Arrive(
        prompt_len=random.randint(1, 3 * span),
        output_len=random.choice([0, 1, 2, 5, 8, 11]),
        shared=random.randint(0, 6 * span),
        topic=random.choice([0, 0, 1]),
        variant=random.randrange(3),
        extra_key=random.choice([None, None, None, "a"]),
        priority=random.randrange(3),
        skips_tree=random.random() < 0.15,
        reasons=random.random() < 0.5,
    )


def _draw(component: Component, random: Random, num_ticks: int, **fields: Any) -> Scenario:
    config = _config(random, **fields)
    span = max(config.page_size, 3)
    steps = [*moves.cached_prompt(fields.get("taken", 0)), *(_arrival(random, span) for _ in range(3))]
    for _ in range(num_ticks):
        chunk, drafts = random.randint(span, 4 * span), random.randint(0, span + 1)
        steps.append(moves.Tick(Policy(chunk, drafts, back_up=random.random() < 0.5, grouped=random.random() < 0.5)))
        chances: dict[float, Move] = {
            0.6: _arrival(random, span),
            0.15: moves.Abort(random.randrange(6), keep=random.random() < 0.5),
            0.2: moves.Retract(random.randrange(4), back_up=random.random() < 0.5),
            0.1: moves.Inspect(),
        }
        steps += [move for chance, move in chances.items() if random.random() < chance]
    return Scenario(component, config, steps if "taken" in fields else [*steps, moves.Drain()])


_VARIANTS = {name: Variant(level, 8 if level == "smoke" else 20, **fields) for name, (level, fields) in STACKS.items()}
_VARIANTS |= {f"{name}-long": Variant("deep", 150, **fields) for name, (_, fields) in STACKS.items()}
_OPTIONS = Options(3, page_size=(1, 4), window=(False, True), mamba_size=(None, 11))
FAMILY = Family(
    [LIFECYCLE],
    [stories.cases, defects.cases, illegal.cases],
    [
        Traffic(
            LIFECYCLE,
            _draw,
            _VARIANTS,
            kind="scheduler",
            options=_OPTIONS,
            large=past_16_bits(3, page_size=64, taken=SLOT_16),
        )
    ],
)
