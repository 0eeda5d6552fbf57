"""cache.radix: the tree. The window and the Mamba states extend its steps in subclasses."""

import itertools
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace

from kvconform.contract.caches import (
    EvictParams,
    EvictResult,
    InsertParams,
    InsertResult,
    MatchPrefixParams,
    MatchResult,
    NodeInfo,
    RadixKey,
)
from kvconform.reference.allocators.base import Allocator
from kvconform.reference.caches.base import Lock
from kvconform.reference.caches.node import RANKS, Key, Node
from kvconform.reference.caches.requests import TreeCache
from kvconform.reference.caches.rows import page_align_floor
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.preconditions import require, require_distinct, require_within


@dataclass
class Tally:
    """What one eviction has freed so far."""

    slots: int = 0
    window_slots: int = 0
    states: int = 0


class RadixCache(TreeCache):
    node_type = Node

    def reset(self) -> None:
        super().reset()
        self._stamps = itertools.count(1)
        self.root = self.node_type(None, (None, None), 0, [], [], priority=-sys.maxsize, created=0, used=0)

    def nodes(self) -> list[Node]:
        """All but the root, each after its parent."""
        nodes = list(self.root.children)
        for node in nodes:
            nodes += node.children
        return nodes

    def evictable_size(self) -> int:
        return sum(len(node.slots) for node in self.nodes() if node.locks == 0)

    def protected_size(self) -> int:
        return sum(len(node.slots) for node in self.nodes() if node.locks > 0)

    def describe_nodes(self) -> list[NodeInfo]:
        return [self._describe(node) for node in self.nodes()]

    def _describe(self, node: Node) -> NodeInfo:
        return NodeInfo(node.start, list(node.slots), node.locks)

    # The walk

    def _read_key(self, key: RadixKey) -> Key:
        tokens = list(key.token_ids)
        require_within([min(tokens, default=0), max(tokens, default=0)], -(2**63), 2**63 - 1, "token")
        units: list[Hashable] = [*itertools.pairwise(tokens)] if self.config.is_eagle else [*tokens]
        return Key((key.extra_key, key.cache_salt or None), units[: page_align_floor(len(units), self.page_size)])

    def _overlaps(self, key: Key, start: Node) -> Iterator[tuple[Node, int]]:
        """The nodes below `start` that the key enters, each with the length that it shares. This changes nothing."""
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
        """The same nodes, top down. If the last shares only a part, it is split, and its upper half is given."""
        for node, shared in self._overlaps(key, start):
            yield node if shared == len(node.units) else self._split(node, shared)

    def _split(self, lower: Node, length: int) -> Node:
        """Gives the new upper half. It copies the counts, the priority and the `created` stamp."""
        assert lower.parent is not None
        upper = replace(
            lower, units=lower.units[:length], slots=lower.slots[:length], children=[lower], state=None, state_locks=0
        )
        siblings = lower.parent.children
        siblings[siblings.index(lower)] = upper
        lower.parent, lower.start = upper, upper.end
        lower.units, lower.slots = lower.units[length:], lower.slots[length:]
        upper.used, lower.used = next(self._stamps), next(self._stamps)
        return upper

    # Matching

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        path = list(self._walk(self._read_key(params.key), self.root))
        best = self._best(path)
        stamp = next(self._stamps)
        for node in best.upward():
            node.used = stamp
        self._renew(best)
        return MatchResult(self._slots_down_to(best), best, best, best, full_kv_hit_length=path[-1].end if path else 0)

    def _best(self, path: list[Node]) -> Node:
        return path[-1] if path else self.root

    def _renew(self, node: Node) -> None:
        """A match or an insert has ended at this node."""

    # Insertion

    def insert(self, params: InsertParams) -> InsertResult:
        key = self._read_key(params.key)
        row = as_list(params.value)[: len(key.units)]
        self._check_insert(key, row, params)
        self.root.priority = max(self.root.priority, params.priority)
        last = self.root
        for last in self._walk(key, self.root):
            last.used = next(self._stamps)
            last.priority = max(last.priority, params.priority)
            self._absorb(last, row, params)
            self._count_hit(last, params)
        prefix_len = last.end
        if prefix_len < len(row):
            rest = Key(key.namespace, key.units[prefix_len:])
            last = self._add_leaf(last, rest, row[prefix_len:], params.priority)
            self._adopt(last, params)
            self._count_hit(last, params)
        self._renew(last)
        return InsertResult(prefix_len, last)

    def _absorb(self, node: Node, row: list[int], params: InsertParams) -> None:
        """The node keeps its slots, so the caller's own for the same positions are duplicates."""
        if duplicates := row[max(node.start, params.prev_prefix_len) : node.end]:
            self.token_to_kv_pool_allocator.free_segment(as_tensor(duplicates), start_pos=0)

    def _count_hit(self, node: Node, params: InsertParams) -> None:
        if not params.chunked:
            node.hits += 1

    def _add_leaf(self, parent: Node, key: Key, slots: list[int], priority: int) -> Node:
        stamp = next(self._stamps)
        leaf = self.node_type(parent, key.namespace, parent.end, key.units, slots, priority, created=stamp, used=stamp)
        parent.children.append(leaf)
        return leaf

    def _adopt(self, leaf: Node, params: InsertParams) -> None:
        """An insert has added this leaf, which has no hit yet."""

    def _check_insert(self, key: Key, row: list[int], params: InsertParams) -> None:
        page, prev = self.page_size, params.prev_prefix_len
        require(len(row) == len(key.units), f"value has {len(row)} slots for a key of {len(key.units)} units")
        require(prev >= 0 and prev % page == 0, f"prev_prefix_len {prev} is not a whole number of pages")
        locked = [slot for node, shared in self._overlaps(key, self.root) if node.locks for slot in node.slots[:shared]]
        require(row[:prev] == locked[:prev], f"the first {prev} slots are not those of a locked match")

        own = row[prev:]
        for at in range(0, len(own), page):
            first = page_align_floor(own[at], page)
            require(own[at : at + page] == [*range(first, first + page)], f"slot {own[at]} does not start a whole page")
        firsts = own[::page]
        require_distinct(firsts, "slot")
        in_tree = set(firsts).intersection(itertools.chain.from_iterable(node.slots[::page] for node in self.nodes()))
        require(not in_tree, f"slot {min(in_tree, default=0)} is in the tree already")
        if isinstance(self.token_to_kv_pool_allocator, Allocator):
            self.token_to_kv_pool_allocator.check_free(firsts)

    # Locks

    def inc_lock_ref(self, node: Node) -> Lock:
        require(node is self.root or node in self.nodes(), "the node is no longer in the tree")
        for each in node.upward():
            each.locks += 1
        return super().inc_lock_ref(node)

    def dec_lock_ref(self, node: Node, params: Lock, skip_swa: bool = False) -> None:
        super().dec_lock_ref(node, params, skip_swa)
        for each in node.upward():
            each.locks -= 1

    # Eviction

    def evict(self, params: EvictParams) -> EvictResult:
        return self._evict(params, has_room=lambda side: False)

    def evict_for_alloc(self, params: EvictParams) -> EvictResult:
        before = self._room()
        return self._evict(params, has_room=lambda side: self._room()[side] >= before[side] + params[side])

    def _room(self) -> tuple[int, int, int]:
        """Free slots, window slots and states: the three *sides*, in the order of EvictParams."""
        return self.token_to_kv_pool_allocator.available_size(), 0, 0

    def _evict(self, params: EvictParams, has_room: Callable[[int], bool]) -> EvictResult:
        require(min(params) >= 0, f"an amount to evict is negative: {min(params)}")
        freed = Tally()
        while freed.slots < params.num_tokens and not has_room(0) and self._evict_leaf(freed):
            pass
        while freed.window_slots < params.swa_num_tokens and not has_room(1) and self._evict_window(freed):
            pass
        while freed.states < params.mamba_num and not has_room(2) and self._evict_state(freed):
            pass
        return EvictResult(freed.slots, freed.window_slots, freed.states)

    def _evict_leaf(self, freed: Tally) -> bool:
        """Like the two below, it takes one victim, and says whether there was one."""
        candidates = [node for node in self.nodes() if self._is_candidate(node)]
        if candidates:
            self._remove(min(candidates, key=RANKS[self.config.eviction_policy]), freed)
        return bool(candidates)

    def _evict_window(self, freed: Tally) -> bool:
        return False

    def _evict_state(self, freed: Tally) -> bool:
        return False

    def _is_candidate(self, node: Node) -> bool:
        return node.locks == 0 and not node.children

    def _remove(self, leaf: Node, freed: Tally) -> None:
        self._free_node(leaf, freed)
        freed.slots += len(leaf.slots)
        self._detach(leaf)

    def _free_node(self, node: Node, freed: Tally) -> None:
        self.token_to_kv_pool_allocator.free(as_tensor(node.slots))

    def _detach(self, leaf: Node) -> None:
        assert leaf.parent is not None
        leaf.parent.children.remove(leaf)
