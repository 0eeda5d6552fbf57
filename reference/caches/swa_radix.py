"""cache.swa_radix: a node is *live* if its slots have window slots, and otherwise a *tombstone*."""

from collections.abc import Callable
from typing import Any

from kvconform.contract.caches import InsertParams, NodeInfo
from kvconform.contract.caches.configs import SwaRadixConfig
from kvconform.reference.caches.base import Lock
from kvconform.reference.caches.node import Key, Node
from kvconform.reference.caches.radix import RadixCache, Tally
from kvconform.reference.caches.rows import is_unified
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.preconditions import require


class SwaRadixCache(RadixCache):
    def __init__(self, config: SwaRadixConfig, create: Callable[..., Any], **parts: Any) -> None:
        super().__init__(config, create, **parts)
        self.window = config.sliding_window_size

    def reset(self) -> None:
        super().reset()
        self.live: list[Node] = []
        """The window order, from oldest to newest. The eviction policy plays no part in it."""

    def _make_newest(self, node: Node) -> None:
        self.live = [*(each for each in self.live if each is not node), node]

    def swa_evictable_size(self) -> int:
        return sum(len(node.slots) for node in self.live if node.swa_locks == 0)

    def swa_protected_size(self) -> int:
        return sum(len(node.slots) for node in self.live if node.swa_locks > 0)

    def _describe(self, node: Node) -> NodeInfo:
        peers = self._peers(node.slots) if node in self.live else None
        return super()._describe(node)._replace(swa_slots=peers, swa_locks=node.swa_locks)

    def _peers(self, slots: list[int]) -> list[int]:
        return as_list(self.token_to_kv_pool_allocator.translate_loc_from_full_to_swa(as_tensor(slots)))

    def _split(self, lower: Node, length: int) -> Node:
        upper = super()._split(lower, length)
        if lower in self.live:
            self._make_newest(upper)
            self._make_newest(lower)
        return upper

    def _best(self, path: list[Node]) -> Node:
        """The deepest node with a whole window, or with all of a shorter prefix, in live nodes."""
        best, live_from = self.root, 0
        for node in path:
            if node not in self.live:
                live_from = node.end
            elif live_from == 0 or node.end - live_from >= self.window:
                best = node
        return best

    def _renew(self, node: Node) -> None:
        for each in reversed(node.upward()):
            if each in self.live and node.end - each.end < self.window + self.page_size:
                self._make_newest(each)

    # Insertion

    def _absorb(self, node: Node, row: list[int], params: InsertParams) -> None:
        """The caller's own window slots start at `cut`. A tombstone takes those that it can use."""
        cut = max(params.prev_prefix_len, params.swa_evicted_seqlen)
        if node in self.live or node.end <= cut:
            super()._absorb(node, row, params)
            return
        still_dead = self._split(node, cut - node.start) if node.start < cut else None
        self._revive(node, row[node.start : node.end])
        if still_dead is not None:
            super()._absorb(still_dead, row, params)

    def _revive(self, node: Node, slots: list[int]) -> None:
        allocator, old, new = self.token_to_kv_pool_allocator, as_tensor(node.slots), as_tensor(slots)
        if node.locks == 0:
            allocator.free_full(old)
            node.slots = slots
        elif is_unified(allocator):
            allocator.transfer_swa_pages(old, new)
            allocator.free(new)
        else:  # The rows of running requests name the old slots, so those must stay.
            allocator.set_full_to_swa_mapping(old, allocator.translate_loc_from_full_to_swa(new))
            allocator.clear_full_to_swa_mapping(new)
            allocator.free_full(new)
        self._make_newest(node)

    def _adopt(self, leaf: Node, params: InsertParams) -> None:
        """The last window gets a node of its own, so that a lock on the leaf holds no more than it needs."""
        if leaf.end <= params.swa_evicted_seqlen:
            return
        if leaf.start < params.swa_evicted_seqlen:
            self._split(leaf, params.swa_evicted_seqlen - leaf.start)
        whole_pages = self.window + -self.window % self.page_size
        if len(leaf.units) > whole_pages:
            self._make_newest(self._split(leaf, len(leaf.units) - whole_pages))
        self._make_newest(leaf)

    def _check_insert(self, key: Key, row: list[int], params: InsertParams) -> None:
        super()._check_insert(key, row, params)
        prev, evicted = params.prev_prefix_len, params.swa_evicted_seqlen
        require(
            evicted >= 0 and evicted % self.page_size == 0,
            f"swa_evicted_seqlen {evicted} is not a whole number of pages",
        )
        for position, peer in enumerate(self._peers(row[prev:]), prev):
            require(
                (peer == 0) == (position < evicted),
                f"position {position} has {'a' if peer else 'no'} window slot, but swa_evicted_seqlen is {evicted}",
            )

    # Locks

    def inc_lock_ref(self, node: Node) -> Lock:
        lock = super().inc_lock_ref(node)
        for each in node.upward():
            if each in self.live and sum(map(len, lock.window)) < self.window:
                each.swa_locks += 1
                lock.window.append(range(each.start, each.end))
        return lock

    def dec_swa_lock_only(self, node: Node, swa_uuid_for_lock: Lock) -> None:
        self._require_held(node, swa_uuid_for_lock)
        require(not swa_uuid_for_lock.window_released, "the window part of this lock is released already")
        self._unlock_window(swa_uuid_for_lock)

    def dec_lock_ref(self, node: Node, params: Lock, skip_swa: bool = False) -> None:
        super().dec_lock_ref(node, params, skip_swa)
        if not skip_swa:
            self._unlock_window(params)

    def _unlock_window(self, lock: Lock) -> None:
        for node in lock.node.upward():
            if any(node.start in positions for positions in lock.window):
                node.swa_locks -= 1
        lock.window_released = True

    # Eviction

    def _room(self) -> tuple[int, int, int]:
        allocator = self.token_to_kv_pool_allocator
        return allocator.full_available_size(), allocator.swa_available_size(), 0

    def _evict_window(self, freed: Tally) -> bool:
        victim = next((node for node in self.live if node.swa_locks == 0), None)
        if victim is None:
            return False
        if self._is_candidate(victim):
            self._remove(victim, freed)
        else:
            self._bury(victim, freed)
        return True

    def _free_node(self, node: Node, freed: Tally) -> None:
        if node in self.live:
            self._bury(node, freed)
        self.token_to_kv_pool_allocator.free_full(as_tensor(node.slots))

    def _bury(self, node: Node, freed: Tally) -> None:
        self.token_to_kv_pool_allocator.free_swa(as_tensor(node.slots))
        self.live.remove(node)
        freed.window_slots += len(node.slots)
