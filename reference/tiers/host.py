"""The host tier: copies to the host pool, eviction from both tiers, and loads back to the device."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from kvconform.contract.caches import EvictParams, InsertParams, MatchPrefixParams, MatchResult, NodeInfo
from kvconform.contract.pools.host import HostPool
from kvconform.contract.tiers import Background, InitLoadBackParams, Ranks, TieredNodeInfo
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.reference.caches.base import Lock
from kvconform.reference.caches.node import RANKS
from kvconform.reference.caches.radix import RadixCache, Tally
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.preconditions import require
from kvconform.reference.tiers.node import Entry, TieredNode, lineage

SHORTEST_LOAD = 10


class HostTier(RadixCache):
    node_type = TieredNode
    config: TieredConfig
    root: TieredNode
    host_pool: HostPool
    _background: Background
    _ranks: Ranks

    def reset(self) -> None:
        super().reset()
        self._queues: dict[str, list[Entry]] = defaultdict(list)
        self._doubles: list[TieredNode] = []
        """Nodes that were settled when they were last checked, in the order in which they were listed."""
        self._asked_for: dict[Lock, TieredNode] = {}

    def nodes(self) -> list[Any]:
        return super().nodes()

    def describe_nodes(self) -> list[NodeInfo]:
        return [node for node in super().describe_nodes() if node.slots]

    def describe_tiers(self) -> list[TieredNodeInfo]:
        return [
            TieredNodeInfo(
                node.start, [*node.slots] or None, node.locks, [*node.host_slots] or None, node.host_locks, node.stored
            )
            for node in self.nodes()
        ]

    def _agree(self, name: str, value: int) -> int:
        """The minimum over the ranks. All that changes the tree and could differ between them goes through here."""
        return self._ranks.minimum({name: int(value)})[name]

    def _require_in_tree(self, node: TieredNode) -> None:
        require(node is self.root or node in self.nodes(), "the node is no longer in the tree")

    # The tree

    def _split(self, lower: Any, length: int) -> Any:
        upper: Any = super()._split(lower, length)
        upper.host_slots, lower.host_slots = lower.host_slots[:length], lower.host_slots[length:]
        upper.host_locks = 0
        self._check_settled(upper)
        return upper

    def _device_part(self, node: TieredNode) -> TieredNode:
        """The deepest node on the device, from this one up."""
        return [self.root, *(each for each in lineage(node) if each.slots)][-1]

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        match = super().match_prefix(params)
        deepest, on_device = match.best_match_node, self._device_part(match.best_match_node)
        return match._replace(last_device_node=on_device, host_hit_length=deepest.end - on_device.end)

    def inc_lock_ref(self, node: Any) -> Lock:
        self._require_in_tree(node)
        lock = super().inc_lock_ref(self._device_part(node))
        self._asked_for[lock] = node
        return lock

    def dec_lock_ref(self, node: Any, params: Lock, skip_swa: bool = False) -> None:
        require(self._asked_for.get(params) is node, "this lock is not held on this node")
        super().dec_lock_ref(params.node, params, skip_swa)
        del self._asked_for[params]

    def _host_lock(self, node: TieredNode, change: int) -> None:
        if node is not self.root:
            node.host_locks += change

    def _absorb(self, node: Any, row: list[int], params: InsertParams) -> None:
        if node.slots:
            super()._absorb(node, row, params)
        else:
            node.slots = row[node.start : node.end]
            self._check_settled(node)

    # Copies to the host

    def _count_hit(self, node: Any, params: InsertParams) -> None:
        if params.chunked or self.config.write_policy == "write_back":
            return
        node.hits += 1
        selective = self.config.write_policy == "write_through_selective"
        threshold = 1 if not selective else 3 if self.config.selective_rule == "three_hits" else 2
        if node.hits < threshold:
            return
        if node.host_slots:
            self._hit_on_host(node)
            return
        for each in lineage(node):
            if not each.host_slots:
                if not self._make_host_room(len(each.slots)):
                    return
                self._queues["writes"].append(self._write(each, self.inc_lock_ref(each)))

    def _make_host_room(self, num_slots: int) -> bool:
        shortfall = num_slots - self._agree("host_room", self.host_pool.available_size())
        return shortfall <= 0 or self.evict_host(shortfall) >= shortfall

    def _take_host_slots(self, num_slots: int) -> list[int]:
        slots = self.host_pool.alloc(num_slots)
        assert slots is not None
        return as_list(slots)

    def _write(self, node: TieredNode, lock: Lock | None) -> Entry:
        node.host_slots, node.writing = self._take_host_slots(len(node.slots)), True
        pool, slots = self.host_pool, (as_tensor(node.host_slots), as_tensor(node.slots))
        job = self._background.submit("writes", partial(pool.backup_from_device_all_layer, pool.device_pool, *slots))
        return Entry(partial(self._handle_write, node, node.start, lock), [job])

    def _handle_write(self, node: TieredNode, start: int, lock: Lock | None) -> None:
        if lock is not None:
            self.dec_lock_ref(node, lock)
        for piece in lineage(node, start):
            piece.writing = False
            self._check_settled(piece)
            self._arrived_on_host(piece)

    def _handle(self, entry: Entry) -> None:
        for job in entry.jobs:
            job.result()
        entry.handle()

    def _arrived_on_host(self, node: TieredNode) -> None:
        """Its write has been handled."""

    def _hit_on_host(self, node: TieredNode) -> None:
        """A hit has met the threshold on a node that has a host copy already."""

    # Eviction from the device

    def _is_candidate(self, node: Any) -> bool:
        return bool(node.slots) and node.locks == 0 and not any(child.slots for child in node.children)

    def _evict(self, params: EvictParams, has_room: Callable[[int], bool]) -> Any:
        self._skipped: list[TieredNode] = []
        return super()._evict(params, has_room)

    def _evict_leaf(self, freed: Tally) -> bool:
        candidates = [node for node in self.nodes() if self._is_candidate(node) and node not in self._skipped]
        if not candidates:
            return False
        victim = min(candidates, key=RANKS[self.config.eviction_policy])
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
        require(num_tokens >= 0, f"the amount to evict is negative: {num_tokens}")
        freed = 0
        for spare_candidates in (True, False):
            for node in list(self._doubles):
                if freed >= num_tokens:
                    break
                if not (node.slots and node.host_slots):
                    self._doubles.remove(node)
                elif node.settled and not node.host_locks and not (spare_candidates and self._is_candidate(node)):
                    freed += self._free_host_copy(node)
                    self._doubles.remove(node)

        while freed < num_tokens:
            leaves = [node for node in self.nodes() if not (node.slots or node.children or node.host_locks)]
            if not leaves:
                break
            victim = min(leaves, key=RANKS[self.config.eviction_policy])
            freed += self._free_host_copy(victim)
            self._detach(victim)
        return freed

    def _check_settled(self, node: TieredNode) -> None:
        if self.config.write_policy != "write_back":
            return
        if node.settled and node not in self._doubles:
            self._doubles.append(node)
        elif not node.settled and node in self._doubles:
            self._doubles.remove(node)

    def _free_host_copy(self, node: TieredNode) -> int:
        if node.backup is not None:  # The host lock stayed with a lower half, but the job reads this half too.
            node.backup.result()
        slots, node.host_slots, node.backup = node.host_slots, [], None
        return self.host_pool.free(as_tensor(slots))

    # Loads

    def init_load_back(self, params: InitLoadBackParams) -> tuple[Tensor, TieredNode]:
        deepest, allocator = params.best_match_node, self.token_to_kv_pool_allocator
        self._require_in_tree(deepest)
        on_device = self._device_part(deepest)
        length = deepest.end - on_device.end
        if length < SHORTEST_LOAD:
            return as_tensor([]), on_device

        self._host_lock(deepest, +1)
        lock = self.inc_lock_ref(on_device)
        available = allocator.available_size()
        shortfall = length - self._agree("device_room", available)
        if shortfall > 0:
            self.evict_for_alloc(EvictParams(shortfall))
        self.dec_lock_ref(on_device, lock)
        if allocator.available_size() - available < shortfall:
            self._host_lock(deepest, -1)
            return as_tensor([]), on_device

        slots, host_slots = as_list(allocator.alloc(length)), []
        for node in lineage(deepest, on_device.end):
            node.slots, node.loading = slots[node.start - on_device.end : node.end - on_device.end], True
            host_slots += node.host_slots
        pool = self.host_pool
        load = partial(pool.load_to_device_per_layer, pool.device_pool, as_tensor(host_slots), as_tensor(slots))
        jobs = [self._background.submit("loads", partial(load, layer)) for layer in range(pool.layer_num)]
        handle = partial(self._handle_load, deepest, on_device.end, self.inc_lock_ref(deepest))
        self._queues["loads"].append(Entry(handle, jobs))
        return as_tensor(slots), deepest

    def wait_until(self, layer: int) -> None:
        """The cache is its device pool's layer transfer counter."""
        for entry in list(self._queues["loads"]):
            entry.jobs[layer].result()

    def _handle_load(self, deepest: TieredNode, start: int, lock: Lock) -> None:
        self.dec_lock_ref(deepest, lock)
        self._host_lock(deepest, -1)
        for node in reversed(lineage(deepest, start)):
            node.loading = False
            self._check_settled(node)
