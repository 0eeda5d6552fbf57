"""cache.radix: matches, inserts and evictions, and the calls that bring a request's row into the tree."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvconform.contract.caches import (
    EvictParams,
    EvictResult,
    InsertParams,
    InsertResult,
    KVDemand,
    MatchPrefixParams,
    MatchResult,
)
from kvconform.contract.caches.requests import Req
from kvconform.optimized.allocators.base import Allocator
from kvconform.optimized.caches.keys import Key, request_key
from kvconform.optimized.caches.node import Node
from kvconform.optimized.caches.tree import Tree
from kvconform.optimized.checks import check, check_none, check_unique, check_vectors

FULL, WINDOW, STATES = range(3)
"""The sides of a tree, in the order of EvictParams and EvictResult."""


class RadixCache(Tree):
    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        path = list(self._walk(self._keys.view(params.key), self.root))
        walked = path[-1].end if path else 0
        best = self._use_path(path)
        return MatchResult(self._slots(path), best, best, best, 0, None, walked)

    def _use_path(self, path: list[Node]) -> Node:
        """Cuts a walked path to its usable part, marks that as just used, and gives its last node."""
        del path[self._usable(path) :]
        stamp = self._tick()
        for node in path:
            node.used = stamp
            self._changed(node)
        best = path[-1] if path else self.root
        self._note_use(best)
        return best

    def _usable(self, path: list[Node]) -> int:
        """Counts the leading nodes of the path that a match may give."""
        return len(path)

    def _note_use(self, node: Node) -> None:
        """Is called with the node at which a match or an insert ended. A subclass updates its own order here."""

    def insert(self, params: InsertParams) -> InsertResult:
        key, priority = self._keys.view(params.key), params.priority
        self._check_insert(key, params)
        node = self.root
        node.priority = max(node.priority, priority)
        for node in self._walk(key, self.root, min(params.prev_prefix_len, key.length)):
            node.used, node.priority = self._tick(), max(node.priority, priority)
            self._insert_over(node, params)
            self._count_hit(node, params)
        known = node.end
        if known < key.length:
            node = self._add_leaf(node, key, known, self._pages(params.value, known, key.length), priority)
            self._prepare_new_leaf(node, params)
            self._count_hit(node, params)
        self._note_use(node)
        return InsertResult(known, node)

    def _insert_over(self, node: Node, params: InsertParams) -> None:
        """Frees the caller's own slots for a node that the key runs through, as they are duplicates."""
        start, allocator = max(node.start, params.prev_prefix_len), self.token_to_kv_pool_allocator
        if start >= node.end:
            return
        if self.config.duplicate_rule != "sorted":
            allocator.free_segment(params.value[start : node.end], start_pos=0)
        elif self._frees_firsts:
            allocator.free_firsts(self._pages(params.value, start, node.end), in_row_order=False)
            allocator.settle()
        else:
            allocator.free(params.value[start : node.end])

    def _count_hit(self, node: Node, params: InsertParams) -> None:
        node.hits += self._is_hit(node, params)
        self._changed(node)

    def _is_hit(self, node: Node, params: InsertParams) -> bool:
        return params.inserted_len < node.end if self.config.hit_rule == "once" else not params.chunked

    def _prepare_new_leaf(self, leaf: Node, params: InsertParams) -> None:
        """Is called with the leaf that an insert has added, before its first hit is counted."""

    def _check_insert(self, key: Key, params: InsertParams) -> None:
        prev = params.prev_prefix_len
        check(check_vectors(params.value) >= key.length, "value is shorter than the key")
        check(prev >= 0 and not prev % self.page_size, "prev_prefix_len is negative or inside a page")
        if not self._debug:
            return
        row = params.value[: key.length].long()
        locked = [(node, shared) for node, shared in self._overlaps(key, self.root) if node.locks]
        matched = self._slots([node for node, _ in locked])[: sum(shared for _, shared in locked)]
        check(torch.equal(row[:prev], matched[:prev]), "the slots before prev_prefix_len are not a locked match")
        own, firsts = row[prev:].view(-1, self.page_size), row[prev :: self.page_size]
        offsets = torch.arange(self.page_size, device=self.device)
        check_none(own != (own[:, :1] & -self.page_size) + offsets, own, "slot {} is out of place in its page")
        check_unique(firsts, "slot")
        check_none(torch.isin(firsts, self._slots(list(self.nodes()))), firsts, "the tree has slot {} already")
        if isinstance(self.token_to_kv_pool_allocator, Allocator):
            self.token_to_kv_pool_allocator.check_free(firsts)

    def evict(self, params: EvictParams) -> EvictResult:
        return self._evict(params, None)

    def evict_for_alloc(self, params: EvictParams | KVDemand) -> EvictResult:
        if isinstance(params, KVDemand):
            check(min(params) >= 0, "a demand is negative")
            params = EvictParams(*(need and max(need - self._room(side), 0) for side, need in enumerate(params)))
        return self._evict(params, [amount and amount + self._room(side) for side, amount in enumerate(params)])

    def _room(self, side: int) -> int:
        return int(self.token_to_kv_pool_allocator.available_size())

    def _evictors(self) -> dict[int, Callable[[list[int]], bool]]:
        """Gives a function for each side that evicts one victim, adds to `freed`, and says whether there was one."""
        return {FULL: self._evict_leaf}

    def _evict(self, amounts: EvictParams, enough_room: list[int] | None) -> EvictResult:
        check(min(amounts) >= 0, "an amount to evict is negative")
        freed = [0, 0, 0]
        try:
            for side, evict_one in self._evictors().items():
                while freed[side] < amounts[side] and (enough_room is None or self._room(side) < enough_room[side]):
                    if not evict_one(freed):
                        break
        finally:
            self._settle()
        return EvictResult(*freed)

    def _settle(self) -> None:
        """Ends a run of frees of nodes. The allocator brings them all to the device together."""
        if self._frees_firsts:
            self.token_to_kv_pool_allocator.settle()

    def _evict_leaf(self, freed: list[int]) -> bool:
        if victim := self._pop_leaf():
            self._remove(victim, freed)
        return victim is not None

    def _remove(self, leaf: Node, freed: list[int]) -> None:
        self._free_node(leaf, freed)
        freed[FULL] += leaf.end - leaf.start
        self._detach(leaf)

    def _free_node(self, node: Node, freed: list[int]) -> None:
        """Frees a node's pages. A sorted free gets one slot of each, so that it sorts pages and not tokens."""
        if self._frees_firsts:
            self.token_to_kv_pool_allocator.free_firsts(node.pages, self._in_row_order)
        elif self._in_row_order:
            self.token_to_kv_pool_allocator.free_segment(self._slots([node]), start_pos=0)
        else:
            self.token_to_kv_pool_allocator.free(node.pages)

    def checkpoint(self, req: Req, *, up_to: int) -> None:
        self._share_row(req, up_to, not req.is_finished, False)

    def cache_unfinished_req(self, req: Req, chunked: bool = False) -> None:
        self._share_row(req, req.fill_len, True, chunked)
        req.prefix_indices = self._row(req.kv)[: req.fill_len].long()

    def cache_finished_req(self, req: Req, is_insert: bool = True, *, kv_len_to_handle: int) -> None:
        if is_insert:
            self._share_row(req, kv_len_to_handle, False, False)
        self.free_kv_row(req.kv, [(req.kv.cache_protected_len, kv_len_to_handle)])
        self._drop_lock(req)

    def _share_row(self, req: Req, length: int, running: bool, chunked: bool) -> None:
        """A subclass decides here how much of the row goes in, and with which state."""
        node = self._insert_row(req, length, running, chunked).last_device_node
        if self.config.prompt_rule == "split" and (self._checkpoints or not running):
            prompt = self._keys.view(request_key(req, len(req.origin_input_ids)))
            for each in self._walk(prompt, self.root, prompt.length) if prompt.length < node.end else ():
                each.used, each.priority = self._tick(), max(each.priority, req.priority + 1)
                self._changed(each)
        self._after_insert(node, running)

    def _after_insert(self, node: Node, running: bool) -> None:
        """Marks the path as a match of the inserted key would, and compares no key again."""
        if running and not self._checkpoints:
            self._use_path(node.path())

    def _insert_row(
        self, req: Req, length: int, running: bool, chunked: bool, state: Tensor | None = None
    ) -> InsertResult:
        kv, protected = req.kv, req.kv.cache_protected_len
        inserted = self.insert(
            InsertParams(
                *(request_key(req, length), self._row(kv), state, protected, kv.swa_evicted_seqlen),
                *(chunked, req.priority, kv.cache_inserted_len),
            )
        )
        node, known = inserted.last_device_node, inserted.prefix_len
        kv.cache_inserted_len, kv.cache_protected_len = max(kv.cache_inserted_len, node.end), max(protected, node.end)
        if running or (node.end > protected and (self._checkpoints or self.config.branch_rule == "cut_then_rest")):
            if known > protected:  # Elsewhere the tree has the row's own slots.
                replaced = [each for each in node.upward() if each.end > protected and each.start < known][::-1]
                cells = (kv.req_pool_idx, slice(replaced[0].start, replaced[-1].end))
                self.req_to_token_pool.write(cells, self._slots(replaced))
            lock = self.inc_lock_ref(node)
            self._drop_lock(req)
            req.last_node, req.lock = node, lock
        return inserted


CLASSES = {"cache.radix": RadixCache}
