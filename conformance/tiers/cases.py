"""This family's part of the catalog."""

from collections.abc import Iterator

from kvconform.conformance.tiers import operations
from kvconform.conformance.tiers.components import TieredComponent
from kvconform.engine.scenario import Case

TIERED = TieredComponent(operations.ALL)
COMPONENTS = [TIERED]


def cases() -> Iterator[Case]:
    yield from ()
