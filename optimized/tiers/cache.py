"""cache.tiered: how it is put together, and the poll that brings finished work into the tree."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from kvconform.contract.tiers import GROUP_TIMEOUT, Background, Ranks
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.contract.tiers.group import KV
from kvconform.contract.tiers.stores import PageStore, Scope, StoreConfig
from kvconform.optimized.checks import check
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.tiers.group import HostPoolGroup
from kvconform.optimized.tiers.prefetch import Prefetcher
from kvconform.optimized.tiers.ranks import Group
from kvconform.optimized.tiers.retraction import Retracting
from kvconform.optimized.tiers.stores import MemoryStore
from kvconform.optimized.tiers.threads import LayerCounter, Queue, Threads


class TieredCache(Retracting, Prefetcher):
    def __init__(
        self,
        config: TieredConfig,
        kernels: Kernels,
        device: torch.device,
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
        if store is not None:
            check(config.storage, "there is a store, but the config has `storage` off")
            check(model, "a store needs `model=`, the name that keeps its pages from other models")
        allocator, given = token_to_kv_pool_allocator, dict(device_pools or {})
        given |= {} if allocator is None else {KV: allocator.get_kvcache()}
        self.host_pool_group = HostPoolGroup(config.pool_entries(), kernels, device, create, given)
        self.host_pool = self.host_pool_group.get_pool(KV)
        allocator = allocator or create(config.allocator(), kvcache=self.host_pool.device_pool)
        self._ranks, self._background, self._clock = (
            ranks or Group(group, group_timeout),
            background or Threads(device),
            clock,
        )
        self._store = MemoryStore(StoreConfig(), kernels, device) if store is None else store
        self._scope = Scope(model, config.page_layout(self._ranks.size), self._ranks.rank)
        self._hasher = create(config.page_hash())
        hits = 3 if config.selective_rule == "three_hits" else 2
        self._write_threshold = hits if config.write_policy == "write_through_selective" else 1
        self._queues, self._layers = {}, LayerCounter()
        parts = {"token_to_kv_pool_allocator": allocator, "req_to_token_pool": req_to_token_pool}
        super().__init__(config, kernels, device, create, **parts)
        for pool in self.host_pool_group.device_pools.values():
            pool.register_layer_transfer_counter(self._layers)

    def reset(self) -> None:
        self.wait_for_transfers()
        super().reset()
        on_storage = ("hits", "revokes", "reads", "backups") if self._slots_first else ("hits", "reads", "backups")
        self._queues = {name: Queue() for name in ("writes", "loads", *(on_storage if self.config.storage else ()))}
        self._layers.loads = ()

    def wait_for_transfers(self) -> None:
        for queue in self._queues.values():
            queue.wait()

    def queue_lengths(self) -> dict[str, int]:
        lengths = {name: queue.poll() for name, queue in self._queues.items()}
        return lengths | {"releases": len(self._releases)} if self.config.storage else lengths

    def check_hicache_events(self) -> None:
        agreed = self._ranks.minimum(self.queue_lengths())
        for name, queue in self._queues.items():
            queue.handle(agreed[name])
        if count := agreed.get("releases"):
            self.host_pool.free(self._host_slots(np.array([self._releases.popleft() for _ in range(count)])))

    def _make_room_to_retract(self, lengths: Mapping[str, int]) -> bool:
        if self._reclaim_host(lengths[KV]) < lengths[KV]:
            return False
        self._layers.wait_until(self.host_pool_group.layer_num - 1)
        return True


CLASSES = {"cache.tiered": TieredCache, "cache.tiered_sidecars": TieredCache}
