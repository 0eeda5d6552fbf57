"""This family's part of the catalog."""

from collections.abc import Iterator

from kvconform.conformance.caches import illegal, page_hash, stories, traffic
from kvconform.conformance.caches.components import CHUNK, MAMBA_RADIX, RADIX, SWA_RADIX
from kvconform.engine.scenario import Case

COMPONENTS = [RADIX, SWA_RADIX, MAMBA_RADIX, CHUNK, page_hash.PAGE_HASH]


def cases() -> Iterator[Case]:
    for kind in (stories, traffic, illegal, page_hash):
        yield from kind.cases()
