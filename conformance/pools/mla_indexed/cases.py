"""This family's part of the catalog."""

from collections.abc import Iterator

from kvconform.conformance.pools.mla_indexed import illegal, stories, traffic
from kvconform.conformance.pools.mla_indexed.components import INDEXED
from kvconform.engine.scenario import Case

COMPONENTS = [INDEXED]


def cases() -> Iterator[Case]:
    for kind in (stories, traffic, illegal):
        yield from kind.cases()
