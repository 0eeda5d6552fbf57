"""The host tier: copies to the host pool, eviction from both tiers, and loads back to the device."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from kvconform.contract.caches import EvictParams, InsertParams, InsertResult, MatchPrefixParams, MatchResult, NodeInfo
from kvconform.contract.pools.host import HostPool
from kvconform.contract.tiers import Background, InitLoadBackParams, Ranks, TieredNodeInfo
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.contract.tiers.group import KV
from kvconform.reference.caches.base import Lock
from kvconform.reference.caches.node import eviction_rank
from kvconform.reference.caches.radix import Freed, RadixCache
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.tiers import preconditions
from kvconform.reference.tiers.group import HostPoolGroup
from kvconform.reference.tiers.node import Entry, TieredNode, lineage

SHORTEST_LOAD = 10
SELECTIVE_RULES = {"two_hits": 2, "three_hits": 3}
"""Under `write_through_selective`, SGLang 0.5.19 copies a node at its second hit, and 0.5.0rc1 at its third."""


class HostTier(RadixCache):
    """The part of a tiered cache that moves nodes between the device and the host pool."""

    node_type = TieredNode
    config: TieredConfig
    root: TieredNode
    host_pool: HostPool
    """The KV's host pool. A sidecar uses its slots, so only this one is asked for room."""
    host_pool_group: HostPoolGroup
    _background: Background
    _ranks: Ranks

    def reset(self) -> None:
        """Forgets every node, lock and queue entry. Rules: tiers.reset."""
        super().reset()
        self.queues: dict[str, list[Entry]] = defaultdict(list)
        self._on_both_tiers: list[TieredNode] = []
        """Under write-back, the nodes whose host copy is evicted first, in the order in which they settled."""
        self._locked_for: dict[Lock, TieredNode] = {}
        """For each lock, the node that the caller named. The lock itself is on that node's device part."""

    def nodes(self) -> list[Any]:
        return super().nodes()

    def describe_nodes(self) -> list[NodeInfo]:
        """Gives a copy of what each node on the device holds. Rules: cache.one-owner."""
        return [node for node in super().describe_nodes() if node.slots]

    def describe_tiers(self) -> list[TieredNodeInfo]:
        """Gives a copy of what each node holds on each tier. Rules: tiers.host-one-owner."""
        return [
            TieredNodeInfo(
                node.start, [*node.slots] or None, node.locks, [*node.host_slots] or None, node.host_locks, node.stored
            )
            for node in self.nodes()
        ]

    def agree(self, name: str, value: int) -> int:
        """Gives the least value over the ranks. All that changes the tree and could differ between them comes here.

        Rules: tiers.ranks-agree.
        """
        return self._ranks.minimum({name: int(value)})[name]

    # The tree

    def split(self, lower: Any, length: int) -> Any:
        """Splits the node on both tiers. Its host locks stay with the lower half, or with both."""
        upper: Any = super().split(lower, length)
        upper.host_slots, lower.host_slots = lower.host_slots[:length], lower.host_slots[length:]
        upper.host_locks = lower.host_locks if self.config.host_lock_rule == "both_halves" else 0
        self._update_settled(upper)
        return upper

    def _deepest_on_device(self, node: TieredNode) -> TieredNode:
        """Gives this node if it is on the device, and otherwise its nearest ancestor that is."""
        return [self.root, *(each for each in lineage(node) if each.slots)][-1]

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        """Gives the slots of the prefix that is on the device, and says how much more is on the host.

        Rules: cache.match.
        """
        match = super().match_prefix(params)
        deepest, on_device = match.best_match_node, self._deepest_on_device(match.best_match_node)
        return match._replace(last_device_node=on_device, host_hit_length=deepest.end - on_device.end)

    def inc_lock_ref(self, node: Any) -> Lock:
        """Locks the part of the node's path that is on the device, or under "span" all of it. Rules: cache.lock."""
        preconditions.in_tree(self, node)
        lock = super().inc_lock_ref(node if self.config.lock_rule == "span" else self._deepest_on_device(node))
        self._locked_for[lock] = node
        return lock

    def dec_lock_ref(self, node: Any, params: Lock, skip_swa: bool = False) -> None:
        """Releases what the lock held, even if more of the path has been loaded since. Rules: cache.lock."""
        preconditions.dec_lock_ref(self._locked_for.get(params), node)
        super().dec_lock_ref(params.node, params, skip_swa)
        del self._locked_for[params]

    def unlock(self, lock: Lock) -> None:
        """Releases a lock on the node that it was asked for. Rules: cache.lock."""
        self.dec_lock_ref(self._locked_for.get(lock), lock)

    def _lock_on_host(self, node: TieredNode) -> Callable[[], None]:
        """Gives the function that releases the lock, from whichever pieces of the node have it by then."""
        start, shared = node.start, self.config.host_lock_rule == "both_halves"

        def release() -> None:
            for piece in lineage(node, start if shared else node.start):
                piece.host_locks -= 1

        node.host_locks += node is not self.root
        return release

    def _insert_over(self, node: Any, row: list[int], params: InsertParams) -> None:
        """Frees the caller's duplicates, except that a host-only node takes the caller's slots. Rules: tiers.write."""
        if node.slots:
            super()._insert_over(node, row, params)
        else:
            node.slots = row[node.start : node.end]
            self._update_settled(node)

    # Copies to the host

    def insert(self, params: InsertParams) -> InsertResult:
        """Under "one_entry", the copies that its hits start share an entry. Rules: cache.insert, tiers.write."""
        first = len(self.queues["writes"])
        inserted = super().insert(params)
        if self.config.write_rule == "one_entry" and (entries := self.queues["writes"][first:]):
            jobs = [job for entry in entries for job in entry.jobs]
            self.queues["writes"][first:] = [Entry(lambda: [entry.handle() for entry in entries], jobs)]
        return inserted

    def _count_hit(self, node: Any, params: InsertParams) -> None:
        """Counts a hit. At the policy's threshold it copies the node to the host, after its ancestors.

        Rules: tiers.write.
        """
        if not self._is_hit(node, params) or self.config.write_policy == "write_back":
            return
        node.hits += 1
        selective = self.config.write_policy == "write_through_selective"
        threshold = SELECTIVE_RULES[self.config.selective_rule or "two_hits"] if selective else 1
        if node.hits < threshold:
            return
        if node.host_slots:
            self._hit_on_host(node)
            return
        for each in lineage(node):
            if not each.host_slots:
                if not self._make_host_room(len(each.slots)):
                    return
                self.queues["writes"].append(self._write(each, self.inc_lock_ref(each)))

    def _make_host_room(self, num_slots: int) -> bool:
        """Evicts what the fullest rank's host pool lacks of so many slots, and says whether they now fit."""
        shortfall = num_slots - self.agree("host_room", self.host_pool.available_size())
        return shortfall <= 0 or self.evict_host(shortfall) >= shortfall

    def take_host_slots(self, num_slots: int) -> list[int]:
        """Allocates host slots for which the caller has made room."""
        slots = self.host_pool.alloc(num_slots)
        assert slots is not None
        return as_list(slots)

    def _write(self, node: TieredNode, lock: Lock | None) -> Entry:
        """Starts the copy of a node to the host, and gives the entry that releases `lock` once it is handled."""
        node.host_slots, node.writing = self.take_host_slots(len(node.slots)), True
        copy = partial(self.host_pool_group.backup, {KV: as_tensor(node.host_slots)}, {KV: as_tensor(node.slots)})
        job = self._background.submit("writes", copy)
        return Entry(partial(self._handle_write, node, node.start, lock), [job])

    def _handle_write(self, node: TieredNode, start: int, lock: Lock | None) -> None:
        if lock is not None:
            self.dec_lock_ref(node, lock)
        for piece in lineage(node, start):
            piece.writing = False
            self._update_settled(piece)
            self._arrived_on_host(piece)

    def _handle(self, entry: Entry) -> None:
        """Raises the error of any of the entry's jobs, before the tree learns of them. Rules: tiers.failed-copy."""
        for job in entry.jobs:
            job.result()
        entry.handle()

    def _arrived_on_host(self, node: TieredNode) -> None:
        """Is called with each node whose copy to the host has been handled."""

    def _hit_on_host(self, node: TieredNode) -> None:
        """Is called when a hit meets the threshold on a node that has a host copy already."""

    # Eviction from the device

    def _is_evictable_leaf(self, node: Any) -> bool:
        """Says whether the node is an unlocked leaf of the part of the tree that is on the device."""
        return bool(node.slots) and node.locks == 0 and not any(child.slots for child in node.children)

    def _evict(self, params: EvictParams, has_room: Callable[[int], bool]) -> Any:
        self._skipped: list[TieredNode] = []
        return super()._evict(params, has_room)

    def _evict_leaf(self, freed: Freed) -> bool:
        """Frees the device slots of the leaf of the lowest rank. With a host copy it stays in the tree.

        Under write-back a victim with no host copy first gets one, if there is room.

        Rules: tiers.evict.
        """
        candidates = [node for node in self.nodes() if self._is_evictable_leaf(node) and node not in self._skipped]
        if not candidates:
            return False
        victim = min(candidates, key=partial(eviction_rank, self.config))
        write_back = self.config.write_policy == "write_back"
        if write_back and not victim.host_slots and self._make_host_room(len(victim.slots)):
            self._handle(self._write(victim, lock=None))

        if victim.host_slots:
            self._free_node(victim, freed)
            freed.slots += len(victim.slots)
            victim.slots = []
        elif victim.children:  # The attempt to make room has evicted all below it that no host lock keeps.
            self._skipped.append(victim)
        else:
            self._remove(victim, freed)
        return True

    # Eviction from the host

    def evict_host(self, num_tokens: int) -> int:
        """Frees at least so many host slots, as far as locks allow, and gives their number.

        It first takes the host copies of nodes that are on the device too, leaving until last those that could be
        evicted from there next. Then it takes host-only leaves by rank.

        Rules: tiers.evict-host, tiers.host-locked-stays.
        """
        preconditions.evict_host(num_tokens)
        freed = 0
        for keep_leaves in (True, False):
            for node in list(self._on_both_tiers):
                if freed >= num_tokens:
                    break
                if not (node.slots and node.host_slots):
                    self._on_both_tiers.remove(node)
                elif node.settled and not node.host_locks and not (keep_leaves and self._is_evictable_leaf(node)):
                    freed += self._free_host_copy(node)
                    self._on_both_tiers.remove(node)

        while freed < num_tokens:
            leaves = [
                node for node in self.nodes() if not (node.slots or node.children or node.host_locks or node.locks)
            ]
            if not leaves:
                break
            victim = min(leaves, key=partial(eviction_rank, self.config))
            freed += self._free_host_copy(victim)
            self._detach(victim)
        return freed

    def _update_settled(self, node: TieredNode) -> None:
        """Under write-back, adds the node to `_on_both_tiers` if it is settled, and removes it if it is not."""
        if self.config.write_policy != "write_back":
            return
        if node.settled and node not in self._on_both_tiers:
            self._on_both_tiers.append(node)
        elif not node.settled and node in self._on_both_tiers:
            self._on_both_tiers.remove(node)

    def _free_host_copy(self, node: TieredNode) -> int:
        if node.backup is not None:  # The host lock stayed with a lower half, but the job reads this half too.
            node.backup.result()
        slots, node.host_slots, node.backup = node.host_slots, [], None
        return self.host_pool.free(as_tensor(slots))

    # Loads

    def init_load_back(self, params: InitLoadBackParams) -> tuple[Tensor, TieredNode]:
        """Starts to load the host part of a match. It gives the new slots, and the deepest node on the device.

        It gives no slots if the part is too short, or does not fit even after eviction.

        Rules: tiers.load-back, tiers.background.
        """
        deepest, allocator = params.best_match_node, self.token_to_kv_pool_allocator
        preconditions.in_tree(self, deepest)
        on_device = self._deepest_on_device(deepest)
        length = deepest.end - on_device.end
        if length < SHORTEST_LOAD:
            return as_tensor([]), on_device

        release_host_lock = self._lock_on_host(deepest)
        lock = self.inc_lock_ref(on_device)
        available = allocator.available_size()
        shortfall = length - self.agree("device_room", available)
        if shortfall > 0:
            self.evict_for_alloc(EvictParams(shortfall))
        self.dec_lock_ref(on_device, lock)
        if allocator.available_size() - available < shortfall:
            release_host_lock()
            return as_tensor([]), on_device

        slots, host_slots = as_list(allocator.alloc(length)), []
        for node in lineage(deepest, on_device.end):
            node.slots, node.loading = slots[node.start - on_device.end : node.end - on_device.end], True
            host_slots += node.host_slots
        group = self.host_pool_group
        load = partial(group.load_layer, {KV: as_tensor(host_slots)}, {KV: as_tensor(slots)})
        jobs = [self._background.submit("loads", partial(load, layer)) for layer in range(group.layer_num)]
        handle = partial(self._handle_load, deepest, on_device.end, self.inc_lock_ref(deepest), release_host_lock)
        self.queues["loads"].append(Entry(handle, jobs))
        return as_tensor(slots), deepest

    def wait_until(self, layer: int) -> None:
        """Waits until every load has copied this layer. The device pool's getters call this. Rules: tiers.content."""
        for entry in list(self.queues["loads"]):
            entry.jobs[layer].result()

    def _handle_load(self, deepest: TieredNode, start: int, lock: Lock, release_host_lock: Callable[[], None]) -> None:
        self.dec_lock_ref(deepest, lock)
        release_host_lock()
        for node in reversed(lineage(deepest, start)):
            node.loading = False
            self._update_settled(node)
