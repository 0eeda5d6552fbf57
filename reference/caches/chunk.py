"""cache.chunk: no tree. A request keeps its own row from chunk to chunk, and nothing outlives it."""

from kvconform.contract.caches import (
    EvictParams,
    EvictResult,
    InsertParams,
    InsertResult,
    MatchPrefixParams,
    MatchResult,
    NodeInfo,
)
from kvconform.contract.caches.requests import Req
from kvconform.reference.caches.base import Cache
from kvconform.reference.caches.rows import row_of
from kvconform.reference.indices import as_tensor


class ChunkCache(Cache):
    def is_chunk_cache(self) -> bool:
        return True

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        return MatchResult(as_tensor([]), None, None, None)

    def insert(self, params: InsertParams) -> InsertResult:
        """The slots stay the caller's."""
        return InsertResult(prefix_len=0)

    def evict(self, params: EvictParams) -> EvictResult:
        return EvictResult()

    def evict_for_alloc(self, params: EvictParams) -> EvictResult:
        return EvictResult()

    def evictable_size(self) -> int:
        return 0

    def protected_size(self) -> int:
        return 0

    def describe_nodes(self) -> list[NodeInfo]:
        return []

    def cache_unfinished_req(self, req: Req, chunked: bool = False) -> None:
        req.prefix_indices = row_of(req.kv, self.req_to_token_pool)[: req.fill_len]

    def cache_finished_req(self, req: Req, is_insert: bool = True, *, kv_len_to_handle: int) -> None:
        self.free_kv_row(req.kv, [(req.kv.cache_protected_len, kv_len_to_handle)])
        self._unlock_request(req)
