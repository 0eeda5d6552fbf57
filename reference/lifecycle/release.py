"""How a request shares its row and gives it up."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvconform.contract.caches.requests import Req
from kvconform.reference.caches.rows import row_of
from kvconform.reference.indices import as_list
from kvconform.reference.lifecycle import preconditions


def kv_to_page_indices(kv_indices: Tensor, page_size: int) -> NDArray[np.integer[Any]]:
    """Gives the pages of a row, the last of which may be partly filled. Rules: lifecycle.page-info."""
    pages = [slot // page_size for slot in as_list(kv_indices)[::page_size]]
    return np.array(pages, dtype=kv_indices.numpy().dtype)


def kv_to_page_num(num_kv_indices: int, page_size: int) -> int:
    """Counts the pages of a row of so many slots. Rules: lifecycle.page-info."""
    return len(range(0, num_kv_indices, page_size))


def maybe_cache_unfinished_req(req: Req, tree_cache: Any, *, chunked: bool = False) -> None:
    """Makes the row the prefix of the next extend, and shares it unless the request skips the tree.

    Rules: lifecycle.share.
    """
    row = row_of(req.kv, tree_cache.req_to_token_pool)
    if req.skip_radix_cache_insert:  # The next chunk must still start where this one ended.
        req.prefix_indices = row[: req.fill_len]
    elif tree_cache.config.has_checkpoints():
        tree_cache.checkpoint(req, up_to=req.fill_len)
        req.prefix_indices = row_of(req.kv, tree_cache.req_to_token_pool)[: req.fill_len]
    else:
        tree_cache.cache_unfinished_req(req, chunked=chunked)


def release_kv_cache(req: Req, tree_cache: Any, is_insert: bool = True) -> None:
    """Gives up the request's slots, lock, states and row. With `is_insert` the tree keeps what it can.

    Rules: lifecycle.release.
    """
    preconditions.release(req, tree_cache)
    if req.kv.req_pool_idx is None:
        _release_without_row(req, tree_cache)
    else:
        _release_row(req, tree_cache, is_insert and not req.skip_radix_cache_insert)
    req.prefix_indices, req.extend_refused = None, False


def _release_without_row(req: Req, tree_cache: Any) -> None:
    if req.lock is not None:
        tree_cache.dec_lock_ref(req.last_node, req.lock.to_dec_params())
        req.lock = None
    if req.kv.mamba_pool_idx is not None:
        tree_cache.req_to_token_pool.mamba_allocator.free(req.kv.mamba_pool_idx.reshape(1))
        req.kv.mamba_pool_idx = None


def _finish_with_checkpoint(req: Req, tree_cache: Any, is_insert: bool, length: int) -> None:
    req.is_finished = True
    if is_insert:
        tree_cache.checkpoint(req, up_to=length)
    tree_cache.free_kv_row(req.kv, [(req.kv.cache_protected_len, length)])
    tree_cache.unlock(req.lock)
    req.lock = None


def _release_row(req: Req, tree_cache: Any, is_insert: bool) -> None:
    kv, config, table = req.kv, tree_cache.config, tree_cache.req_to_token_pool
    length = kv.kv_committed_len
    if config.strip_thinking_cache and req.reasoning_tokens > 0:
        length = min(length, len(req.origin_input_ids))
    if config.has_checkpoints():
        _finish_with_checkpoint(req, tree_cache, is_insert, length)
    else:
        tree_cache.cache_finished_req(req, is_insert=is_insert, kv_len_to_handle=length)
    if kv.req_pool_idx is None:  # The cache has taken over the row.
        return

    # The page that holds position `length - 1` is dealt with. A resumed request's match may reach further still.
    spare_from = max(kv_to_page_num(length, config.page_size) * config.page_size, kv.cache_protected_len)
    tree_cache.free_kv_row(kv, [(spare_from, kv.kv_allocated_len)])
    if kv.mamba_pool_idx is not None:
        table.free_mamba_cache(req)
    table.free(req)
    kv.kv_allocated_len = kv.swa_evicted_seqlen = 0
