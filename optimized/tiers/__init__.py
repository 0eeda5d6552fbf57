"""The tiered cache. Its thread decides, agrees with the other ranks and changes the tree. Other threads move bytes."""

from kvconform.optimized.lifecycle import Lifecycle

CLASSES = {"lifecycle.host_pool": Lifecycle}
