"""tiers.controller: the moves of a prefix between the device, the host and the store."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvconform.contract.tiers.controller import ControllerConfig
from kvconform.contract.tiers.group import Slots
from kvconform.contract.tiers.stores import PageStore, Scope, StoreConfig
from kvconform.reference.tiers import preconditions
from kvconform.reference.tiers.group import HostPoolGroup
from kvconform.reference.tiers.stores import MemoryStore


class Controller:
    """It takes the slots for a move in every pool or in none, and its group of host pools makes the copies."""

    def __init__(
        self,
        config: ControllerConfig,
        create: Callable[..., Any],
        device_pools: Mapping[str, Any] | None = None,
        allocators: Mapping[str, Any] | None = None,
        store: PageStore | None = None,
        model: str = "",
    ) -> None:
        preconditions.named_model(store, model)
        self._entries = config.pool_entries()
        self.host_pool_group = group = HostPoolGroup(self._entries, create, device_pools or {})
        self._store = MemoryStore(StoreConfig()) if store is None else store
        self._scope = Scope(model, self._entries[0].page_layout)
        self.allocators: dict[str, Any] = {}
        self._on_device: dict[str, range] = {}
        self._on_host: dict[str, range] = {}
        for spec in (spec for spec in config.pools if spec.indices_from_pool is None):
            name, pool, page = spec.name, group.device_pools[spec.name], group.get_pool(spec.name).page_size
            if allocators and name in allocators:
                self.allocators[name] = allocators[name]
            elif spec.kind == "mamba":
                self.allocators[name] = pool.mamba_allocator
            else:
                self.allocators[name] = create(config.allocators()[name], kvcache=pool)
            self._on_device[name], self._on_host[name] = range(page, page + spec.size), range(spec.host_size)

    def write(self, device_indices: Slots) -> Slots | None:
        """Copies these slots to new host slots, and gives those. Rules: sides.travel, sides.all-or-nothing."""
        preconditions.whole_pages(self._entries, device_indices, self._on_device)
        host_indices = self.host_pool_group.alloc({name: len(slots) for name, slots in device_indices.items()})
        if host_indices is not None:
            self.host_pool_group.backup(host_indices, device_indices)
        return host_indices

    def load(self, host_indices: Slots) -> Slots | None:
        """Copies these slots to new device slots, and gives those. Rules: sides.travel, sides.all-or-nothing."""
        preconditions.whole_pages(self._entries, host_indices, self._on_host)
        if any(len(slots) > self.allocators[name].available_size() for name, slots in host_indices.items()):
            return None
        device_indices = {name: self.allocators[name].alloc(len(slots)) for name, slots in host_indices.items()}
        for layer in range(self.host_pool_group.layer_num):
            self.host_pool_group.load_layer(host_indices, device_indices, layer)
        return device_indices

    def write_storage(self, host_indices: Slots, keys: Sequence[str]) -> None:
        """Stores each pool's pages under the last of the keys. Rules: sides.stored."""
        preconditions.whole_pages(self._entries, host_indices, self._on_host)
        preconditions.stored_pages(self._entries, host_indices, keys, reading=False)
        if keys:
            self.host_pool_group.write_storage(self._store, self._scope, keys, host_indices)

    def batch_exists(self, keys: Sequence[str]) -> int:
        """Counts the pages of the longest prefix for which the store has all that each pool needs. Rules: sides.hit."""
        preconditions.digests(keys)
        return self.host_pool_group.batch_exists(self._store, self._scope, keys)

    def read_storage(self, host_indices: Slots, keys: Sequence[str]) -> int:
        """Reads a prefix into host slots, and counts its leading pages that are usable. Rules: sides.hit."""
        preconditions.whole_pages(self._entries, host_indices, self._on_host)
        preconditions.stored_pages(self._entries, host_indices, keys, reading=True)
        return self.host_pool_group.read_storage(self._store, self._scope, keys, host_indices) if keys else 0


CLASSES = {"tiers.controller": Controller}
