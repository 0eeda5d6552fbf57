"""cache.tiered: its parts, and the queues through which the tree learns of background work."""

import time
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any

from kvconform.contract.tiers import GROUP_TIMEOUT, Background, Ranks
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.contract.tiers.group import KV
from kvconform.contract.tiers.stores import PageStore, StoreConfig
from kvconform.reference.tiers import preconditions
from kvconform.reference.tiers.defaults import AtOnce, GroupRanks, OneRank
from kvconform.reference.tiers.group import HostPoolGroup
from kvconform.reference.tiers.prefetch import Prefetching
from kvconform.reference.tiers.retraction import Retraction
from kvconform.reference.tiers.stores import MemoryStore


class TieredCache(Retraction, Prefetching):
    """A prefix tree whose nodes live on the device, in a host pool or both, over an optional store.

    Its base classes each add one thing to the tree: HostTier, then StorageTier, then Prefetching, and Retraction.
    """

    def __init__(
        self,
        config: TieredConfig,
        create: Callable[..., Any],
        token_to_kv_pool_allocator: Any = None,
        req_to_token_pool: Any = None,
        store: PageStore | None = None,
        model: str = "",
        group: Any = None,
        group_timeout: float = GROUP_TIMEOUT,
        ranks: Ranks | None = None,
        background: Background | None = None,
        clock: Callable[[], float] = time.monotonic,
        device_pools: Mapping[str, Any] | None = None,
    ) -> None:
        preconditions.new_cache(config, store, model)
        allocator = token_to_kv_pool_allocator
        given = {**(device_pools or {}), **({} if allocator is None else {KV: allocator.get_kvcache()})}
        self.host_pool_group = HostPoolGroup(config.pool_entries(), create, given)
        self.host_pool = self.host_pool_group.get_pool(KV)
        self._store, self._model = MemoryStore(StoreConfig()) if store is None else store, model
        self._hasher = create(config.page_hash())
        self._ranks = ranks or (OneRank() if group is None else GroupRanks(group, group_timeout))
        self._background, self._clock, self.queues = background or AtOnce(), clock, {}
        allocator = allocator or create(config.allocator(), kvcache=self.host_pool.device_pool)
        super().__init__(config, create, allocator, req_to_token_pool)
        for pool in self.host_pool_group.device_pools.values():
            pool.register_layer_transfer_counter(self)

    def reset(self) -> None:
        """Waits for background work, then forgets the tree and the queues, and clears the host pool.

        Rules: tiers.reset.
        """
        self.wait_for_transfers()
        super().reset()

    def wait_for_transfers(self) -> None:
        """Waits until every job has run, and handles none of them. Rules: tiers.background."""
        for entries in self.queues.values():
            for entry in entries:
                for job in entry.jobs:
                    job.result()

    def queue_lengths(self) -> dict[str, int]:
        """Counts, for each queue, the leading entries whose jobs are done on this rank. Rules: tiers.events."""
        names = ["writes", "loads", *(self._prefetch_rule.queues if self.config.storage else ())]
        return {
            name: len(list(takewhile(lambda entry: all(job.done() for job in entry.jobs), self.queues[name])))
            for name in names
        }

    def check_hicache_events(self) -> None:
        """Handles the entries that every rank has finished, queue by queue. Each gives back the locks that it held.

        Rules: tiers.events, tiers.no-lock-at-rest.
        """
        for name, length in self._ranks.minimum(self.queue_lengths()).items():
            for _ in range(length):
                self._handle(self.queues[name].pop(0))

    def _prepare_backup(self, lengths: Mapping[str, int]) -> bool:
        """Evicts to make room. If there is some, it waits for any load that is still filling the request's prefix."""
        if self.host_room_for(lengths[KV]) < lengths[KV]:
            return False
        self.wait_until(self.host_pool_group.layer_num - 1)
        return True


CLASSES = {"cache.tiered": TieredCache, "cache.tiered_sidecars": TieredCache}
