"""cache.swa_radix. A node with a `side_stamp` is live; one without is a tombstone."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvconform.contract.caches import InsertParams, NodeInfo
from kvconform.contract.caches.configs import SwaRadixConfig
from kvconform.contract.caches.requests import Req
from kvconform.optimized.caches.base import Lock
from kvconform.optimized.caches.keys import Key
from kvconform.optimized.caches.node import Node
from kvconform.optimized.caches.radix import WINDOW
from kvconform.optimized.caches.rows import free_swa_out_of_window_slots, shares_buffer
from kvconform.optimized.caches.sided import SidedCache
from kvconform.optimized.checks import check, check_none
from kvconform.optimized.kernels import Kernels


class SwaRadixCache(SidedCache):
    _side = WINDOW

    def __init__(
        self, config: SwaRadixConfig, kernels: Kernels, device: torch.device, create: Callable[..., Any], **parts: Any
    ) -> None:
        super().__init__(config, kernels, device, create, **parts)
        self._window = config.sliding_window_size

    def swa_evictable_size(self) -> int:
        return self._side_size - self._side_protected

    def swa_protected_size(self) -> int:
        return self._side_protected

    def describe_nodes(self) -> list[NodeInfo]:
        live = self._slots([node for node in self.nodes() if node.side_stamp])
        peers = iter(self.token_to_kv_pool_allocator.translate_loc_from_full_to_swa(live).tolist())
        return [
            info._replace(
                swa_slots=list(itertools.islice(peers, len(info.slots))) if node.side_stamp else None,
                swa_locks=node.side_locks,
            )
            for node, info in zip(self.nodes(), super().describe_nodes(), strict=True)
        ]

    def _weight(self, node: Node) -> int:
        return node.end - node.start

    def _split(self, lower: Node, length: int) -> Node:
        upper = super()._split(lower, length)
        upper.side_locks = lower.side_locks
        if lower.side_stamp and self._in_place:  # Among equal stamps, the node that ends first is the older.
            upper.side_stamp = lower.side_stamp
            self._holders.update(upper, not upper.side_locks)
        elif lower.side_stamp:
            self._make_newest(upper)
            self._make_newest(lower)
        return upper

    def _usable(self, path: list[Node]) -> int:
        usable = valid_from = 0
        for count, node in enumerate(path, 1):
            if not node.side_stamp:
                valid_from = node.end + self._window
            elif node.end >= valid_from:
                usable = count
        return usable

    def _note_use(self, node: Node) -> None:
        reach = node.end - self._window - self.page_size
        for each in reversed(list(itertools.takewhile(lambda each: each.end > reach, node.upward()))):
            if each.side_stamp:
                self._make_newest(each)

    def _insert_over(self, node: Node, params: InsertParams) -> None:
        dead_len = max(params.swa_evicted_seqlen, params.prev_prefix_len) - node.start
        if node.side_stamp or dead_len >= node.end - node.start:
            self._free_duplicates(node, params)
        elif dead_len <= 0:
            self._make_live(node, params)
        else:
            upper = self._split(node, dead_len)
            self._make_live(node, params)
            self._free_duplicates(upper, params)

    def _free_duplicates(self, node: Node, params: InsertParams) -> None:
        start, edge = max(node.start, params.prev_prefix_len), min(node.end, params.swa_evicted_seqlen)
        allocator = self.token_to_kv_pool_allocator
        if self._in_row_order and start < edge:
            self._free_dead(params.value[start:edge])
            start = edge
        if self._frees_firsts and start < node.end:
            num_dead = max(edge - start, 0) // self.page_size
            allocator.free_firsts(self._pages(params.value, start, node.end), True, num_dead)
            allocator.settle()
        elif start < node.end:
            super()._insert_over(node, params._replace(prev_prefix_len=start))

    def _make_live(self, node: Node, params: InsertParams) -> None:
        allocator, given = self.token_to_kv_pool_allocator, params.value[node.start : node.end]
        if not node.locks:
            self._free_full(node)
            self._settle()
            node.pages = self._pages(params.value, node.start, node.end)
        elif shares_buffer(allocator):
            allocator.transfer_swa_pages(self._slots([node]), given)
            allocator.free(given)
        elif self._frees_firsts:
            allocator.move_peers(self._slots([node]), given)
            self._free_dead(given)
        else:
            allocator.set_full_to_swa_mapping(self._slots([node]), allocator.translate_loc_from_full_to_swa(given))
            allocator.clear_full_to_swa_mapping(given)
            self._free_dead(given)
        self._gain_side(node)

    def _free_dead(self, slots: Tensor) -> None:
        """Frees whole pages of a row that have no window slots."""
        allocator = self.token_to_kv_pool_allocator
        if self._frees_firsts:
            allocator.free_full_firsts(allocator.firsts_of(slots), self._in_row_order)
            allocator.settle()
        elif self._in_row_order:
            allocator.free_full_segments([(slots, 0)])
        else:
            allocator.free_full(slots[:: self.page_size])

    def _prepare_new_leaf(self, leaf: Node, params: InsertParams) -> None:
        live_from = max(leaf.start, params.swa_evicted_seqlen)
        if live_from >= leaf.end:
            return
        if live_from > leaf.start:
            self._split(leaf, live_from - leaf.start)
        before_window = (leaf.end - self._window - live_from) & -self.page_size
        if before_window > 0:
            self._gain_side(self._split(leaf, before_window))
        self._gain_side(leaf)

    def _check_insert(self, key: Key, params: InsertParams) -> None:
        evicted, prev = params.swa_evicted_seqlen, params.prev_prefix_len
        check(evicted >= 0 and not evicted % self.page_size, "swa_evicted_seqlen is negative or inside a page")
        super()._check_insert(key, params)
        if self._debug:
            own = params.value[prev : key.length]
            mapped = self.token_to_kv_pool_allocator.translate_loc_from_full_to_swa(own) > 0
            due = torch.arange(len(own), device=self.device) >= min(evicted - prev, len(own))
            check_none(mapped != due, own, "the window slot of slot {} does not fit swa_evicted_seqlen")

    def inc_lock_ref(self, node: Node) -> Lock:
        lock, missing = super().inc_lock_ref(node), self._window
        for each in node.upward():
            if missing <= 0:
                break
            if each.side_stamp or self._locks_span:
                self._lock_side(each, lock)
                missing -= each.end - each.start
        return lock

    def dec_lock_ref(self, node: Node, params: Lock, skip_swa: bool = False) -> None:
        super().dec_lock_ref(node, params, skip_swa)
        self._unlock_window(params)

    def dec_swa_lock_only(self, node: Node, swa_uuid_for_lock: Lock) -> None:
        self._check_lock(node, swa_uuid_for_lock, False)
        self._unlock_window(swa_uuid_for_lock)

    def release_swa(self, lock: Lock) -> None:
        if not lock.swa_released:
            self.dec_swa_lock_only(lock.node, lock)

    def _unlock_window(self, lock: Lock) -> None:
        """Releases the nodes at the locked positions. Each locked node may have been split since."""
        node = lock.node
        for start, end in lock.side_spans:
            while node.end > start:
                if node.end <= end:
                    self._unlock_side(node)
                node = node.parent
        lock.side_spans, lock.swa_released = [], True

    def _room(self, side: int) -> int:
        allocator = self.token_to_kv_pool_allocator
        return int(allocator.swa_available_size() if side == WINDOW else allocator.full_available_size())

    def _free_side(self, node: Node) -> None:
        allocator = self.token_to_kv_pool_allocator
        if self._frees_firsts:
            allocator.free_swa_firsts(node.pages, self._in_row_order)
        elif self._in_row_order and not shares_buffer(allocator):
            allocator.free_swa_segment(self._slots([node]), start_pos=0)
        else:
            allocator.free_swa(node.pages)

    def _free_node(self, node: Node, freed: list[int]) -> None:
        self._lose_side(node, freed)
        self._free_full(node)

    def _free_full(self, node: Node) -> None:
        if self._frees_firsts:
            self.token_to_kv_pool_allocator.free_full_firsts(node.pages, self._in_row_order)
        elif self._in_row_order:
            self.token_to_kv_pool_allocator.free_full_segments([(self._slots([node]), 0)])
        else:
            self.token_to_kv_pool_allocator.free_full(node.pages)

    def _share_row(self, req: Req, length: int, running: bool, chunked: bool) -> None:
        rule, ends = self.config.branch_rule, [length]
        branch = (req.branching_seqlen or 0) if rule in ("cut", "cut_then_rest") else 0
        if branches := req.kv.cache_protected_len < branch <= length - self.config.is_eagle:
            goes_on = rule == "cut_then_rest" and (length >= len(req.origin_input_ids) or not running)
            ends = sorted({branch + self.config.is_eagle, *ends[:goes_on]})
            req.branching_seqlen = None
        for end in ends:
            if running:
                self._slide(req, end)
            self._after_insert(self._insert_row(req, end, running, chunked).last_device_node, running)
            if running and branches and end == ends[0]:
                self._slide(req, req.fill_len)

    def _slide(self, req: Req, length: int) -> None:
        """Keeps a window before the last page edge of a key of this length, so that the key still matches."""
        units = max(length - self.config.is_eagle, 0)
        free_swa_out_of_window_slots(
            req,
            units - 1,
            sliding_window_size=self._window,
            page_size=self.page_size,
            req_to_token_pool=self.req_to_token_pool,
            token_to_kv_pool_allocator=self.token_to_kv_pool_allocator,
            retain_floor=(units & -self.page_size) - self._window,
            **self.config.slide_options(),
        )


CLASSES = {"cache.swa_radix": SwaRadixCache}
