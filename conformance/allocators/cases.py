"""This family's part of the catalog."""

from collections.abc import Iterator

from kvconform.conformance.allocators import illegal, stories, sweeps, traffic
from kvconform.conformance.allocators.components import PAGED, SWA, TOKEN
from kvconform.engine.scenario import Case

COMPONENTS = [TOKEN, PAGED, SWA]


def cases() -> Iterator[Case]:
    for kind in (stories, sweeps, traffic, illegal):
        yield from kind.cases()
