"""What a caller can see of a cache and its allocators. The lifecycle shows the same."""

from collections.abc import Hashable
from typing import Any

from kvconform.contract.caches import NodeInfo
from kvconform.contract.caches.configs import CacheConfig
from kvconform.engine.component import State
from kvconform.engine.errors import BadInputError
from kvconform.engine.values import Value

MAX_SLOTS = 1 << 20


def check_pool_sizes(config: CacheConfig) -> None:
    for name in ("size", "size_swa", "mamba_size"):
        if (getattr(config, name) or 0) > MAX_SLOTS:
            raise BadInputError(f"{name} {getattr(config, name)} is past the limit of {MAX_SLOTS} slots")


def observe_sizes(cache: Any, config: CacheConfig) -> dict[str, Value]:
    allocator = cache.token_to_kv_pool_allocator
    sizes = {"evictable_size": cache.evictable_size(), "protected_size": cache.protected_size()}
    if config.size_swa is None:
        sizes["available_size"] = allocator.available_size()
    else:
        sizes["full_available_size"] = allocator.full_available_size()
        sizes["swa_available_size"] = allocator.swa_available_size()
        sizes["swa_evictable_size"] = cache.swa_evictable_size()
        sizes["swa_protected_size"] = cache.swa_protected_size()
    if config.mamba_size is not None and cache.supports_mamba():
        sizes["mamba_available_size"] = cache.mamba_allocator.available_size()
        sizes["mamba_evictable_size"] = cache.mamba_evictable_size()
        sizes["mamba_protected_size"] = cache.mamba_protected_size()
    return sizes


def shape_of(state: State) -> Hashable:
    """Slots are alike, so two states are the same to a search if their counts and their nodes' lengths are."""

    def without_slots(name: str, value: Value) -> int:
        return len(value) if isinstance(value, list) else bool(value) if "slot" in name else value

    nodes = sorted(tuple(without_slots(*item) for item in node.items()) for node in state["tree"])
    return *nodes, *(value for value in state.values() if isinstance(value, int))


def observe_tree(cache: Any, config: CacheConfig) -> list[dict[str, Value]]:
    fields = ["start", "slots", "locks"]
    if config.size_swa is not None:
        fields += ["swa_slots", "swa_locks"]
    if config.mamba_size is not None:
        fields += ["mamba_slot", "mamba_locks"]
    nodes: list[NodeInfo] = sorted(cache.describe_nodes(), key=lambda node: node.slots[:1])
    return [{name: getattr(node, name) for name in fields} for node in nodes]
