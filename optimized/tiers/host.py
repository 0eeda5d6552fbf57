"""The part of the tiered cache that moves nodes between the device and the host pool, and evicts from either."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from kvconform.contract.caches import EvictParams, EvictResult, InsertParams, InsertResult
from kvconform.contract.pools.host import HostPool
from kvconform.contract.tiers import Background, InitLoadBackParams, Job, Ranks
from kvconform.contract.tiers.group import KV
from kvconform.optimized.caches.base import Lock
from kvconform.optimized.checks import check
from kvconform.optimized.tiers.group import HostPoolGroup
from kvconform.optimized.tiers.threads import LayerCounter, Queue
from kvconform.optimized.tiers.tree import HostPages, TierNode, TierTree

_LOAD_THRESHOLD = 10


class HostTier(TierTree):
    host_pool: HostPool
    host_pool_group: HostPoolGroup
    _background: Background
    _ranks: Ranks
    _queues: Mapping[str, Queue]
    _layers: LayerCounter
    _write_threshold: int

    def _agree(self, **value: int) -> int:
        """Gives the minimum of one named value over the ranks."""
        (agreed,) = self._ranks.minimum(value).values()
        return agreed

    def _host_room(self) -> int:
        """Agrees on the free host slots. Ranks with equal trees free equal amounts, so this covers an eviction too."""
        return self._agree(host_room=self.host_pool.available_size())

    def _alloc_host(self, num_slots: int) -> HostPages:
        slots = self.host_pool.alloc(num_slots)
        assert slots is not None
        return slots.numpy()[:: self.page_size].copy()

    def _insert_over(self, node: Any, params: InsertParams) -> None:
        if node.on_device:
            super()._insert_over(node, params)
        else:
            self._set_pages(node, self._pages(params.value, node.start, node.end))
            self._update_settled(node)

    def insert(self, params: InsertParams) -> InsertResult:
        self._writes_of_insert = 0
        inserted = super().insert(params)
        if self._writes_of_insert > 1 and self.config.write_rule == "one_entry":
            self._queues["writes"].join_last(self._writes_of_insert)
        return inserted

    def _count_hit(self, node: Any, params: InsertParams) -> None:
        counted = not self._write_back and self._is_hit(node, params)
        node.hits += counted
        self._changed(node)
        if counted and node.hits >= self._write_threshold:
            self._write_through(node)

    def _write_through(self, node: Any) -> None:
        """Copies the node to the host, after its ancestors.

        The search for those stops at the first with a host copy.
        """
        missing = []
        while node.parent is not None and node.host_pages is None:
            missing.append(node)
            node = node.parent
        while missing and (job := self._start_write(node := missing.pop())):
            self._writes_of_insert += 1
            self._queues["writes"].put(job, partial(self._written, node, node.start, self.inc_lock_ref(node)))

    def _start_write(self, node: TierNode) -> Job[None] | None:
        length = node.end - node.start
        if (short := length - self._host_room()) > 0 and self.evict_host(short) < short:
            return None
        node.host_pages, node.writing = self._alloc_host(length), True
        slots = {KV: self._host_slots(node.host_pages)}, {KV: self._slots([node])}
        return self._background.submit("writes", partial(self.host_pool_group.backup, *slots))

    def _written(self, node: TierNode, start: int, lock: Lock | None) -> None:
        if lock is not None:
            self.dec_lock_ref(node, lock)
        for piece in node.back_to(start):
            piece.writing = False
            self._update_settled(piece)

    def _evict(self, amounts: EvictParams, enough_room: list[int] | None) -> EvictResult:
        self._passed_over: set[TierNode] = set()
        try:
            return super()._evict(amounts, enough_room)
        finally:
            while self._passed_over:
                self._changed(self._passed_over.pop())

    def _evict_leaf(self, freed: list[int]) -> bool:
        victim: Any = self._pop_leaf()
        if victim is None or victim in self._passed_over:  # A change below it has put it back on the heap.
            return victim is not None
        if victim.host_pages is None and self._write_back and (job := self._start_write(victim)):
            job.result()
            self._written(victim, victim.start, None)
        if victim.host_pages is not None:
            self._free_node(victim, freed)
            freed[0] += victim.end - victim.start
            self._set_pages(victim, self._no_slots)
        elif victim.children:  # The failed write has emptied the host, but for what a host lock holds.
            self._passed_over.add(victim)
        else:
            self._remove(victim, freed)
        return True

    def evict_host(self, num_tokens: int) -> int:
        check(num_tokens >= 0, "the amount to evict is negative")
        freed = 0
        while freed < num_tokens and isinstance(node := self._on_both_tiers.pop(), TierNode):
            freed += self._free_host(node) if node.on_device else 0
            self._relist(node, False)
        while freed < num_tokens and (node := self._host_leaves.pop()):
            freed += self._free_host(node)
            self._detach(node)
        return freed

    def _free_host(self, node: Any) -> int:
        if node.backup is not None:  # It was split off a node whose backup may still be reading these pages.
            node.backup.result()
        pages, node.host_pages, node.backup = node.host_pages, None, None
        return self.host_pool.free(self._host_slots(pages))

    def init_load_back(self, params: InitLoadBackParams) -> tuple[Tensor, TierNode]:
        deepest: TierNode = params.best_match_node
        self._check_attached(deepest)
        last = self._last_on_device(deepest)
        if deepest.end - last.end < _LOAD_THRESHOLD:
            return self._no_slots, last
        unlock_host = self._host_lock(deepest)
        if not self._make_device_room(deepest.end - last.end, last):
            unlock_host()
            return self._no_slots, last

        slots = self.token_to_kv_pool_allocator.alloc(deepest.end - last.end).long()
        nodes: list[Any] = deepest.back_to(last.end)[::-1]
        for node in nodes:
            node.loading = True
            self._set_pages(node, self._pages(slots, node.start - last.end, node.end - last.end))
        group, sources = self.host_pool_group, self._host_slots(np.concatenate([node.host_pages for node in nodes]))
        load = partial(group.load_layer, {KV: sources}, {KV: slots})
        jobs = [self._background.submit("loads", partial(load, at)) for at in range(group.layer_num)]
        self._layers.loads += (jobs,)
        loaded = partial(self._loaded, deepest, last.end, self.inc_lock_ref(deepest), unlock_host, jobs)
        self._queues["loads"].put(jobs[-1], loaded)
        return slots.clone(), deepest

    def _make_device_room(self, length: int, kept: TierNode) -> bool:
        before = self._room(0)
        if (short := length - self._agree(device_room=before)) > 0:
            lock = self.inc_lock_ref(kept)
            self.evict_for_alloc(EvictParams(short))
            self.dec_lock_ref(kept, lock)
        return self._room(0) >= before + short

    def _loaded(
        self, deepest: TierNode, start: int, lock: Lock, unlock_host: Callable[[], None], jobs: list[Job[None]]
    ) -> None:
        for job in jobs:  # Any layer may have failed.
            job.result()
        self._layers.loads = self._layers.loads[1:]
        self.dec_lock_ref(deepest, lock)
        unlock_host()
        for node in deepest.back_to(start):
            node.loading = False
            self._update_settled(node)
