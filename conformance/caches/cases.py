"""This family's part of the catalog."""

from collections.abc import Iterator

from kvconform.conformance.caches import page_hash
from kvconform.conformance.caches.components import CHUNK, MAMBA_RADIX, RADIX, SWA_RADIX
from kvconform.engine.scenario import Case

COMPONENTS = [RADIX, SWA_RADIX, MAMBA_RADIX, CHUNK, page_hash.PAGE_HASH]


def cases() -> Iterator[Case]:
    for kind in (page_hash,):
        yield from kind.cases()
