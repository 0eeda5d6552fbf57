"""Cases that leave no short history untried: what a family declares for them, and their scenarios."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

from kvconform.conformance.kit.fitting import fitted
from kvconform.contract import Backend
from kvconform.contract.profiles import with_profile
from kvconform.engine.component import Component
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.scenario import Case, Level, Plan, Scenario
from kvconform.engine.search import Bounds, Space, search

_SMALLEST = {"emulated": Bounds(1, 1), "interpreted": Bounds(1, 0)}
"""The bounds for kvconform's own backends in a slow mode. At the deep level, those get the standard bounds."""
_PLANS: dict[object, Plan] = {}
"""A search draws nothing, so backends with the same limits share its plan."""


@dataclass(frozen=True)
class Search:
    """The searches of one component."""

    component: Component
    space: Callable[..., Space]
    """Is called as `space(component, **fields)`."""
    standard: Bounds
    deep: Bounds
    variants: Mapping[str, Mapping[str, Any]]
    """The config values of each search. All run at the deep level, and the first at the standard level too."""

    def cases(self) -> Iterator[Case]:
        first = next(iter(self.variants))
        yield self._case(first, "standard", self.variants[first])
        for name, fields in self.variants.items():
            yield self._case(f"{name}-further", "deep", fields)

    def _case(self, name: str, level: Level, fields: Mapping[str, Any]) -> Case:
        def build(_: Random) -> Scenario:
            space = self.space(self.component, **fields)
            return space.scenario(space.steps)

        return Case(f"{self.component.name}/search/{name}", level, build, partial(self._fit, level, fields))

    def _fit(self, level: Level, fields: Mapping[str, Any], _: Random, target: Backend) -> Plan:
        bounds = self.deep if level == "deep" else self.standard
        space, notes = fitted(partial(self.space, self.component), fields, target)
        if reason := target.unsupported(space.config):
            raise UnsupportedError(reason)
        if target.mode != "hardware":
            bounds = self.standard if level == "deep" else _SMALLEST[target.mode]
            notes.append(f"the search has smaller bounds, as the backend is {target.mode}")
        key = with_profile(space.config, target.profile), bounds, frozenset(target.left_out), target.namespaces
        if key not in _PLANS:
            _PLANS[key] = search(space, bounds, target)
        return replace(_PLANS[key], fitted=[*notes, *_PLANS[key].fitted])
