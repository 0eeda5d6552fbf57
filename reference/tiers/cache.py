"""cache.tiered: its parts, and the queues through which the tree learns of background work."""

import time
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from kvconform.contract.pools.host import HostPool
from kvconform.contract.tiers import GROUP_TIMEOUT, Background, Ranks
from kvconform.contract.tiers.configs import TieredConfig, check_device_pool
from kvconform.contract.tiers.stores import PageStore, StoreConfig
from kvconform.reference.preconditions import require
from kvconform.reference.tiers.parts import AtOnce, GroupRanks, OneRank
from kvconform.reference.tiers.prefetch import Prefetching
from kvconform.reference.tiers.retraction import Retraction
from kvconform.reference.tiers.stores import MemoryStore


class TieredCache(Retraction, Prefetching):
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
    ) -> None:
        require(store is None or config.storage, "a store needs `storage` on in the config")
        require(store is None or model != "", "a store needs `model=`, or other models would read these pages")
        allocator = token_to_kv_pool_allocator
        if allocator is not None:
            check_device_pool(config.host_pool(), allocator.get_kvcache())
        self.host_pool = create(config.host_pool(), device_pool=allocator and allocator.get_kvcache())
        self._store, self._model = MemoryStore(StoreConfig()) if store is None else store, model
        self._hasher = create(config.page_hash())
        self._ranks = ranks or (OneRank() if group is None else GroupRanks(group, group_timeout))
        self._background, self._clock, self._queues = background or AtOnce(), clock, {}
        allocator = allocator or create(config.allocator(), kvcache=self.host_pool.device_pool)
        super().__init__(config, create, allocator, req_to_token_pool)
        self.host_pool.device_pool.register_layer_transfer_counter(self)

    def reset(self) -> None:
        self.wait_for_transfers()
        super().reset()
        self.host_pool.clear()

    def wait_for_transfers(self) -> None:
        for entries in self._queues.values():
            for entry in entries:
                for job in entry.jobs:
                    job.result()

    def queue_lengths(self) -> dict[str, int]:
        names = ["writes", "loads"]
        if self.config.storage:
            revokes = ["revokes"] if self.config.prefetch_rule == "slots_first" else []
            names += ["hits", *revokes, "reads", "backups", "releases"]
        return {
            name: len(list(takewhile(lambda entry: all(job.done() for job in entry.jobs), self._queues[name])))
            for name in names
        }

    def check_hicache_events(self) -> None:
        for name, length in self._ranks.minimum(self.queue_lengths()).items():
            for _ in range(length):
                self._handle(self._queues[name].pop(0))

    def _host_pools(self) -> list[HostPool]:
        return [self.host_pool]

    def _has_host_room(self, lengths: list[int]) -> bool:
        return self._host_room_for(lengths[0]) >= lengths[0]
