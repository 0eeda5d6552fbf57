"""The prefix caches, which decide what computed prefixes are kept for later requests, and which are evicted first."""

from kvconform.reference.caches.chunk import ChunkCache
from kvconform.reference.caches.mamba_radix import MambaRadixCache
from kvconform.reference.caches.page_hash import PageHasher
from kvconform.reference.caches.radix import RadixCache
from kvconform.reference.caches.swa_radix import SwaRadixCache

CLASSES = {
    "cache.chunk": ChunkCache,
    "cache.radix": RadixCache,
    "cache.swa_radix": SwaRadixCache,
    "cache.mamba_radix": MambaRadixCache,
    "storage.page_hash": PageHasher,
}
