"""This family's part of the catalog."""

from collections.abc import Iterator

from kvconform.conformance.pools.packed import illegal, stories, traffic
from kvconform.conformance.pools.packed.components import BY_NAME
from kvconform.engine.scenario import Case

COMPONENTS = list(BY_NAME.values())


def cases() -> Iterator[Case]:
    for kind in (stories, traffic, illegal):
        yield from kind.cases()
