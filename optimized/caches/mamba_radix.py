"""cache.mamba_radix. A node keeps its state slot on the device, so storing and evicting one waits for nothing."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.caches import EvictParams, InsertParams, InsertResult, MatchPrefixParams, MatchResult, NodeInfo
from kvconform.contract.caches.configs import MambaRadixConfig
from kvconform.contract.caches.requests import OutOfSlotsError, Req
from kvconform.optimized.allocators.mamba import MambaAllocator
from kvconform.optimized.caches.base import Lock
from kvconform.optimized.caches.keys import Key
from kvconform.optimized.caches.node import Node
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
        self._grid = math.lcm(config.mamba_chunk_size, config.page_size)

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
            self._make_newest(node)

    def _split(self, lower: Node, length: int) -> Node:
        upper = super()._split(lower, length)
        self._note_use(lower)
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
            node.state = params.mamba_value.to(torch.int64, copy=True)
            self._gain_side(node)
        return InsertResult(known, node, exists)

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
        if node.side_stamp:
            self._lock_side(node, lock)
        return lock

    def dec_lock_ref(self, node: Node, params: Lock, skip_swa: bool = False) -> None:
        super().dec_lock_ref(node, params, skip_swa)
        if params.side_spans:
            self._unlock_side(node)

    def _room(self, side: int) -> int:
        return int(self.mamba_allocator.available_size()) if side == STATES else super()._room(side)

    def _free_side(self, node: Node) -> None:
        self.mamba_allocator.free(node.state)
        node.state = None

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

    def cache_unfinished_req(self, req: Req, chunked: bool = False) -> None:
        running = _running_state(req)
        copy = self._new_state(spare=self.root)
        self.req_to_token_pool.mamba_pool.copy_from(running, copy)
        if self._share_row(req, chunked, copy).mamba_exist:
            self.mamba_allocator.free(copy)

    def cache_finished_req(self, req: Req, is_insert: bool = True, *, kv_len_to_handle: int) -> None:
        inserted, kv = self._finish_row(req, is_insert, kv_len_to_handle, _running_state(req)), req.kv
        if inserted is not None and not inserted.mamba_exist:
            if (tracks := kv.mamba_ping_pong_track_buffer) is not None:
                self.mamba_allocator.free(tracks[tracks >= 0])
            kv.mamba_pool_idx = kv.mamba_ping_pong_track_buffer = None
            kv.mamba_next_track_idx = kv.mamba_last_track_idx = None
        else:
            self.req_to_token_pool.free_mamba_cache(req)


def _running_state(req: Req) -> Tensor:
    if req.kv.mamba_pool_idx is None:
        raise IllegalCallError("the request has no state slot")
    return req.kv.mamba_pool_idx.view(1)


CLASSES = {"cache.mamba_radix": MambaRadixCache}
