"""Draws a scenario within the limits that a backend declares."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from kvconform.contract import Backend
from kvconform.engine.scenario import Scenario

S = TypeVar("S", bound=Scenario)


def fitted(draw: Callable[..., S], fields: Mapping[str, Any], target: Backend) -> tuple[S, list[str]]:
    """Calls `draw(**fields)`, and replaces each config value that `target` lacks by one that it takes.

    It also gives a note for each change. If no change helps, the scenario stays as it is, and is unsupported.
    """
    usual = draw(**fields)
    if not target.unsupported(usual.config):
        return usual, []
    for page_size in _page_sizes(fields.get("page_size"), target):
        with suppress(ValueError):  # The component does not take this page size.
            drawn = usual if page_size == fields.get("page_size") else draw(**{**fields, "page_size": page_size})
            config = _within_limits(drawn.config, target)
            if not target.unsupported(config):
                changed = [name for name in target.field_limits() if _differ(usual.config, config, name)]
                notes = [f"{name} is {getattr(config, name)}, not {getattr(usual.config, name)}" for name in changed]
                return replace(drawn, config=config), notes
    return usual, []


def _differ(one: Any, other: Any, name: str) -> bool:
    return getattr(one, name, None) != getattr(other, name, None)


def _page_sizes(usual: int | None, target: Backend) -> list[int | None]:
    """The sizes to try, the nearest first. A pool's size depends on its pages, so each needs a draw of its own."""
    if usual is None or target.page_sizes is None:
        return [usual]
    return [*sorted(target.page_sizes, key=lambda size: (abs(math.log2(size / usual)), size))]


def _within_limits(config: Any, target: Backend) -> Any:
    """Moves read these values from the config as they play, so the values can change after the draw."""
    for name, taken in target.field_limits().items():
        if name != "page_size" and taken and getattr(config, name, None) not in (None, *taken):
            config = type(config)(**msgspec.structs.asdict(config) | {name: min(taken)})
    return config
