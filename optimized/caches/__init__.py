"""The trees live on the host. A node keeps one slot per page on the device, and its key as bytes."""

from kvconform.optimized.caches.chunk import ChunkCache
from kvconform.optimized.caches.mamba_radix import MambaRadixCache
from kvconform.optimized.caches.page_hash import PageHasher
from kvconform.optimized.caches.radix import RadixCache
from kvconform.optimized.caches.swa_radix import SwaRadixCache

CLASSES = {
    "cache.chunk": ChunkCache,
    "cache.radix": RadixCache,
    "cache.swa_radix": SwaRadixCache,
    "cache.mamba_radix": MambaRadixCache,
    "storage.page_hash": PageHasher,
}
