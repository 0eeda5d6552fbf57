"""Every component and every case. A family's `cases` module has its `COMPONENTS` and its `cases()`."""

import pkgutil
from collections.abc import Iterator

from kvconform import conformance
from kvconform.engine.component import Component
from kvconform.engine.scenario import Case
from kvconform.engine.trace import read_trace
from kvconform.fixtures import TRACES

_FAMILIES = [
    pkgutil.resolve_name(f"{family.name}.cases")
    for family in pkgutil.iter_modules(conformance.__path__, "kvconform.conformance.")
    if family.ispkg
]
COMPONENTS: dict[str, Component] = {each.name: each for family in _FAMILIES for each in family.COMPONENTS}


def all_cases() -> list[Case]:
    return [*(case for family in _FAMILIES for case in family.cases()), *_recorded_cases()]


def _recorded_cases() -> Iterator[Case]:
    """A component's traces are in the folder of its name. The first of them runs at smoke level."""
    for name in COMPONENTS:
        for number, path in enumerate(sorted((TRACES / name).glob("*.jsonl.gz"))):
            yield Case(
                f"{name}/trace/{path.name.partition('.')[0]}",
                "standard" if number else "smoke",
                lambda _, path=path: read_trace(path, COMPONENTS),  # type: ignore[misc]
            )
