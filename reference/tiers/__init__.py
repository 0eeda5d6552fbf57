"""A prefix cache over three tiers: the device pool, a host pool and a store."""

from kvconform.reference.tiers.cache import TieredCache
from kvconform.reference.tiers.stores import FileStore, MemoryStore

CLASSES = {"cache.tiered": TieredCache, "storage.store": MemoryStore, "storage.files": FileStore}
