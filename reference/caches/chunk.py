"""cache.chunk: no tree. A request keeps its own row from chunk to chunk, and nothing outlives it."""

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
from kvconform.reference.caches.base import Cache
from kvconform.reference.caches.rows import row_of
from kvconform.reference.indices import as_tensor


class ChunkCache(Cache):
    """The cache of a server that shares no prefixes. It never owns a slot."""

    def is_chunk_cache(self) -> bool:
        return True

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        """Matches nothing. Rules: cache.match."""
        return MatchResult(as_tensor([]), None, None, None)

    def insert(self, params: InsertParams) -> InsertResult:
        """Keeps nothing, so the slots stay the caller's. Rules: cache.insert."""
        return InsertResult(prefix_len=0)

    def evict(self, params: EvictParams) -> EvictResult:
        """Frees nothing, as there is nothing to evict. Rules: cache.evicts-enough."""
        return EvictResult()

    def evict_for_alloc(self, params: EvictParams | KVDemand) -> EvictResult:
        """Frees nothing, as there is nothing to evict. Rules: cache.evicts-enough."""
        return EvictResult()

    def evictable_size(self) -> int:
        """Gives 0, as there are no nodes. Rules: cache.sizes."""
        return 0

    def protected_size(self) -> int:
        """Gives 0, as there are no nodes. Rules: cache.sizes."""
        return 0

    def describe_nodes(self) -> list[NodeInfo]:
        """Gives an empty list, as there are no nodes. Rules: cache.one-owner."""
        return []

    def checkpoint(self, req: Req, *, up_to: int) -> None:
        """Keeps nothing. Rules: lifecycle.share."""

    def cache_unfinished_req(self, req: Req, chunked: bool = False) -> None:
        """Makes the request's own row the prefix of its next extend. Rules: lifecycle.share."""
        req.prefix_indices = row_of(req.kv, self.req_to_token_pool)[: req.fill_len]

    def cache_finished_req(self, req: Req, is_insert: bool = True, *, kv_len_to_handle: int) -> None:
        """Frees the request's slots up to that length, and releases its lock. Rules: lifecycle.release."""
        self.free_kv_row(req.kv, [(req.kv.cache_protected_len, kv_len_to_handle)])
        self._unlock_request(req)


CLASSES = {"cache.chunk": ChunkCache}
