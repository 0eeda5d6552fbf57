"""This family's part of the catalog."""

from collections.abc import Iterator

from kvconform.conformance.compressor import illegal, stories, sweeps, traffic
from kvconform.conformance.compressor.components import DECODE_PLAN, PREFILL_PLAN, STEP, WINDOWS
from kvconform.engine.scenario import Case

COMPONENTS = [DECODE_PLAN, PREFILL_PLAN, STEP, WINDOWS]


def cases() -> Iterator[Case]:
    for kind in (stories, sweeps, traffic, illegal):
        yield from kind.cases()
