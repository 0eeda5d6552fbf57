"""A family's declaration, and all the cases that follow from it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

import msgspec

from kvconform.conformance.kit.search import Search
from kvconform.conformance.kit.traffic import Traffic
from kvconform.contract import Backend
from kvconform.engine.component import Component
from kvconform.engine.scenario import LEVELS, Case, Plan, Scenario
from kvconform.engine.trace import read_trace
from kvconform.fixtures import TRACES


@dataclass(frozen=True)
class Family:
    """Components that share their operations. The catalog finds `FAMILY` in each module called `family`."""

    components: Sequence[Component]
    """Each has a config type, operations and invariants, and each operation names its rule."""
    examples: Sequence[Callable[[], Iterable[Case]]]
    traffic: Sequence[Traffic]
    searches: Sequence[Search] = ()

    def cases(self) -> Iterator[Case]:
        written = [case for make in (*self.examples, *(each.cases for each in self.traffic)) for case in make()]
        yield from written
        for component in self.components:
            yield from _recorded_cases(component)
        yield from _debug_cases(written)
        for search in self.searches:
            yield from search.cases()


def _debug_cases(cases: list[Case]) -> Iterator[Case]:
    """Legal calls run again with `debug` on, one level higher. A check that refuses too much fails here."""
    for case in cases:
        component, kind, name = case.id.split("/", 2)
        if kind in ("story", "traffic", "scheduler") and case.level != "deep":
            level = LEVELS[LEVELS.index(case.level) + 1]
            build, fit = partial(_build_with_debug, case.build), case.fit and partial(_fit_with_debug, case.fit)
            yield Case(f"{component}/debug/{kind}-{name}", level, build, fit)


def _build_with_debug(build: Callable[[Random], Scenario], random: Random) -> Scenario:
    return _with_debug(build(random))


def _fit_with_debug(fit: Callable[[Random, Backend], Plan], random: Random, target: Backend) -> Plan:
    plan = fit(random, target)
    return replace(plan, scenarios=[*map(_with_debug, plan.scenarios)])


def _with_debug(scenario: Scenario) -> Scenario:
    return replace(scenario, config=msgspec.structs.replace(scenario.config, debug=True))


def _recorded_cases(component: Component) -> Iterator[Case]:
    """A component's traces are in the folder of its name."""
    for number, path in enumerate(sorted((TRACES / component.name).glob("*.jsonl.gz"))):
        yield Case(
            f"{component.name}/trace/{path.name.partition('.')[0]}",
            "standard" if path.name.startswith("sglang-option-") else component.trace_level(number),
            lambda _, path=path: read_trace(path, {component.name: component}),  # type: ignore[misc]
        )
