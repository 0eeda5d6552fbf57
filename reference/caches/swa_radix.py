"""cache.swa_radix: a node is *live* if its slots have window slots, and otherwise a *tombstone*."""

from collections.abc import Callable
from typing import Any

from kvconform.contract.caches import InsertParams, NodeInfo
from kvconform.contract.caches.configs import SwaRadixConfig
from kvconform.reference.caches import preconditions
from kvconform.reference.caches.base import Lock
from kvconform.reference.caches.node import Key, Node
from kvconform.reference.caches.radix import Freed, RadixCache
from kvconform.reference.caches.rows import free_window, is_unified
from kvconform.reference.indices import as_list, as_tensor


class SwaRadixCache(RadixCache):
    """A tree for sliding-window models. A node can lose its window slots and stay in the tree as a tombstone."""

    def __init__(self, config: SwaRadixConfig, create: Callable[..., Any], **parts: Any) -> None:
        super().__init__(config, create, **parts)
        self.window = config.sliding_window_size

    def reset(self) -> None:
        """Forgets every node and lock, and frees nothing. Rules: cache.reset."""
        super().reset()
        self.live: list[Node] = []
        """The live nodes, in the order in which they lose their window slots. No eviction policy changes it."""

    def _make_newest(self, node: Node) -> None:
        self.live = [*(each for each in self.live if each is not node), node]

    def swa_evictable_size(self) -> int:
        """Counts the window slots that no lock holds. Rules: cache.sizes."""
        return sum(len(node.slots) for node in self.live if node.swa_locks == 0)

    def swa_protected_size(self) -> int:
        """Counts the window slots that a lock holds. Rules: cache.sizes."""
        return sum(len(node.slots) for node in self.live if node.swa_locks > 0)

    def _describe(self, node: Node) -> NodeInfo:
        peers = self.peers_of(node.slots) if node in self.live else None
        return super()._describe(node)._replace(swa_slots=peers, swa_locks=node.swa_locks)

    def peers_of(self, slots: list[int]) -> list[int]:
        """Gives the window slot of each full slot, or 0 if it has none."""
        return as_list(self.token_to_kv_pool_allocator.translate_loc_from_full_to_swa(as_tensor(slots)))

    def split(self, lower: Node, length: int) -> Node:
        """Splits the node. The halves of a live node, the upper one first, take its place or become the newest."""
        upper = super().split(lower, length)
        if lower in self.live and self.config.split_rule == "in_place":
            self.live.insert(self.live.index(lower), upper)
        elif lower in self.live:
            self._make_newest(upper)
            self._make_newest(lower)
        return upper

    def _deepest_usable(self, path: list[Node]) -> Node:
        """Gives the deepest node whose last window, or whole prefix if that is shorter, lies in live nodes.

        Rules: cache.match.
        """
        best, live_from = self.root, 0
        for node in path:
            if node not in self.live:
                live_from = node.end
            elif live_from == 0 or node.end - live_from >= self.window:
                best = node
        return best

    def _note_use(self, node: Node) -> None:
        """Makes the live nodes that end less than a window and a page before this node's end the newest, top down."""
        for each in reversed(node.path_to_root()):
            if each in self.live and node.end - each.end < self.window + self.page_size:
                self._make_newest(each)

    # Insertion

    def _insert_over(self, node: Node, row: list[int], params: InsertParams) -> None:
        """Frees the caller's duplicates, except that a tombstone becomes live where the caller has window slots.

        Rules: cache.insert.
        """
        cut = max(params.prev_prefix_len, params.swa_evicted_seqlen)
        if node in self.live or node.end <= cut:
            self._free_duplicates(node, row, params)
            return
        still_tombstone = self.split(node, cut - node.start) if node.start < cut else None
        self._make_live(node, row[node.start : node.end])
        if still_tombstone is not None:
            self._free_duplicates(still_tombstone, row, params)

    def _free_duplicates(self, node: Node, row: list[int], params: InsertParams) -> None:
        """In row order, the duplicates that have no window slots go first. Rules: cache.free-order."""
        if self.config.node_free_rule == "row_order":
            start = max(node.start, params.prev_prefix_len)
            self._free_full(row[start : min(node.end, params.swa_evicted_seqlen)])
            params = params._replace(prev_prefix_len=max(start, params.swa_evicted_seqlen))
        super()._insert_over(node, row, params)

    def _free_full(self, slots: list[int]) -> None:
        if self.config.node_free_rule == "row_order":
            self.token_to_kv_pool_allocator.free_full_segments([(as_tensor(slots), 0)])
        else:
            self.token_to_kv_pool_allocator.free_full(as_tensor(slots))

    def _make_live(self, node: Node, slots: list[int]) -> None:
        """Gives a tombstone the window slots of the caller's `slots`, and frees one of the two sets of full slots."""
        allocator, old, new = self.token_to_kv_pool_allocator, as_tensor(node.slots), as_tensor(slots)
        if node.locks == 0:
            self._free_full(node.slots)
            node.slots = slots
        elif is_unified(allocator):
            allocator.transfer_swa_pages(old, new)
            allocator.free(new)
        else:  # The rows of running requests name the old slots, so those must stay.
            allocator.set_full_to_swa_mapping(old, allocator.translate_loc_from_full_to_swa(new))
            allocator.clear_full_to_swa_mapping(new)
            self._free_full(slots)
        self._make_newest(node)

    def _prepare_new_leaf(self, leaf: Node, params: InsertParams) -> None:
        """Splits a new leaf into up to three nodes: a tombstone, a live node, and the last window.

        With the last window in a node of its own, a lock on the leaf holds no more window slots than it needs.
        """
        if leaf.end <= params.swa_evicted_seqlen:
            return
        if leaf.start < params.swa_evicted_seqlen:
            self.split(leaf, params.swa_evicted_seqlen - leaf.start)
        whole_pages = self.window + -self.window % self.page_size
        if len(leaf.units) > whole_pages:
            self._make_newest(self.split(leaf, len(leaf.units) - whole_pages))
        self._make_newest(leaf)

    def check_insert(self, key: Key, row: list[int], params: InsertParams) -> None:
        preconditions.swa_insert(self, key, row, params)

    # Locks

    def inc_lock_ref(self, node: Node) -> Lock:
        """Locks the node's path, and the window slots of as many nodes on it as cover a window.

        Tombstones count among those nodes only under the `lock_rule` "span".

        Rules: cache.lock.
        """
        lock = super().inc_lock_ref(node)
        for each in node.path_to_root():
            counts = each in self.live or self.config.lock_rule == "span"
            if counts and sum(map(len, lock.window)) < self.window:
                each.swa_locks += 1
                lock.window.append(range(each.start, each.end))
        return lock

    def dec_swa_lock_only(self, node: Node, swa_uuid_for_lock: Lock) -> None:
        """Releases the window part of a lock, and frees nothing. Rules: cache.lock."""
        preconditions.dec_swa_lock_only(self, node, swa_uuid_for_lock)
        self._unlock_window(swa_uuid_for_lock)

    def release_swa(self, lock: Lock) -> None:
        """Releases the window part of a lock, if it still has one. Rules: cache.lock."""
        if not lock.window_released:
            self.dec_swa_lock_only(lock.node, lock)

    def dec_lock_ref(self, node: Node, params: Lock, skip_swa: bool = False) -> None:
        """Releases a lock, with its window part unless that is released already. Rules: cache.lock."""
        super().dec_lock_ref(node, params, skip_swa)
        if not skip_swa:
            self._unlock_window(params)

    def _unlock_window(self, lock: Lock) -> None:
        """Releases the nodes that now lie at the locked positions. They may have been split since the lock."""
        for node in lock.node.path_to_root():
            if any(node.start in positions for positions in lock.window):
                node.swa_locks -= 1
        lock.window_released = True

    # Eviction

    def _available_sizes(self) -> tuple[int, int, int]:
        allocator = self.token_to_kv_pool_allocator
        return allocator.full_available_size(), allocator.swa_available_size(), 0

    def _evict_window(self, freed: Freed) -> bool:
        """Frees the oldest unlocked window slots, and their node too if it is an unlocked leaf. Rules: cache.evict."""
        victim = next((node for node in self.live if node.swa_locks == 0), None)
        if victim is None:
            return False
        if self._is_evictable_leaf(victim):
            self._remove(victim, freed)
        else:
            self._make_tombstone(victim, freed)
        return True

    def _free_node(self, node: Node, freed: Freed) -> None:
        if node in self.live:
            self._make_tombstone(node, freed)
        self._free_full(node.slots)

    def _make_tombstone(self, node: Node, freed: Freed) -> None:
        free_window(self.token_to_kv_pool_allocator, as_tensor(node.slots), self.config.node_free_rule)
        self.live.remove(node)
        freed.window_slots += len(node.slots)


CLASSES = {"cache.swa_radix": SwaRadixCache}
