"""cache.radix: the prefix tree. Subclasses extend its steps for window slots, Mamba states and the host tier."""

import itertools
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from kvconform.contract.caches import (
    EvictParams,
    EvictResult,
    InsertParams,
    InsertResult,
    KVDemand,
    MatchPrefixParams,
    MatchResult,
    NodeInfo,
    RadixKey,
)
from kvconform.reference.caches import preconditions
from kvconform.reference.caches.base import Lock
from kvconform.reference.caches.node import Key, Node, eviction_rank
from kvconform.reference.caches.requests import TreeCache
from kvconform.reference.caches.rows import page_align_floor
from kvconform.reference.indices import as_list, as_tensor


@dataclass
class Freed:
    """What one eviction has freed so far."""

    slots: int = 0
    window_slots: int = 0
    states: int = 0


class RadixCache(TreeCache):
    """A tree of prefixes, in which each node owns the slots of its units.

    It keeps no sizes and no eviction queue. Each answer comes from a walk over the nodes, so none can be stale.
    """

    node_type = Node

    def reset(self) -> None:
        """Forgets every node and lock, and frees nothing. Rules: cache.reset."""
        super().reset()
        self._stamps = itertools.count(1)
        self.root = self.node_type(None, (None, None), 0, [], [], priority=-sys.maxsize, created=0, used=0)

    def nodes(self) -> list[Node]:
        """Lists every node but the root, each after its parent."""
        nodes = list(self.root.children)
        for node in nodes:
            nodes += node.children
        return nodes

    def evictable_size(self) -> int:
        """Counts the slots of the unlocked nodes. Rules: cache.sizes."""
        return sum(len(node.slots) for node in self.nodes() if node.locks == 0)

    def protected_size(self) -> int:
        """Counts the slots of the locked nodes. Rules: cache.sizes."""
        return sum(len(node.slots) for node in self.nodes() if node.locks > 0)

    def describe_nodes(self) -> list[NodeInfo]:
        """Gives a copy of what each node holds. Rules: cache.one-owner."""
        return [self._describe(node) for node in self.nodes()]

    def path_device_indices(self, node: Node) -> Tensor:
        """Gives the slots from the root to the node's end, and changes nothing. Rules: cache.path."""
        return as_tensor(slot for each in reversed(node.path_to_root()) for slot in each.slots)

    def _describe(self, node: Node) -> NodeInfo:
        return NodeInfo(node.start, list(node.slots), node.locks)

    # The walk

    def _read_key(self, key: RadixKey) -> Key:
        tokens = list(key.token_ids)
        preconditions.key_tokens(tokens)
        units: list[Hashable] = [*itertools.pairwise(tokens)] if self.config.is_eagle else [*tokens]
        return Key((key.extra_key, key.cache_salt or None), units[: page_align_floor(len(units), self.page_size)])

    def overlaps(self, key: Key, start: Node) -> Iterator[tuple[Node, int]]:
        """Yields the nodes below `start` that the key enters, each with the length that it shares. It changes nothing.

        Rules: cache.right-prefix.
        """
        node, at, page = start, 0, self.page_size
        while True:
            for child in node.children:
                if child.namespace == key.namespace and child.units[:page] == key.units[at : at + page]:
                    break
            else:
                return
            length, shared = len(child.units), 0
            while shared < length and child.units[shared : shared + page] == key.units[at : at + page]:
                shared, at = shared + page, at + page
            yield child, shared
            if shared < length:
                return
            node = child

    def _walk(self, key: Key, start: Node) -> Iterator[Node]:
        """Yields the nodes that the key enters, top down.

        If the key leaves the last one midway, that node is split, and its upper half is yielded.
        """
        for node, shared in self.overlaps(key, start):
            yield node if shared == len(node.units) else self.split(node, shared)

    def split(self, lower: Node, length: int) -> Node:
        """Splits a node after `length` units, and gives the new upper half.

        That half copies the lock and hit counts, the priority and the `created` stamp. Both halves count as used.

        Rules: cache.memory.
        """
        assert lower.parent is not None
        upper = replace(
            lower, units=lower.units[:length], slots=lower.slots[:length], children=[lower], state=None, state_locks=0
        )
        siblings = lower.parent.children
        siblings[siblings.index(lower)] = upper
        lower.parent, lower.start = upper, upper.end
        lower.units, lower.slots = lower.units[length:], lower.slots[length:]
        upper.born = upper.used = next(self._stamps)
        lower.used = next(self._stamps)
        return upper

    # Matching

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        """Gives the slots of the longest usable prefix, and stamps its nodes as used. Rules: cache.match."""
        path = list(self._walk(self._read_key(params.key), self.root))
        best = self._deepest_usable(path)
        stamp = next(self._stamps)
        for node in best.path_to_root():
            node.used = stamp
        self._note_use(best)
        return MatchResult(self._slots_down_to(best), best, best, best, full_kv_hit_length=path[-1].end if path else 0)

    def _deepest_usable(self, path: list[Node]) -> Node:
        """Gives the node of the path at which a match ends. In a plain tree every node is usable."""
        return path[-1] if path else self.root

    def _note_use(self, node: Node) -> None:
        """Is called with the node at which a match or an insert ended. A subclass updates its own orders here."""

    # Insertion

    def insert(self, params: InsertParams) -> InsertResult:
        """Walks the prefix that the tree has already, and adds the rest of the row as a leaf. Rules: cache.insert."""
        key = self._read_key(params.key)
        row = as_list(params.value)[: len(key.units)]
        self.check_insert(key, row, params)
        self.root.priority = max(self.root.priority, params.priority)
        last = self.root
        for last in self._walk(key, self.root):
            last.used = next(self._stamps)
            last.priority = max(last.priority, params.priority)
            self._insert_over(last, row, params)
            self._count_hit(last, params)
        prefix_len = last.end
        if prefix_len < len(row):
            rest = Key(key.namespace, key.units[prefix_len:])
            last = self._add_leaf(last, rest, row[prefix_len:], params.priority)
            self._prepare_new_leaf(last, params)
            self._count_hit(last, params)
        self._note_use(last)
        return InsertResult(prefix_len, last)

    def _insert_over(self, node: Node, row: list[int], params: InsertParams) -> None:
        """Frees the caller's slots for the positions of a node, as the node keeps its own.

        Rules: cache.insert, cache.free-order.
        """
        if duplicates := row[max(node.start, params.prev_prefix_len) : node.end]:
            if self.config.duplicate_rule == "sorted":
                self.token_to_kv_pool_allocator.free(as_tensor(duplicates))
            else:
                self.token_to_kv_pool_allocator.free_segment(as_tensor(duplicates), start_pos=0)

    def _count_hit(self, node: Node, params: InsertParams) -> None:
        node.hits += self._is_hit(node, params)

    def _is_hit(self, node: Node, params: InsertParams) -> bool:
        return node.end > params.inserted_len if self.config.hit_rule == "once" else not params.chunked

    def _add_leaf(self, parent: Node, key: Key, slots: list[int], priority: int) -> Node:
        stamp = next(self._stamps)
        leaf = self.node_type(parent, key.namespace, parent.end, key.units, slots, priority, created=stamp, used=stamp)
        leaf.born = stamp
        parent.children.append(leaf)
        for node in leaf.path_to_root():
            node.longest_key = max(node.longest_key, leaf.end)
        return leaf

    def _prepare_new_leaf(self, leaf: Node, params: InsertParams) -> None:
        """Is called with the leaf that an insert has added, before its first hit is counted."""

    def check_insert(self, key: Key, row: list[int], params: InsertParams) -> None:
        """Raises IllegalCallError unless the insert is legal. Each kind of tree names its precondition here."""
        preconditions.insert(self, key, row, params)

    # Locks

    def inc_lock_ref(self, node: Node) -> Lock:
        """Locks the node and every ancestor. Rules: cache.lock."""
        preconditions.in_tree(self, node)
        for each in node.path_to_root():
            each.locks += 1
        return super().inc_lock_ref(node)

    def dec_lock_ref(self, node: Node, params: Lock, skip_swa: bool = False) -> None:
        """Releases one lock on the node and on every ancestor. Rules: cache.lock."""
        super().dec_lock_ref(node, params, skip_swa)
        for each in node.path_to_root():
            each.locks -= 1

    # Eviction

    def evict(self, params: EvictParams) -> EvictResult:
        """Evicts until these amounts are freed, or nothing evictable is left. Rules: cache.evict."""
        return self._evict(params, has_room=lambda side: False)

    def evict_for_alloc(self, params: EvictParams | KVDemand) -> EvictResult:
        """Evicts as `evict` does, but also stops once the allocator has that much more room.

        For a demand, the amounts are what each side lacks of it.

        Rules: cache.evict.
        """
        before, lacking = self._available_sizes(), EvictParams(*params)
        if isinstance(params, KVDemand):
            preconditions.evict(lacking)
            lacking = EvictParams(*(max(amount - free, 0) for amount, free in zip(params, before, strict=True)))
        return self._evict(lacking, has_room=lambda side: self._available_sizes()[side] >= before[side] + lacking[side])

    def _available_sizes(self) -> tuple[int, int, int]:
        """Counts the free slots, window slots and states. These are the three *sides*, in EvictParams' order."""
        return self.token_to_kv_pool_allocator.available_size(), 0, 0

    def _evict(self, params: EvictParams, has_room: Callable[[int], bool]) -> EvictResult:
        """Evicts leaves, then window slots, then states, one victim at a time. Rules: cache.evicts-enough."""
        preconditions.evict(params)
        freed = Freed()
        while freed.slots < params.num_tokens and not has_room(0) and self._evict_leaf(freed):
            pass
        while freed.window_slots < params.swa_num_tokens and not has_room(1) and self._evict_window(freed):
            pass
        while freed.states < params.mamba_num and not has_room(2) and self._evict_state(freed):
            pass
        return EvictResult(freed.slots, freed.window_slots, freed.states)

    def _evict_leaf(self, freed: Freed) -> bool:
        """Evicts the unlocked leaf of the lowest rank, and says whether there was one. Rules: cache.evict."""
        candidates = [node for node in self.nodes() if self._is_evictable_leaf(node)]
        if candidates:
            self._remove(min(candidates, key=partial(eviction_rank, self.config)), freed)
        return bool(candidates)

    def _evict_window(self, freed: Freed) -> bool:
        """Evicts one node's window slots, and says whether there were any. A plain tree has none."""
        return False

    def _evict_state(self, freed: Freed) -> bool:
        """Evicts one Mamba state, and says whether there was one. A plain tree has none."""
        return False

    def _is_evictable_leaf(self, node: Node) -> bool:
        """Says whether the node may be evicted whole. Rules: cache.locked-stays."""
        return node.locks == 0 and not node.children

    def _remove(self, leaf: Node, freed: Freed) -> None:
        self._free_node(leaf, freed)
        freed.slots += len(leaf.slots)
        self._detach(leaf)

    def _free_node(self, node: Node, freed: Freed) -> None:
        if self.config.node_free_rule == "row_order":
            self.token_to_kv_pool_allocator.free_segment(as_tensor(node.slots), start_pos=0)
        else:
            self.token_to_kv_pool_allocator.free(as_tensor(node.slots))

    def _detach(self, leaf: Node) -> None:
        assert leaf.parent is not None
        leaf.parent.children.remove(leaf)


CLASSES = {"cache.radix": RadixCache}
