"""cache.mamba_radix. A node keeps its state slot on the device, so storing and evicting one waits for nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.caches import EvictParams, InsertParams, InsertResult, MatchPrefixParams, MatchResult, NodeInfo
from kvconform.contract.caches.configs import MambaRadixConfig
from kvconform.contract.caches.requests import OutOfSlotsError, Req
from kvconform.optimized.allocators.counted import takes_firsts
from kvconform.optimized.allocators.mamba import MambaAllocator
from kvconform.optimized.caches.base import Lock
from kvconform.optimized.caches.keys import Key
from kvconform.optimized.caches.node import Node, Victims
from kvconform.optimized.caches.radix import STATES
from kvconform.optimized.caches.sided import SidedCache
from kvconform.optimized.checks import check, check_none, check_vectors
from kvconform.optimized.kernels import Kernels


class MambaRadixCache(SidedCache):
    _side = STATES

    def __init__(
        self, config: MambaRadixConfig, kernels: Kernels, device: torch.device, create: Callable[..., Any], **parts: Any
    ) -> None:
        super().__init__(config, kernels, device, create, **parts)
        table = self.req_to_token_pool
        self.mamba_allocator = table.mamba_allocator if table is not None else create(config.mamba_allocator())
        self._queues_states = takes_firsts(self.mamba_allocator, MambaAllocator)
        self._grid, self.mamba_track_grid = config.checkpoint_grid(), config.track_grid()
        self._finish_rule = config.finish_rule or "latest"
        if self.mamba_track_grid and table is not None:
            check(table.enable_mamba_extra_buffer, "mamba_track_interval needs a table with the extra buffer")

    def reset(self) -> None:
        super().reset()
        self._one_per_path = self.config.state_rule == "one_per_path"
        self._by_cost, self._floor = self.config.eviction_policy == "state_cost", 0.0
        if self._by_cost:
            self._holders = Victims(_cost_rank)

    def supports_mamba(self) -> bool:
        return True

    def mamba_evictable_size(self) -> int:
        return self._side_size - self._side_protected

    def mamba_protected_size(self) -> int:
        return self._side_protected

    def available_and_evictable_str(self) -> str:
        return (
            f"{super().available_and_evictable_str()} mamba_available_size={self._room(STATES)} "
            f"mamba_evictable_size={self.mamba_evictable_size()}"
        )

    def describe_nodes(self) -> list[NodeInfo]:
        return [
            info._replace(mamba_slot=None if node.state is None else int(node.state), mamba_locks=node.side_locks)
            for node, info in zip(self.nodes(), super().describe_nodes(), strict=True)
        ]

    def _weight(self, node: Node) -> int:
        return 1

    def _note_use(self, node: Node) -> None:
        if node.side_stamp:
            node.floor = self._floor
            self._make_newest(node)

    def _split(self, lower: Node, length: int) -> Node:
        upper = super()._split(lower, length)
        if lower.side_stamp and not self._in_place:
            self._make_newest(lower)
        return upper

    def _usable(self, path: list[Node]) -> int:
        count = len(path)
        while count and not path[count - 1].side_stamp:
            count -= 1
        return count

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        if params.cow_mamba:
            check(
                params.req is not None and self.req_to_token_pool is not None, "cow_mamba needs a request and a table"
            )
        match = super().match_prefix(params)
        best = match.best_match_node
        if params.cow_mamba and params.req is not None and best.side_stamp:
            kv = params.req.kv
            if kv.mamba_pool_idx is None:
                kv.mamba_pool_idx = self._new_state(spare=best)[0]
            self.req_to_token_pool.mamba_pool.copy_from(best.state, kv.mamba_pool_idx.view(1))
            kv.mamba_needs_clear = False
        branching = match.full_kv_hit_length - match.full_kv_hit_length % self._grid
        return match._replace(mamba_branching_seqlen=branching) if branching > best.end else match

    def insert(self, params: InsertParams) -> InsertResult:
        known, node, _ = super().insert(params)
        exists = node is self.root or node.side_stamp > 0
        if not exists:
            assert params.mamba_value is not None
            node.state, node.floor = params.mamba_value.to(torch.int64, copy=True), self._floor
            self._gain_side(node)
            if self._by_cost:
                self._rank_states_below(node)
            for above in list(node.upward())[:0:-1] if self._one_per_path else ():
                if len(above.children) == 1 and not above.side_locks:
                    self._lose_side(above, [0, 0, 0])
            self._settle()
        return InsertResult(known, node, exists)

    def _rank_states_below(self, node: Node) -> None:
        """A new state makes the nearest ones below it worth less. An evicted one only raises ranks, which can wait."""
        waiting = list(node.children.values())
        while waiting:
            if (each := waiting.pop()).side_stamp:
                self._holders.update(each, not each.side_locks)
            else:
                waiting.extend(each.children.values())

    def _pop_holder(self) -> Node | None:
        if not self._by_cost:
            return self._holders.pop()
        if victim := self._holders.pop_by_present_rank():
            self._floor = max(self._floor, _cost_rank(victim)[0])
        return victim

    def _check_insert(self, key: Key, params: InsertParams) -> None:
        state = params.mamba_value
        if state is None or state.numel() != 1:
            raise IllegalCallError("mamba_value must be one state slot")
        check_vectors(state)
        super()._check_insert(key, params)
        if self._debug:
            stored = torch.cat([self._no_slots, *(node.state for node in self.nodes() if node.state is not None)])
            check_none(torch.isin(state, stored), state, "the tree has state slot {} already")
            if isinstance(self.mamba_allocator, MambaAllocator):
                self.mamba_allocator.check_allocated(state)

    def inc_lock_ref(self, node: Node) -> Lock:
        lock = super().inc_lock_ref(node)
        if node.side_stamp or (self._locks_span and node is not self.root):
            self._lock_side(node, lock)
        return lock

    def dec_lock_ref(self, node: Node, params: Lock, skip_swa: bool = False) -> None:
        super().dec_lock_ref(node, params, skip_swa)
        if params.side_spans:
            node.floor = self._floor if node.side_locks == 1 else node.floor
            self._unlock_side(node)

    def _room(self, side: int) -> int:
        return int(self.mamba_allocator.available_size()) if side == STATES else super()._room(side)

    def _free_side(self, node: Node) -> None:
        if self._queues_states:
            self.mamba_allocator.free_firsts(node.state)
        else:
            self.mamba_allocator.free(node.state)
        node.state = None

    def _settle(self) -> None:
        super()._settle()
        if self._queues_states:
            self.mamba_allocator.settle()

    def _free_node(self, node: Node, freed: list[int]) -> None:
        super()._free_node(node, freed)
        self._lose_side(node, freed)

    def _new_state(self, spare: Node) -> Tensor:
        """Allocates a state slot. If it has to evict a state for that, it spares the one of the node `spare`."""
        slot: Tensor | None = self.mamba_allocator.alloc(1)
        if slot is None:
            lock = self.inc_lock_ref(spare)
            self.evict_for_alloc(EvictParams(mamba_num=1))
            self.dec_lock_ref(spare, lock)
            slot = self.mamba_allocator.alloc(1)
        if slot is None:
            raise OutOfSlotsError(f"out of state slots: {self.available_and_evictable_str()}")
        return slot

    def cache_finished_req(self, req: Req, is_insert: bool = True, *, kv_len_to_handle: int) -> None:
        _running_state(req)
        super().cache_finished_req(req, is_insert, kv_len_to_handle=kv_len_to_handle)
        if not is_insert:
            self.req_to_token_pool.free_mamba_cache(req)

    def _share_row(self, req: Req, length: int, running: bool, chunked: bool) -> None:
        own, kv = _running_state(req), req.kv
        if running:
            depth = kv.mamba_last_track_seqlen if self.mamba_track_grid else max(length, kv.kv_committed_len)
            if depth is not None and depth <= length and self._ends_a_key(req, depth):
                self._share_a_spare(req, own, depth, chunked)
        elif self.mamba_track_grid:
            self._finish_tracked(req, length)
        elif length < kv.kv_committed_len or not self._ends_a_key(req, length):
            if 0 <= length - kv.cache_protected_len < self.page_size:
                self._touch(req)
            self.req_to_token_pool.free_mamba_cache(req)
        elif not self._offer(req, length, own):
            self.req_to_token_pool.free_mamba_cache(req)
        else:
            if (tracks := kv.mamba_ping_pong_track_buffer) is not None:
                self.mamba_allocator.free(tracks[tracks >= 0])
            kv.mamba_pool_idx = kv.mamba_ping_pong_track_buffer = None
            kv.mamba_next_track_idx = kv.mamba_last_track_idx = None

    def _share_a_spare(self, req: Req, own: Tensor, depth: int, chunked: bool) -> None:
        """A new slot takes a copy of the running state. With tracking it replaces the tracked slot, with no copy."""
        if self._one_per_path and depth != req.branching_seqlen:
            return
        if not self._one_per_path or self._room(STATES) or self.mamba_evictable_size():
            state = self._new_state(spare=self.root)
            if self.mamba_track_grid:
                state = self.req_to_token_pool.donate_mamba_ping_pong_slot(req, state)
            else:
                self.req_to_token_pool.mamba_pool.copy_from(own, state)
            if not self._offer(req, depth, state, True, chunked):
                self.mamba_allocator.free(state)
        req.kv.mamba_last_track_seqlen = req.kv.mamba_prev_track_seqlen = None

    def _finish_tracked(self, req: Req, length: int) -> None:
        kv, keep = req.kv, None
        tracks, latest = kv.mamba_ping_pong_track_buffer, kv.mamba_last_track_idx
        if tracks is None or latest is None:
            raise IllegalCallError("the request has no tracking slots")
        offers = [(kv.mamba_last_track_seqlen, latest), (kv.mamba_prev_track_seqlen, latest ^ 1)]
        for depth, place in offers[: 1 if self._finish_rule == "latest" else 2]:
            if depth is not None and depth <= length:
                if self._ends_a_key(req, depth) and self._offer(req, depth, tracks[place : place + 1]):
                    keep = place
                break
        if offers[0][0] is None and self._finish_rule == "previous_or_prefix" and length >= kv.cache_protected_len:
            self._touch(req)
        self.req_to_token_pool.free_mamba_cache(req, keep)

    def _ends_a_key(self, req: Req, depth: int) -> bool:
        spare_tokens = len(req.origin_input_ids) + len(req.output_ids) - depth
        return not depth & (self.page_size - 1) and spare_tokens >= self.config.is_eagle

    def _offer(self, req: Req, depth: int, state: Tensor, running: bool = False, chunked: bool = False) -> bool:
        """Inserts exactly `depth` units with their state, and says whether the tree took its slot."""
        _, node, exists = self._insert_row(req, depth + self.config.is_eagle, running, chunked, state)
        self._after_insert(node, running)
        return not exists

    def _touch(self, req: Req) -> None:
        if req.last_node.side_stamp:
            self._offer(req, req.last_node.end, _running_state(req))


def _cost_rank(node: Node) -> tuple[float, int]:
    """For `state_cost`. The constants are SGLang's estimate of a prefill's seconds, per token and per pair of them."""
    start = next((each.end for each in node.upward() if each.side_stamp and each is not node), 0)
    return node.floor + (1.862e-05 * (node.end - start) + 3.33e-06 * (node.end**2 - start**2) / 2e5), node.serial


def _running_state(req: Req) -> Tensor:
    if req.kv.mamba_pool_idx is None:
        raise IllegalCallError("the request has no state slot")
    return req.kv.mamba_pool_idx.view(1)


CLASSES = {"cache.mamba_radix": MambaRadixCache}
