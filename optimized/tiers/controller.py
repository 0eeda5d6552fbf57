"""tiers.controller. It reads the caller's device slots only with `debug` on, as that waits for the device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kvconform.contract.tiers.controller import ControllerConfig
from kvconform.contract.tiers.group import KV, Slots
from kvconform.contract.tiers.stores import PageStore, Scope, StoreConfig
from kvconform.optimized.checks import check, check_range, check_unique, check_vectors
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.tiers.group import Firsts, HostPoolGroup, take_all
from kvconform.optimized.tiers.stores import MemoryStore, checked_keys


class Controller:
    def __init__(
        self,
        config: ControllerConfig,
        kernels: Kernels,
        device: torch.device,
        create: Callable[..., Any],
        device_pools: Mapping[str, Any] | None = None,
        allocators: Mapping[str, Any] | None = None,
        store: PageStore | None = None,
        model: str = "",
    ) -> None:
        check(store is None or model, "a store needs `model=`, the name that keeps its pages from other models")
        self.host_pool_group = group = HostPoolGroup(config.pool_entries(), kernels, device, create, device_pools or {})
        self._specs = {spec.name: spec for spec in config.pools if spec.indices_from_pool is None}
        self._store = MemoryStore(StoreConfig(), kernels, device) if store is None else store
        self._scope, self._debug = Scope(model, group.entries[0].page_layout), config.debug

        def new_allocator(name: str) -> Any:
            pool, paged = group.device_pools[name], config.allocators().get(name)
            return pool.mamba_allocator if paged is None else create(paged, kvcache=pool)

        self.allocators = {name: (allocators or {}).get(name) or new_allocator(name) for name in self._specs}

    def write(self, device_indices: Slots) -> Slots | None:
        group = self.host_pool_group
        if (host_indices := group.alloc(self._lengths(device_indices, on_device=True))) is not None:
            group.backup(host_indices, device_indices)
        return host_indices

    def load(self, host_indices: Slots) -> Slots | None:
        if (device_indices := take_all(self.allocators, self._lengths(host_indices, on_device=False))) is not None:
            for layer in range(self.host_pool_group.layer_num):
                self.host_pool_group.load_layer(host_indices, device_indices, layer)
        return device_indices

    def write_storage(self, host_indices: Slots, keys: Sequence[str]) -> None:
        firsts = self._firsts(host_indices, keys, exact=[KV])
        if keys:
            self.host_pool_group.write_storage(self._store, self._scope, keys, firsts)

    def batch_exists(self, keys: Sequence[str]) -> int:
        return self.host_pool_group.batch_exists(self._store, self._scope, checked_keys(keys))

    def read_storage(self, host_indices: Slots, keys: Sequence[str]) -> int:
        firsts = self._firsts(host_indices, keys, exact=[*self._specs])
        return self.host_pool_group.read_storage(self._store, self._scope, keys, firsts) if keys else 0

    def _lengths(self, slots: Slots, on_device: bool) -> dict[str, int]:
        for name, indices in slots.items():
            check(name in self._specs, f"no pool called {name} has slots of its own")
            spec, page = self._specs[name], self.host_pool_group.pools[name].page_size
            check(check_vectors(indices) % page == 0, f"the slots of {name} do not fill their last page")
            if self._debug or not on_device:
                check_range(indices, *((page, page + spec.size) if on_device else (0, spec.host_size)), f"{name} slot")
            if self._debug:
                check_unique(indices, f"{name} slot")
                pages = indices.reshape(-1, page)
                whole = pages[:, :1] // page * page + torch.arange(page, device=indices.device)
                check((pages == whole).all(), f"the slots of {name} are not whole pages")
        return {name: len(indices) for name, indices in slots.items()}

    def _firsts(self, host: Slots, keys: Sequence[str], exact: Sequence[str]) -> Firsts:
        """The pools in `exact` must have just the pages that a prefix needs."""
        self._lengths(host, on_device=False)
        firsts = {name: slots[:: self.host_pool_group.pools[name].page_size].tolist() for name, slots in host.items()}
        for name, spec in self._specs.items():
            count, needed = len(firsts.get(name, ())), len(keys[-(spec.trailing_pages or 0) :])
            fits = count == needed if name in exact else count <= len(keys)
            check(fits, f"{count} pages of {name} do not fit {len(keys)} keys")
        checked_keys(keys)
        return firsts


CLASSES = {"tiers.controller": Controller}
