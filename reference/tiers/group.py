"""The group of host pools, through which every copy between the tiers goes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kvconform.contract.configs import Config
from kvconform.contract.pools.host import HostPool
from kvconform.contract.tiers.configs import check_device_pools
from kvconform.contract.tiers.group import PoolEntry, Slots
from kvconform.contract.tiers.stores import PageStore, Scope
from kvconform.reference.indices import as_list
from kvconform.reference.pools.host_buffers import BufferHostPool


class HostPoolGroup:
    """A host pool for each entry. Each call covers the pools that its slots name, and the sidecars of those.

    A store that raises OSError counts as full, or as having no page.
    """

    def __init__(self, entries: Sequence[PoolEntry], create: Callable[..., Any], given: Mapping[str, Any]) -> None:
        check_device_pools(entries, given)
        self.entries, self.device_pools = entries, dict(given)
        self._pools: dict[str, HostPool] = {}
        for entry in entries:
            if entry.device_name not in self.device_pools:
                self.device_pools[entry.device_name] = create(entry.device)
            device = self.device_pools[entry.device_name]
            if isinstance(entry.host, Config):
                self._pools[entry.name] = create(entry.host, device_pool=device)
            else:
                self._pools[entry.name] = BufferHostPool(device, entry.host(device), entry.host_size, entry.page_size)
        self.layer_num = max(pool.layer_num for pool in self._pools.values())

    def get_pool(self, name: str) -> HostPool:
        """Gives the host pool of this name. Rules: sides.travel."""
        return self._pools[name]

    def _covered(self, slots: Slots) -> list[tuple[PoolEntry, HostPool]]:
        return [(entry, self._pools[entry.name]) for entry in self.entries if entry.indices_from_pool in slots]

    # Host slots

    def alloc(self, lengths: Mapping[str, int]) -> Slots | None:
        """Takes so many slots of each pool, or none at all if any pool is short. Rules: sides.all-or-nothing."""
        if any(length > self._pools[name].available_size() for name, length in lengths.items()):
            return None
        taken: Any = {name: self._pools[name].alloc(length) for name, length in lengths.items()}
        return dict(taken)

    def free(self, host: Slots) -> None:
        """Frees the slots of each pool. A sidecar has none of its own to free. Rules: sides.all-or-nothing."""
        for name, slots in host.items():
            self._pools[name].free(slots)

    def clear(self) -> None:
        """Frees every slot of every pool. Rules: tiers.reset."""
        for pool in self._pools.values():
            pool.clear()

    # Between the device and the host

    def backup(self, host: Slots, device: Slots) -> None:
        """Copies the device slots to the host slots, in every layer of every pool. Rules: sides.travel."""
        for entry, pool in self._covered(host):
            source = entry.indices_from_pool
            pool.backup_from_device_all_layer(pool.device_pool, host[source], device[source])

    def load_layer(self, host: Slots, device: Slots, layer: int) -> None:
        """Copies the host slots to the device slots, in each pool that has so many layers. Rules: sides.travel."""
        for entry, pool in self._covered(host):
            source = entry.indices_from_pool
            if layer < pool.layer_num:
                pool.load_to_device_per_layer(pool.device_pool, host[source], device[source], layer)

    # Between the host and the store

    def write_storage(self, store: PageStore, scope: Scope, keys: Sequence[str], host: Slots) -> int:
        """Stores each pool's pages under the last of the keys, and counts the leading pages that all have stored.

        The KV goes last, so whoever finds a page of it finds all that was stored beside it.

        Rules: sides.stored.
        """
        kv, *others = self._covered(host)
        counts = []
        for entry, pool in [*others, kv]:
            firsts = as_list(host[entry.indices_from_pool])[:: pool.page_size]
            pages = [pool.get_data_page(first).view(torch.uint8).numpy().tobytes() for first in firsts]
            try:
                counts.append(store.batch_set(entry.scope(scope), keys[len(keys) - len(pages) :], pages))
            except OSError:
                counts.append(0)
        return min(counts)

    def batch_exists(self, store: PageStore, scope: Scope, keys: Sequence[str]) -> int:
        """Counts the pages of the longest prefix for which the store has all that each pool needs. Rules: sides.hit."""

        def has_last_pages(entry: PoolEntry, length: int) -> bool:
            last = keys[max(length - (entry.trailing_pages or 0), 0) : length]
            return store.batch_exists(entry.scope(scope), last) == len(last)

        try:
            length = min(
                store.batch_exists(each.scope(scope), keys) for each in self.entries if not each.trailing_pages
            )
            while length and not all(has_last_pages(each, length) for each in self.entries if each.trailing_pages):
                length -= 1
        except OSError:
            return 0
        return length

    def read_storage(self, store: PageStore, scope: Scope, keys: Sequence[str], host: Slots) -> int:
        """Reads each pool's pages up to its first miss, and counts the leading pages that are usable.

        Rules: sides.hit.
        """
        counts, is_whole = [], True
        for entry, pool in self._covered(host):
            firsts = as_list(host[entry.indices_from_pool])[:: pool.page_size]
            counts.append(_read(pool, firsts, store, entry.scope(scope), keys[len(keys) - len(firsts) :]))
            is_whole = is_whole and counts[-1] == len(firsts)
        if any(entry.trailing_pages for entry in self.entries):
            return len(keys) if is_whole else 0
        return min(counts)


def _read(pool: HostPool, firsts: list[int], store: PageStore, scope: Scope, keys: Sequence[str]) -> int:
    """Reads the leading pages into the host pages that start at `firsts`. A page of the wrong length is a miss."""
    try:
        pages = store.batch_get(scope, keys)
    except OSError:
        return 0
    for count, page in enumerate(pages):
        if len(page) != pool.get_dummy_flat_data_page().nbytes:
            return count
        pool.set_from_flat_data_page(firsts[count], torch.frombuffer(bytearray(page), dtype=pool.dtype))
    return len(pages)
