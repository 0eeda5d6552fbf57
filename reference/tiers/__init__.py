"""A prefix cache over three tiers: the device pool, a host pool and a store."""

from kvconform.reference.lifecycle import Lifecycle

CLASSES = {"lifecycle.host_pool": Lifecycle}
