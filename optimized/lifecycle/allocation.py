"""Admission and growth. Lengths live on the host and rows on the device, and nothing here waits for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.caches import EvictParams, KVDemand, MatchPrefixParams
from kvconform.contract.caches.requests import OutOfSlotsError, Req
from kvconform.optimized.caches.keys import request_key
from kvconform.optimized.checks import check
from kvconform.optimized.device import upload

MAMBA_STATE_PER_REQ_PREFIX_CACHE = 3
MAMBA_STATE_PER_REQ_PREFIX_CACHE_LAZY = 2
MAMBA_STATE_PER_REQ_NO_CACHE = 1


def num_tokens_of(req: Req) -> int:
    return len(req.origin_input_ids) + len(req.output_ids)


def available_and_evictable_str(tree_cache: Any) -> str:
    line: str = tree_cache.available_and_evictable_str()
    return line


def evict_from_tree_cache(tree_cache: Any, num_tokens: int) -> None:
    if tree_cache is None or tree_cache.is_chunk_cache():
        return
    allocator = tree_cache.token_to_kv_pool_allocator
    if not tree_cache.supports_swa():
        full, window = num_tokens - allocator.available_size(), 0
    else:
        full, window = num_tokens - allocator.full_available_size(), num_tokens - allocator.swa_available_size()
    if (full > 0 or window > 0) and tree_cache.config.evict_rule == "demand":
        tree_cache.evict_for_alloc(KVDemand(num_tokens, num_tokens * tree_cache.supports_swa()))
    elif full > 0 or window > 0:
        tree_cache.evict_for_alloc(EvictParams(max(full, 0), max(window, 0)))


def admit(req: Req, tree_cache: Any) -> Tensor:
    kv = req.kv
    check(req.lock is None and kv.req_pool_idx is None, "the request is admitted twice")
    key = request_key(req, max(num_tokens_of(req) - 1, 0))
    match = tree_cache.match_prefix(MatchPrefixParams(key, tree_cache.supports_mamba(), req))
    prefix: Tensor = match.device_indices
    req.last_node = match.last_device_node
    req.lock = tree_cache.inc_lock_ref(req.last_node)
    req.prefix_indices, kv.cache_protected_len, req.extend_refused = prefix, prefix.numel(), False
    req.fill_len = kv.kv_committed_len = kv.kv_allocated_len = kv.swa_evicted_seqlen = kv.cache_inserted_len = 0
    req.is_finished = False
    kv.mamba_last_track_seqlen = kv.mamba_prev_track_seqlen = None
    if tree_cache.supports_mamba():
        req.branching_seqlen = match.mamba_branching_seqlen
    elif tree_cache.supports_swa():
        req.branching_seqlen = match.full_kv_hit_length if kv.cache_protected_len < match.full_kv_hit_length else None
    return prefix


def alloc_for_extend(reqs: Sequence[Req], seq_lens: Sequence[int], tree_cache: Any) -> Tensor:
    table = tree_cache.req_to_token_pool
    _check_batch(reqs, seq_lens, table)
    starts = [_prefix_len(req, seq_len) for req, seq_len in zip(reqs, seq_lens, strict=True)]
    newcomers = [(req, req.kv.mamba_pool_idx is None) for req in reqs if req.kv.req_pool_idx is None]
    if tree_cache.supports_mamba():
        _make_room_for_states(reqs, tree_cache)
    for req in reqs:
        req.extend_refused = True
    if (rows := table.alloc(reqs)) is None:
        raise OutOfSlotsError(f"out of request rows or states for {len(reqs)} requests")
    for req, _ in newcomers:
        if req.kv.cache_protected_len:
            table.write((req.kv.req_pool_idx, slice(0, req.kv.cache_protected_len)), req.prefix_indices)
    try:
        slots = _grow(np.array([rows, starts, seq_lens], dtype=np.int64), tree_cache)
    except OutOfSlotsError:
        for req, had_no_state in newcomers:
            _undo_row(req, had_no_state, table)
        raise
    for req, seq_len in zip(reqs, seq_lens, strict=True):
        req.fill_len = req.kv.kv_committed_len = req.kv.kv_allocated_len = seq_len
        req.extend_refused = False
    return slots


def alloc_for_decode(reqs: Sequence[Req], tree_cache: Any) -> Tensor:
    allocator, table = tree_cache.token_to_kv_pool_allocator, tree_cache.req_to_token_pool
    starts = [req.kv.kv_allocated_len for req in reqs]
    ends = [req.kv.kv_committed_len + 1 for req in reqs]
    _check_batch(reqs, ends, table)
    check(sum(ends) == sum(starts) + len(reqs), "a request has spare slots, or no row")
    host = np.array([_rows_of(reqs), starts, ends], dtype=np.int64)
    rows, positions, seq_lens = upload(host, allocator.device)
    evict_from_tree_cache(tree_cache, len(reqs) * allocator.page_size)
    if allocator.page_size == 1:
        slots = allocator.alloc(len(reqs))
    else:
        slots = allocator.alloc_decode(seq_lens, torch.from_numpy(host[2]), table.get_last_loc(rows, positions))
    table.write((rows, positions), granted := _or_raise(slots, len(reqs), tree_cache))
    for req, end in zip(reqs, ends, strict=True):
        req.kv.kv_committed_len = req.kv.kv_allocated_len = end
    return granted


def alloc_for_spec_decode(reqs: Sequence[Req], reserve_lens: Sequence[int], tree_cache: Any) -> Tensor:
    _check_batch(reqs, reserve_lens, tree_cache.req_to_token_pool)
    rows, starts = _rows_of(reqs), [req.kv.kv_allocated_len for req in reqs]
    ends = list(map(max, starts, reserve_lens))
    if ends == starts:
        return torch.empty(0, dtype=torch.int64, device=tree_cache.token_to_kv_pool_allocator.device)
    slots = _grow(np.array([rows, starts, ends], dtype=np.int64), tree_cache)
    for req, end in zip(reqs, ends, strict=True):
        req.kv.kv_allocated_len = end
    return slots


def check_decode_mem(reqs: Sequence[Req], tree_cache: Any) -> bool:
    allocator = tree_cache.token_to_kv_pool_allocator
    need = [req.kv.kv_committed_len & (allocator.page_size - 1) for req in reqs].count(0) * allocator.page_size
    evict_from_tree_cache(tree_cache, need)
    return bool(need <= allocator.available_size())


def _make_room_for_states(reqs: Sequence[Req], tree_cache: Any) -> None:
    table, config = tree_cache.req_to_token_pool, tree_cache.config
    lazy = table.enable_mamba_extra_buffer_lazy
    budget = len(reqs) * (MAMBA_STATE_PER_REQ_PREFIX_CACHE_LAZY if lazy else MAMBA_STATE_PER_REQ_PREFIX_CACHE)
    if config.budget_rule == "exact":
        untracked = sum(req.kv.mamba_ping_pong_track_buffer is None for req in reqs) * table.enable_mamba_extra_buffer
        budget = sum(req.kv.mamba_pool_idx is None for req in reqs) + untracked * (2 - lazy)
    evict_states(budget, tree_cache)


def evict_states(budget: int, tree_cache: Any) -> None:
    """Evicts until so many state slots are free, as far as locks allow."""
    if tree_cache.config.evict_rule == "demand":
        tree_cache.evict_for_alloc(KVDemand(state_slots=budget))
    else:
        free = tree_cache.req_to_token_pool.mamba_allocator.available_size()
        tree_cache.evict_for_alloc(EvictParams(mamba_num=max(budget - free, 0)))


def _check_batch(reqs: Sequence[Req], lengths: Sequence[int], table: Any) -> None:
    check(0 < len(lengths) == len(reqs) == len(set(map(id, reqs))), "a batch is distinct requests, each with a length")
    check(min(lengths) >= 0 and max(lengths) <= table.max_context_len, "a length is outside the request table")


def _rows_of(reqs: Sequence[Req]) -> list[int | None]:
    rows = [req.kv.req_pool_idx for req in reqs]
    check(None not in rows, "a request has no row")
    return rows


def _prefix_len(req: Req, seq_len: int) -> int:
    if req.prefix_indices is None:
        raise IllegalCallError("the request was not admitted")
    length = req.prefix_indices.numel()
    check(req.kv.req_pool_idx is None or req.kv.kv_allocated_len == length, "the row is longer than the prefix")
    check(length <= seq_len <= num_tokens_of(req), "a length is before the prefix's end or past the last token")
    return length


def _grow(host: NDArray[np.int64], tree_cache: Any) -> Tensor:
    """Allocates and writes the new slots.

    The three lines of `host` are the rows, their lengths, and their new lengths.
    """
    allocator, table = tree_cache.token_to_kv_pool_allocator, tree_cache.req_to_token_pool
    counts = host[2] - host[1]
    total = int(counts.sum())
    if allocator.page_size == 1:
        evict_from_tree_cache(tree_cache, total)
        slots = allocator.alloc(total)
    else:
        evict_from_tree_cache(tree_cache, total + len(counts) * allocator.page_size)
        (rows, starts, ends), (_, starts_cpu, ends_cpu) = upload(host, allocator.device), torch.from_numpy(host)
        slots = allocator.alloc_extend(starts, starts_cpu, ends, ends_cpu, table.get_last_loc(rows, starts), total)
    granted = _or_raise(slots, total, tree_cache)
    if len(counts) == 1:
        row, start, end = host[:, 0].tolist()
        table.write((row, slice(start, end)), granted)
    else:
        cells = np.stack([host[0], host[2] - counts.cumsum()]).repeat(counts, axis=1)
        cells[1] += np.arange(total)
        table.write(tuple(upload(cells, allocator.device)), granted)
    return granted


def _or_raise(slots: Tensor | None, count: int, tree_cache: Any) -> Tensor:
    if slots is None:
        raise OutOfSlotsError(f"out of slots for {count} tokens: {tree_cache.available_and_evictable_str()}")
    return slots


def _undo_row(req: Req, had_no_state: bool, table: Any) -> None:
    """Frees the row and the Mamba slots that a refused extend gave. A state that came with the match stays."""
    kv = req.kv
    if had_no_state and kv.mamba_pool_idx is not None:
        table.free_mamba_cache(req)
        kv.mamba_needs_clear = False
    elif (tracks := kv.mamba_ping_pong_track_buffer) is not None:
        table.mamba_allocator.free(tracks[tracks >= 0])
        kv.mamba_ping_pong_track_buffer = kv.mamba_next_track_idx = kv.mamba_last_track_idx = None
    table.free(req)
