"""A prefix cache over three tiers: the device pool, a host pool and a store."""

from kvconform.reference.lifecycle import Lifecycle
from kvconform.reference.tiers.cache import TieredCache
from kvconform.reference.tiers.retraction import SwaHostCache
from kvconform.reference.tiers.stores import FileStore, MemoryStore

CLASSES = {
    "cache.tiered": TieredCache,
    "cache.swa_host": SwaHostCache,
    "lifecycle.host_pool": Lifecycle,
    "storage.store": MemoryStore,
    "storage.files": FileStore,
}
