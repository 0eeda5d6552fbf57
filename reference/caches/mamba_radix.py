"""cache.mamba_radix: a node may hold one state, which stands for the prefix that ends with the node."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kvconform.contract.caches import EvictParams, InsertParams, InsertResult, MatchPrefixParams, MatchResult, NodeInfo
from kvconform.contract.caches.configs import MambaRadixConfig
from kvconform.contract.caches.requests import OutOfSlotsError, Req
from kvconform.reference.caches import preconditions
from kvconform.reference.caches.base import Lock
from kvconform.reference.caches.node import Key, Node
from kvconform.reference.caches.radix import Freed, RadixCache
from kvconform.reference.caches.rows import page_align_floor
from kvconform.reference.indices import as_tensor


def prefill_cost(start: int, end: int) -> float:
    """Estimates the seconds that a model takes for positions `[start, end)`, with SGLang's default constants."""
    return 1.862e-05 * (end - start) + 3.33e-06 * (end**2 - start**2) / 200_000


class MambaRadixCache(RadixCache):
    """A tree for Mamba models. A match must end at a node with a state, as the model cannot go on without one."""

    def __init__(self, config: MambaRadixConfig, create: Callable[..., Any], **parts: Any) -> None:
        super().__init__(config, create, **parts)
        table = self.req_to_token_pool
        self.mamba_allocator = create(config.mamba_allocator()) if table is None else table.mamba_allocator
        self.mamba_track_grid = config.track_grid()
        self._checkpoint_grid, self._finish_rule = config.checkpoint_grid(), config.finish_rule or "latest"
        preconditions.tracking_table(config, table)

    def reset(self) -> None:
        """Forgets every node, lock and state, and frees nothing. Rules: cache.reset."""
        super().reset()
        self.with_state: list[Node] = []
        """The nodes that have a state, in the order in which states are evicted: least recently used first."""
        self.floor = 0.0
        """For the policy `state_cost`: the highest worth of any state that was evicted."""

    def supports_mamba(self) -> bool:
        return True

    def mamba_evictable_size(self) -> int:
        """Counts the unlocked states. Rules: cache.sizes."""
        return sum(node.state_locks == 0 for node in self.with_state)

    def mamba_protected_size(self) -> int:
        """Counts the locked states. Rules: cache.sizes."""
        return sum(node.state_locks > 0 for node in self.with_state)

    def available_and_evictable_str(self) -> str:
        states = f"available {self.mamba_allocator.available_size()}, evictable {self.mamba_evictable_size()}"
        return f"{super().available_and_evictable_str()}; states: {states}"

    def _describe(self, node: Node) -> NodeInfo:
        return super()._describe(node)._replace(mamba_slot=node.state, mamba_locks=node.state_locks)

    def _note_use(self, node: Node) -> None:
        """Makes the node's state, if it has one, the last to be evicted."""
        if node.state is not None:
            node.state_floor = self.floor
            self._make_newest(node)

    def _make_newest(self, node: Node) -> None:
        self.with_state = [*(each for each in self.with_state if each is not node), node]

    def split(self, lower: Node, length: int) -> Node:
        """Splits the node. Its state stays with the lower half, and keeps its place or becomes the newest."""
        if lower.state is not None and self.config.split_rule != "in_place":
            self._make_newest(lower)
        return super().split(lower, length)

    def _deepest_usable(self, path: list[Node]) -> Node:
        return next((node for node in reversed(path) if node.state is not None), self.root)

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        """Matches up to the deepest node with a state. With `cow_mamba` the request gets a copy of that state.

        If the tree has KV for more whole chunks than that, `mamba_branching_seqlen` says where the last one ends.

        Rules: cache.match, lifecycle.admit.
        """
        preconditions.mamba_match(self, params)
        req = params.req if params.cow_mamba else None
        match = super().match_prefix(params)
        if req is not None and match.best_match_node.state is not None:
            self._copy_state_to(req, match.best_match_node)
        branching = match.full_kv_hit_length // self._checkpoint_grid * self._checkpoint_grid
        return match._replace(mamba_branching_seqlen=branching if branching > len(match.device_indices) else None)

    def insert(self, params: InsertParams) -> InsertResult:
        """Inserts the row. The node where it ends takes the caller's state, unless it has one. Rules: cache.insert."""
        inserted = super().insert(params)
        node = inserted.last_device_node
        if node is self.root or node.state is not None:
            return inserted._replace(mamba_exist=True)
        assert params.mamba_value is not None
        node.state = int(params.mamba_value)
        self._note_use(node)
        if self.config.state_rule == "one_per_path":
            for above in reversed(node.path_to_root()[1:]):
                if above.state_locks == 0 and len(above.children) == 1:
                    self._free_state(above, Freed())
        return inserted

    def check_insert(self, key: Key, row: list[int], params: InsertParams) -> None:
        preconditions.mamba_insert(self, key, row, params)

    def inc_lock_ref(self, node: Node) -> Lock:
        """Locks the node's path, and the node's own state.

        Under the `lock_rule` "span", that includes a state which the node gains later.

        Rules: cache.lock.
        """
        lock = super().inc_lock_ref(node)
        lock.state = node.state is not None or (self.config.lock_rule == "span" and node is not self.root)
        node.state_locks += lock.state
        return lock

    def dec_lock_ref(self, node: Node, params: Lock, skip_swa: bool = False) -> None:
        """Releases the path, and the state if this lock held it. Rules: cache.lock."""
        super().dec_lock_ref(node, params, skip_swa)
        node.state_locks -= params.state
        if params.state and node.state_locks == 0:
            node.state_floor = self.floor

    # Eviction

    def _available_sizes(self) -> tuple[int, int, int]:
        return self.token_to_kv_pool_allocator.available_size(), 0, self.mamba_allocator.available_size()

    def _evict_state(self, freed: Freed) -> bool:
        """Frees the oldest unlocked state, and its node too if that is an unlocked leaf.

        The policy `state_cost` takes the state of the lowest worth instead.

        Rules: cache.evict.
        """
        candidates = [node for node in self.with_state if node.state_locks == 0]
        if not candidates:
            return False
        victim = candidates[0]
        if self.config.eviction_policy == "state_cost":
            victim = min(candidates, key=lambda node: (_worth(node), node.born))
            self.floor = max(self.floor, _worth(victim))
        if self._is_evictable_leaf(victim):
            self._remove(victim, freed)
        else:
            self._free_state(victim, freed)
        return True

    def _free_node(self, node: Node, freed: Freed) -> None:
        super()._free_node(node, freed)
        self._free_state(node, freed)

    def _free_state(self, node: Node, freed: Freed) -> None:
        if node.state is not None:
            self.mamba_allocator.free(as_tensor([node.state]))
            self.with_state.remove(node)
            node.state = None
            freed.states += 1

    # Requests

    def _share_running(self, req: Req, length: int, chunked: bool) -> None:
        """The tree gets the request's tracked state. Without tracking it gets a copy of the running one.

        Under "one_per_path" it gets one only where the request's match branched off, and only if there is a slot.

        Rules: lifecycle.share, states.donation.
        """
        own, kv, table = _own_state(req), req.kv, self.req_to_token_pool
        depth = kv.mamba_last_track_seqlen if self.mamba_track_grid else max(kv.kv_committed_len, length)
        is_optional = self.config.state_rule == "one_per_path"
        if depth is None or not self._can_name(req, depth, length) or (is_optional and depth != req.branching_seqlen):
            return
        try:
            spare = self._take_state()
        except OutOfSlotsError:
            if not is_optional:
                raise
        else:
            if self.mamba_track_grid:
                state = table.donate_mamba_ping_pong_slot(req, spare)
            else:
                table.mamba_pool.copy_from(own, state := spare)
            if self._share(req, depth + self.config.is_eagle, True, chunked, state).mamba_exist:
                self.mamba_allocator.free(state)
        kv.mamba_last_track_seqlen = kv.mamba_prev_track_seqlen = None

    def cache_finished_req(self, req: Req, is_insert: bool = True, *, kv_len_to_handle: int) -> None:
        """Gives up the row and the Mamba slots. Rules: lifecycle.release."""
        _own_state(req)
        super().cache_finished_req(req, is_insert, kv_len_to_handle=kv_len_to_handle)
        if not is_insert:
            self.req_to_token_pool.free_mamba_cache(req)

    def _share_finished(self, req: Req, length: int) -> None:
        """The tree takes one state's slot, if it needs that state, and the others are freed. Rules: states.donation."""
        _own_state(req)
        if self.mamba_track_grid:
            self._give_tracked_state(req, length)
        else:
            self._give_running_state(req, length)

    def _give_running_state(self, req: Req, length: int) -> None:
        """The running state is that of all committed tokens, so a key that is cut any shorter cannot have it."""
        kv, is_taken = req.kv, False
        if self._can_name(req, max(kv.kv_committed_len, length), length):
            key_length = length + self.config.is_eagle
            is_taken = not self._share(req, key_length, is_running=False, state=_own_state(req)).mamba_exist
        elif page_align_floor(length, self.page_size) == kv.cache_protected_len:
            self._renew_prefix(req)
        if not is_taken:
            self.req_to_token_pool.free_mamba_cache(req)
            return
        if kv.mamba_ping_pong_track_buffer is not None:
            self.mamba_allocator.free(kv.mamba_ping_pong_track_buffer[kv.mamba_ping_pong_track_buffer != -1])
        kv.mamba_pool_idx = kv.mamba_ping_pong_track_buffer = kv.mamba_next_track_idx = kv.mamba_last_track_idx = None

    def _give_tracked_state(self, req: Req, length: int) -> None:
        """The key ends where the state was tracked, and the tokens after that are not cached."""
        kv, kept_place = req.kv, None
        assert kv.mamba_ping_pong_track_buffer is not None
        assert kv.mamba_last_track_idx is not None
        depth, place = kv.mamba_last_track_seqlen, kv.mamba_last_track_idx
        if depth is None:
            if self._finish_rule == "previous_or_prefix" and kv.cache_protected_len <= length:
                self._renew_prefix(req)
        elif depth > length and self._finish_rule != "latest":
            depth, place = kv.mamba_prev_track_seqlen, 1 - place
        if depth is not None and self._can_name(req, depth, length):
            state = kv.mamba_ping_pong_track_buffer[place].reshape(1)
            if not self._share(req, depth + self.config.is_eagle, is_running=False, state=state).mamba_exist:
                kept_place = place
        self.req_to_token_pool.free_mamba_cache(req, kept_place)

    def _can_name(self, req: Req, depth: int, length: int) -> bool:
        """Says whether a key within the row's first `length` slots can end at exactly that depth.

        A key has whole pages. With EAGLE, its last unit also needs the token after it.

        Rules: states.depth.
        """
        has_tokens = depth + self.config.is_eagle <= len(req.origin_input_ids) + len(req.output_ids)
        return depth <= length and depth % self.page_size == 0 and has_tokens

    def _renew_prefix(self, req: Req) -> None:
        """Inserts the locked prefix again, as a use of it. Its node has a state, so it takes none of the request's."""
        if req.last_node.state is not None:
            self._share(req, req.last_node.end + self.config.is_eagle, is_running=False, state=_own_state(req))

    def _copy_state_to(self, req: Req, node: Node) -> None:
        """Copies the node's state to the request. The node is locked while an eviction makes room for the copy."""
        assert node.state is not None
        if req.kv.mamba_pool_idx is None:
            lock = self.inc_lock_ref(node)
            try:
                req.kv.mamba_pool_idx = self._take_state()[0]
            finally:
                self.dec_lock_ref(node, lock)
        self.req_to_token_pool.mamba_pool.copy_from(as_tensor([node.state]), _own_state(req))
        req.kv.mamba_needs_clear = False

    def _take_state(self) -> Tensor:
        if self.mamba_allocator.available_size() == 0:
            self.evict_for_alloc(EvictParams(mamba_num=1))
        slot: Tensor | None = self.mamba_allocator.alloc(1)
        if slot is None:
            raise OutOfSlotsError(f"no state slot is left ({self.available_and_evictable_str()})")
        return slot


def _worth(node: Node) -> float:
    """A state saves the prefill from the nearest state above it."""
    previous = next((each.end for each in node.path_to_root()[1:] if each.state is not None), 0)
    return node.state_floor + prefill_cost(previous, node.end)


def _own_state(req: Req) -> Tensor:
    preconditions.has_state(req.kv)
    assert req.kv.mamba_pool_idx is not None
    return req.kv.mamba_pool_idx.reshape(1)


CLASSES = {"cache.mamba_radix": MambaRadixCache}
