"""The group of host pools, through which every copy between the tiers goes.

A store that raises OSError is full or empty.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from kvconform.contract.configs import Config
from kvconform.contract.pools.host import HostPool
from kvconform.contract.tiers.configs import check_device_pools
from kvconform.contract.tiers.group import PoolEntry, Slots
from kvconform.contract.tiers.stores import PageStore, Scope
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.pools.host_buffers import BufferHostPool

BATCH_PAGES = 128

Firsts = Mapping[str, Sequence[int]]
"""The first host slot of each page, for each pool that has slots of its own."""


class HostPoolGroup:
    def __init__(
        self,
        entries: Sequence[PoolEntry],
        kernels: Kernels,
        device: torch.device,
        create: Callable[..., Any],
        given: Mapping[str, Any],
    ) -> None:
        check_device_pools(entries, given)
        configs = {entry.device_name: entry.device for entry in entries}
        self.device_pools = {name: given[name] if name in given else create(each) for name, each in configs.items()}

        def mirror(entry: PoolEntry, pool: Any) -> Any:
            if isinstance(entry.host, Config):
                return create(entry.host, device_pool=pool)
            return BufferHostPool(pool, entry.host(pool), entry.host_size, entry.page_size, kernels, device)

        self.entries = entries
        self.pools: dict[str, HostPool] = {
            each.name: mirror(each, self.device_pools[each.device_name]) for each in entries
        }
        self.layer_num = max(pool.layer_num for pool in self.pools.values())
        self._trailing = [entry for entry in entries if entry.trailing_pages]

    def get_pool(self, name: str) -> HostPool:
        return self.pools[name]

    def alloc(self, lengths: Mapping[str, int]) -> Slots | None:
        return take_all(self.pools, lengths)

    def free(self, host: Slots) -> None:
        for name in host:
            self.pools[name].free(host[name])

    def clear(self) -> None:
        for pool in self.pools.values():
            pool.clear()

    def backup(self, host: Slots, device: Slots) -> None:
        for pool, source in self._riding_on(host):
            pool.backup_from_device_all_layer(pool.device_pool, host[source], device[source])

    def load_layer(self, host: Slots, device: Slots, layer: int) -> None:
        for pool, source in self._riding_on(host):
            if layer < pool.layer_num:
                pool.load_to_device_per_layer(pool.device_pool, host[source], device[source], layer)

    def _riding_on(self, slots: Slots) -> Iterator[tuple[HostPool, str]]:
        for entry in self.entries:
            if entry.indices_from_pool in slots:
                yield self.pools[entry.name], entry.indices_from_pool

    def batch_exists(self, store: PageStore, scope: Scope, keys: Sequence[str]) -> int:
        """A gap in a pool's last pages rules out every prefix that would need that page, so the search skips to it."""
        with suppress(OSError):
            for entry in self.entries:
                keys = (
                    keys if entry.trailing_pages or not keys else keys[: store.batch_exists(entry.scope(scope), keys)]
                )
            end, settled = len(keys), None
            while end and end != settled:
                settled = end
                for entry in self._trailing:
                    start = max(end - (entry.trailing_pages or 0), 0)
                    end = start + store.batch_exists(entry.scope(scope), keys[start:end])
            return end
        return 0

    def write_storage(self, store: PageStore, scope: Scope, keys: Sequence[str], firsts: Firsts) -> int:
        """Counts the leading pages that every pool has stored. The KV goes last."""
        return min(
            self._write(self.pools[entry.name], store, entry.scope(scope), keys[-len(pages) :], pages)
            for entry in (*self.entries[1:], self.entries[0])
            if (pages := firsts.get(entry.indices_from_pool))
        )

    def read_storage(self, store: PageStore, scope: Scope, keys: Sequence[str], firsts: Firsts) -> int:
        """Counts the leading pages that are usable. No pool reads a page that an earlier one has made useless."""
        usable = len(keys)
        for entry in self.entries:
            pages = firsts[entry.indices_from_pool]
            wanted = keys[-len(pages) :][:usable]
            if (count := self._read(self.pools[entry.name], store, entry.scope(scope), wanted, pages)) < len(wanted):
                if self._trailing or not count:
                    return 0
                usable = count
        return usable

    def _write(self, pool: HostPool, store: PageStore, scope: Scope, keys: Sequence[str], firsts: Sequence[int]) -> int:
        """Stores the pages in batches, so that a long node is not copied whole."""
        written = 0
        with suppress(OSError):
            for at in range(0, len(firsts), BATCH_PAGES):
                batch = [pool.get_data_page(first) for first in firsts[at : at + BATCH_PAGES]]
                contents = [page.view(torch.uint8).numpy().tobytes() for page in batch]
                written += store.batch_set(scope, keys[at : at + BATCH_PAGES], contents)
                if written < at + len(batch):
                    break
        return written

    def _read(self, pool: HostPool, store: PageStore, scope: Scope, keys: Sequence[str], firsts: Sequence[int]) -> int:
        staged, count = pool.get_dummy_flat_data_page(), 0
        memory = staged.view(torch.uint8).numpy().data
        with suppress(OSError):
            for at in range(0, len(keys), BATCH_PAGES):
                for content in store.batch_get(scope, keys[at : at + BATCH_PAGES]) if count == at else ():
                    if len(content) != len(memory):
                        break
                    memory[:] = content
                    pool.set_from_flat_data_page(firsts[count], staged)
                    count += 1
        return count


def take_all(allocators: Mapping[str, Any], lengths: Mapping[str, int]) -> Slots | None:
    """Takes so many slots from each allocator or host pool. It asks first, so it never has to give any back."""
    if all(allocators[name].available_size() >= length for name, length in lengths.items()):
        return {name: allocators[name].alloc(length) for name, length in lengths.items()}
    return None
