"""The end of a chunk and the end of a request."""

from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvconform.contract.caches.requests import Req
from kvconform.optimized.checks import check


def kv_to_page_indices(kv_indices: Tensor, page_size: int) -> NDArray[np.integer[Any]]:
    """Gives the pages of a row. Only one slot per page leaves the device."""
    return (kv_indices[::page_size] // page_size).cpu().numpy()


def kv_to_page_num(num_kv_indices: int, page_size: int) -> int:
    return -(-num_kv_indices // page_size)


def page_align_floor(length: int, page_size: int) -> int:
    return length // page_size * page_size


def maybe_cache_unfinished_req(req: Req, tree_cache: Any, *, chunked: bool = False) -> None:
    row = req.kv.req_pool_idx
    check(row is not None, "the request has no row")
    if not (req.skip_radix_cache_insert or tree_cache.config.has_checkpoints()):
        tree_cache.cache_unfinished_req(req, chunked=chunked)
        return
    if not req.skip_radix_cache_insert:
        tree_cache.checkpoint(req, up_to=req.fill_len)
    req.prefix_indices = tree_cache.req_to_token_pool.req_to_token[row, : req.fill_len].long()


def release_kv_cache(req: Req, tree_cache: Any, is_insert: bool = True) -> None:
    kv, table = req.kv, tree_cache.req_to_token_pool
    if kv.req_pool_idx is not None:
        config, kept = tree_cache.config, kv.kv_committed_len
        check(
            config.speculative or config.strip_thinking_cache or kept == kv.kv_allocated_len,
            "the request has spare slots, but nothing is speculative",
        )
        if req.reasoning_tokens and config.strip_thinking_cache:
            kept = min(kept, len(req.origin_input_ids))
        with getattr(tree_cache, "releasing", nullcontext)():
            _finish(req, tree_cache, is_insert and not req.skip_radix_cache_insert, kept)
            if kv.req_pool_idx is not None:  # Otherwise the cache has taken it over.
                _free_rest(req, max(kept + -kept % config.page_size, kv.cache_protected_len), tree_cache)
    else:
        check(req.extend_refused or tree_cache.supports_mamba(), "the request has no row")
        if (lock := req.lock) is not None:
            tree_cache.dec_lock_ref(req.last_node, lock.to_dec_params())
        if (state := kv.mamba_pool_idx) is not None:
            table.mamba_allocator.free(state.view(1))
        req.lock = kv.mamba_pool_idx = None
    req.prefix_indices, req.extend_refused = None, False


def _finish(req: Req, tree_cache: Any, is_insert: bool, length: int) -> None:
    if not tree_cache.config.has_checkpoints():
        tree_cache.cache_finished_req(req, is_insert, kv_len_to_handle=length)
        return
    req.is_finished = True
    if is_insert:
        tree_cache.checkpoint(req, up_to=length)
    tree_cache.free_kv_row(req.kv, [(req.kv.cache_protected_len, length)])
    lock, req.lock = req.lock, None
    tree_cache.unlock(lock)


def _free_rest(req: Req, start: int, tree_cache: Any) -> None:
    kv, table = req.kv, tree_cache.req_to_token_pool
    if start < kv.kv_allocated_len:
        tree_cache.free_kv_row(kv, [(start, kv.kv_allocated_len)])
    if kv.mamba_pool_idx is not None:
        table.free_mamba_cache(req)
    table.free(req)
    kv.swa_evicted_seqlen = kv.kv_allocated_len = 0
