"""How a request's row enters a tree, in terms of the tree's own calls."""

from abc import abstractmethod

from torch import Tensor

from kvconform.contract.caches import InsertParams, InsertResult, MatchPrefixParams, MatchResult, RadixKey
from kvconform.contract.caches.requests import Req
from kvconform.reference.caches.base import Cache
from kvconform.reference.caches.node import Node
from kvconform.reference.caches.rows import free_swa_out_of_window_slots, page_align_floor, row_of
from kvconform.reference.indices import as_tensor


class TreeCache(Cache):
    """The calls on requests that all trees share. They are written with a tree's own insert, match and locks."""

    @abstractmethod
    def match_prefix(self, params: MatchPrefixParams) -> MatchResult: ...

    @abstractmethod
    def insert(self, params: InsertParams) -> InsertResult: ...

    def cache_unfinished_req(self, req: Req, chunked: bool = False) -> None:
        """Gives the row's whole pages to the tree, and moves the request's lock down to where they end.

        Rules: lifecycle.share, lifecycle.locked-prefix.
        """
        self._cache_unfinished(req, chunked, state=None)

    def cache_finished_req(self, req: Req, is_insert: bool = True, *, kv_len_to_handle: int) -> None:
        """Inserts or frees the request's slots up to that length, and releases its lock. Rules: lifecycle.release."""
        self._cache_finished(req, is_insert, kv_len_to_handle, state=None)

    def _cache_unfinished(self, req: Req, chunked: bool, state: Tensor | None) -> InsertResult:
        kv, table = req.kv, self.req_to_token_pool
        if self.sliding_window_size is not None:
            num_units = max(req.fill_len - self.config.is_eagle, 0)
            free_swa_out_of_window_slots(
                req,
                num_units - 1,
                sliding_window_size=self.sliding_window_size,
                page_size=self.page_size,
                req_to_token_pool=table,
                token_to_kv_pool_allocator=self.token_to_kv_pool_allocator,
                # The key is cut to whole pages, and a match needs a whole window before that cut.
                retain_floor=page_align_floor(num_units, self.page_size) - self.sliding_window_size,
            )
        inserted = self._insert_row(req, req.fill_len, chunked, state)
        self.match_prefix(MatchPrefixParams(_key_of(req, req.fill_len)))

        # The tree now owns the row up to this node, in its own slots where it had the prefix already.
        node: Node = inserted.last_device_node
        shared = slice(kv.cache_protected_len, node.end)
        table.write((kv.req_pool_idx, shared), self._slots_down_to(node)[shared])
        self._unlock_request(req)
        req.last_node, req.lock = node, self.inc_lock_ref(node)
        kv.cache_protected_len = node.end
        req.prefix_indices = row_of(kv, table)[: req.fill_len]
        return inserted

    def _cache_finished(self, req: Req, is_insert: bool, length: int, state: Tensor | None) -> InsertResult | None:
        inserted = self._insert_row(req, length, chunked=False, state=state) if is_insert else None
        in_tree = max(req.kv.cache_protected_len, inserted.last_device_node.end if inserted else 0)
        self.free_kv_row(req.kv, [(in_tree, length)])
        self._unlock_request(req)
        return inserted

    def _insert_row(self, req: Req, length: int, chunked: bool, state: Tensor | None) -> InsertResult:
        return self.insert(
            InsertParams(
                key=_key_of(req, length),
                value=row_of(req.kv, self.req_to_token_pool),
                mamba_value=state,
                prev_prefix_len=req.kv.cache_protected_len,
                swa_evicted_seqlen=req.kv.swa_evicted_seqlen,
                chunked=chunked,
                priority=req.priority,
            )
        )

    @staticmethod
    def _slots_down_to(node: Node) -> Tensor:
        """Gives the slots of the whole prefix that ends with this node."""
        return as_tensor(slot for each in reversed(node.path_to_root()) for slot in each.slots)


def _key_of(req: Req, length: int) -> RadixKey:
    return RadixKey([*req.origin_input_ids, *req.output_ids][:length], req.extra_key, cache_salt=req.cache_salt)
