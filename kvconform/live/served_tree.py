"""A backend's radix tree or chunk cache as a subclass of SGLang's `BasePrefixCache`. It needs SGLang to be imported."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from kvconform import contract
from kvconform.contract.caches.configs import CacheConfig
from kvconform.contract.caches.requests import Req, ReqKv
from kvconform.live.hooks import find
from kvconform.live.served import passed_on

_RECORDS: Any = find("mem_cache.base_prefix_cache")
ASKS_FOR_PATHS = "device_indices" not in _RECORDS.MatchResult._fields
"""From 0.5.22 on, a match gives a length, and the scheduler asks for the slots by node."""
_LENGTHS = ("cache_protected_len", "cache_inserted_len")


class Tree(_RECORDS.BasePrefixCache):  # type: ignore[misc]
    """It has the calls of each release. It keeps the locks by node, as 0.5.19's scheduler drops their receipts."""

    def __init__(self, served: Any, config: CacheConfig, params: Any) -> None:
        self.served, self._config, self.disable = served, config, params.disable
        self.req_to_token_pool, self.token_to_kv_pool_allocator = (
            params.req_to_token_pool,
            params.token_to_kv_pool_allocator,
        )
        self.page_size = self.logical_page_size = params.page_size
        self.device, self.sliding_window_size = self.token_to_kv_pool_allocator.device, None
        self._locks: defaultdict[Any, list[Any]] = defaultdict(list)
        if params.enable_metrics:
            self.init_metrics_collector()

    evictable_size = full_evictable_size = passed_on("evictable_size")
    protected_size = full_protected_size = passed_on("protected_size")
    is_chunk_cache, path_device_indices = map(passed_on, ["is_chunk_cache", "path_device_indices"])

    def supports_prefix_sharing(self) -> bool:
        return not self.disable

    def total_size(self) -> int:
        return int(self.evictable_size() + self.protected_size())

    def pretty_print(self) -> None:
        print(self.served.available_and_evictable_str())

    def sanity_check(self) -> None:
        """SGLang calls this when it is idle. KVCONFORM_WATCH is the check of a served tree."""

    @cached_property
    def root_node(self) -> Any:
        return self.served.match_prefix(contract.MatchPrefixParams(contract.RadixKey([]))).last_device_node

    def reset(self) -> None:
        self.served.reset()
        self._locks.clear()
        self.__dict__.pop("root_node", None)

    def match_prefix(self, params: Any) -> Any:
        key = contract.RadixKey(params.key.raw_token_ids(), params.key.extra_key, cache_salt=params.key.cache_salt)
        slots, *nodes = self.served.match_prefix(contract.MatchPrefixParams(key))[:4]
        length = slots.numel()
        return _RECORDS.MatchResult(length if ASKS_FOR_PATHS else slots, *nodes, full_kv_hit_length=length)

    def touch_prefix(self, key: Any) -> None:
        self.match_prefix(_RECORDS.MatchPrefixParams(key))

    def evict(self, params: Any) -> Any:
        start = time.perf_counter()
        count = self.served.evict(contract.EvictParams(params.num_tokens)).num_tokens_evicted
        self.update_eviction_metrics(count, start)
        return _RECORDS.EvictResult(count)

    def inc_lock_ref(self, node: Any) -> Any:
        self._locks[node].append(self.served.inc_lock_ref(node))
        return _RECORDS.IncLockRefResult()

    def dec_lock_ref(self, node: Any, params: Any = None) -> Any:
        self.served.dec_lock_ref(node, self._take_lock(node).to_dec_params())
        return _RECORDS.DecLockRefResult()

    def _take_lock(self, node: Any) -> Any:
        """Without a window or states, one lock on a node is as good as another."""
        lock = self._locks[node].pop()
        if not self._locks[node]:
            del self._locks[node]
        return lock

    def checkpoint(self, req: Any, *, up_to: int, **_: Any) -> None:
        if (shared := getattr(req, "bidir_prefix_len", -1)) >= 0:
            up_to = min(up_to, shared)
        with self._request(req) as ours:
            self._share(ours, up_to, req.finished())
        req.lock = _RECORDS.TreeLock(req.last_node, None)

    def cache_unfinished_req(self, req: Any, chunked: bool = False, **_: Any) -> None:
        with self._request(req) as ours:
            self._share(ours, req.extend_range.end, False, chunked)
        req.prefix_indices = self.req_to_token_pool.req_to_token[req.kv.req_pool_idx, : req.extend_range.end].long()

    def cache_finished_req(self, req: Any, is_insert: bool = True, *, kv_len_to_handle: int, **_: Any) -> None:
        with self._request(req) as ours:
            if not self._config.has_checkpoints():
                self.served.cache_finished_req(ours, is_insert, kv_len_to_handle=kv_len_to_handle)
                return
            if is_insert:
                self._share(ours, kv_len_to_handle, True)
            self.served.free_kv_row(ours.kv, [(ours.kv.cache_protected_len, kv_len_to_handle)])
            self.served.unlock(ours.lock)
            ours.lock = None

    def _share(self, ours: Req, length: int, is_finished: bool, chunked: bool = False) -> None:
        """A port's tree has the calls of its own profile, which need not be the server's."""
        ours.fill_len, ours.is_finished = length, is_finished
        if self._config.has_checkpoints():
            self.served.checkpoint(ours, up_to=length)
        else:
            self.served.cache_unfinished_req(ours, chunked)

    @contextmanager
    def _request(self, req: Any) -> Iterator[Req]:
        """Gives SGLang's request as the contract's, and afterwards copies back what the tree has changed."""
        lengths = {name: getattr(req.kv, name) for name in _LENGTHS if hasattr(req.kv, name)}
        kv = ReqKv(req.kv.req_pool_idx, kv_committed_len=req.kv.kv_committed_len, **lengths)
        kv.kv_allocated_len = req.kv.kv_allocated_len
        ours = Req(req.origin_input_ids, req.output_ids, req.extra_key, req.cache_salt, req.priority or 0, kv=kv)
        ours.last_node, ours.lock = req.last_node, self._take_lock(req.last_node)
        yield ours
        req.last_node = ours.last_node
        if ours.lock is not None:
            self._locks[ours.last_node].append(ours.lock)
        for name in lengths:
            setattr(req.kv, name, getattr(kv, name))
