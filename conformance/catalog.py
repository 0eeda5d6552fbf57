"""Every component, rule and case. A family has a module `rules`, and `COMPONENTS` and `cases()` in `cases`."""

import pkgutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from random import Random

import msgspec

from kvconform import conformance
from kvconform.contract import rules
from kvconform.contract.rules import Rule
from kvconform.engine.component import Component
from kvconform.engine.scenario import LEVELS, Case, Scenario
from kvconform.engine.trace import read_trace
from kvconform.fixtures import TRACES

FOLDERS = ("allocators", "pools", "compressor", "caches", "lifecycle", "tiers")
_MODULES = [each.name for each in pkgutil.walk_packages(conformance.__path__, "kvconform.conformance.")]
_FAMILIES = [pkgutil.resolve_name(name) for name in _MODULES if name.endswith(".cases")]
_RULEBOOKS = [rules, *(pkgutil.resolve_name(f"kvconform.conformance.{folder}.rules") for folder in FOLDERS)]
FOLDER_OF = {each.name: family.__name__.split(".")[2] for family in _FAMILIES for each in family.COMPONENTS}

RULES = dict(sorted((rule.id, rule) for book in _RULEBOOKS for rule in vars(book).values() if isinstance(rule, Rule)))
COMPONENTS: dict[str, Component] = {each.name: each for family in _FAMILIES for each in family.COMPONENTS}


def all_cases() -> list[Case]:
    written = [case for family in _FAMILIES for case in family.cases()]
    return [*written, *_recorded_cases(), *_debug_cases(written)]


def _debug_cases(cases: list[Case]) -> Iterator[Case]:
    """Legal calls again with `debug` on, one level higher: a check that refuses too much fails here."""
    for case in cases:
        component, kind, name = case.id.split("/", 2)
        if kind in ("story", "traffic", "scheduler") and case.level != "deep":
            level = LEVELS[LEVELS.index(case.level) + 1]
            yield Case(f"{component}/debug/{kind}-{name}", level, partial(_with_debug, case))


def _with_debug(case: Case, random: Random) -> Scenario:
    scenario = case.build(random)
    return replace(scenario, config=msgspec.structs.replace(scenario.config, debug=True))


def _recorded_cases() -> Iterator[Case]:
    """A component's traces are in the folder of its name."""
    for name, component in COMPONENTS.items():
        for number, path in enumerate(sorted((TRACES / name).glob("*.jsonl.gz"))):
            yield Case(
                f"{name}/trace/{path.name.partition('.')[0]}",
                component.trace_level(number),
                lambda _, path=path: read_trace(path, COMPONENTS),  # type: ignore[misc]
            )
