"""The tiered cache. Its thread decides, agrees with the other ranks and changes the tree. Other threads move bytes."""

from kvconform.optimized.lifecycle import Lifecycle
from kvconform.optimized.tiers.cache import TieredCache
from kvconform.optimized.tiers.retraction import SwaHostCache
from kvconform.optimized.tiers.stores import FileStore, MemoryStore

CLASSES = {
    "cache.tiered": TieredCache,
    "cache.swa_host": SwaHostCache,
    "lifecycle.host_pool": Lifecycle,
    "storage.store": MemoryStore,
    "storage.files": FileStore,
}
