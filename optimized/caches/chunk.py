"""cache.chunk: every call on the tree finds it empty."""

from kvconform.contract.caches import (
    EvictParams,
    EvictResult,
    InsertParams,
    InsertResult,
    KVDemand,
    MatchPrefixParams,
    MatchResult,
    NodeInfo,
)
from kvconform.contract.caches.requests import Req
from kvconform.optimized.caches.base import Cache


class ChunkCache(Cache):
    def is_chunk_cache(self) -> bool:
        return True

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        return MatchResult(self._no_slots, None, None, None)

    def insert(self, params: InsertParams) -> InsertResult:
        return InsertResult(0)

    def evict(self, params: EvictParams | KVDemand) -> EvictResult:
        return EvictResult()

    evict_for_alloc = evict

    def describe_nodes(self) -> list[NodeInfo]:
        return []

    def checkpoint(self, req: Req, *, up_to: int) -> None:
        """There is no tree to give the row to."""

    def cache_unfinished_req(self, req: Req, chunked: bool = False) -> None:
        req.prefix_indices = self._row(req.kv)[: req.fill_len].long()

    def cache_finished_req(self, req: Req, is_insert: bool = True, *, kv_len_to_handle: int) -> None:
        self.free_kv_row(req.kv, [(req.kv.cache_protected_len, kv_len_to_handle)])
        self._drop_lock(req)


CLASSES = {"cache.chunk": ChunkCache}
