"""This family's part of the catalog."""

from collections.abc import Iterator

from kvconform.conformance.lifecycle import defects, illegal, stories, traffic
from kvconform.conformance.lifecycle.components import LIFECYCLE
from kvconform.engine.scenario import Case

COMPONENTS = [LIFECYCLE]


def cases() -> Iterator[Case]:
    for kind in (stories, defects, traffic, illegal):
        yield from kind.cases()
