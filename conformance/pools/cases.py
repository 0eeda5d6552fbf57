"""This family's part of the catalog."""

from collections.abc import Iterator

from kvconform.conformance.pools import illegal, stories, sweeps, traffic
from kvconform.conformance.pools.components import MHA, MLA
from kvconform.engine.scenario import Case

COMPONENTS = [MHA, MLA]


def cases() -> Iterator[Case]:
    for kind in (stories, sweeps, traffic, illegal):
        yield from kind.cases()
