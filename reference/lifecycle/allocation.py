"""How a request gets its prefix, its row and its slots."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from kvconform.contract.caches import EvictParams, KVDemand, MatchPrefixParams, RadixKey
from kvconform.contract.caches.requests import OutOfSlotsError, Req, ReqKv
from kvconform.reference.caches.rows import row_of
from kvconform.reference.indices import as_tensor
from kvconform.reference.lifecycle import preconditions

MAMBA_STATE_PER_REQ_PREFIX_CACHE = 3
"""An extend makes room for so many states for each request: its running state and two tracking slots."""
MAMBA_STATE_PER_REQ_PREFIX_CACHE_LAZY = 2
MAMBA_STATE_PER_REQ_NO_CACHE = 1


def available_and_evictable_str(tree_cache: Any) -> str:
    """Gives one line of sizes for an out-of-memory message."""
    return str(tree_cache.available_and_evictable_str())


def evict_from_tree_cache(tree_cache: Any, num_tokens: int) -> None:
    """Evicts what the full pool and the window pool each lack of `num_tokens` free slots.

    Rules: lifecycle.make-room.
    """
    if tree_cache is None or tree_cache.is_chunk_cache():
        return
    if tree_cache.config.evict_rule == "demand":
        tree_cache.evict_for_alloc(KVDemand(max(num_tokens, 0), max(num_tokens, 0) * tree_cache.supports_swa()))
        return
    allocator = tree_cache.token_to_kv_pool_allocator
    if tree_cache.supports_swa():
        available = [allocator.full_available_size(), allocator.swa_available_size()]
    else:
        available = [allocator.available_size()]
    shortfalls = [max(num_tokens - size, 0) for size in available]
    if any(shortfalls):
        tree_cache.evict_for_alloc(EvictParams(*shortfalls))


def admit(req: Req, tree_cache: Any) -> Tensor:
    """Matches all tokens but the last, locks the match, and gives its slots.

    Rules: lifecycle.admit, lifecycle.locked-prefix.
    """
    preconditions.admit(req)
    # The last token is always computed, since sampling needs its output.
    key = RadixKey([*req.origin_input_ids, *req.output_ids][:-1], req.extra_key, cache_salt=req.cache_salt)
    match = tree_cache.match_prefix(MatchPrefixParams(key, cow_mamba=tree_cache.supports_mamba(), req=req))
    slots: Tensor = match.device_indices
    req.last_node, req.lock = match.last_device_node, tree_cache.inc_lock_ref(match.last_device_node)
    req.prefix_indices, req.fill_len, req.extend_refused = slots.clone(), 0, False
    req.is_finished = False
    req.kv.mamba_last_track_seqlen = req.kv.mamba_prev_track_seqlen = None
    req.kv.cache_protected_len = len(slots)
    req.kv.kv_committed_len = req.kv.kv_allocated_len = req.kv.swa_evicted_seqlen = req.kv.cache_inserted_len = 0
    if tree_cache.supports_mamba():
        req.branching_seqlen = match.mamba_branching_seqlen
    elif tree_cache.supports_swa():
        req.branching_seqlen = match.full_kv_hit_length if match.full_kv_hit_length > len(slots) else None
    return slots


def alloc_for_extend(reqs: Sequence[Req], seq_lens: Sequence[int], tree_cache: Any) -> Tensor:
    """Grows each row from its prefix to its length, commits it, and gives the new slots.

    If there is no room even after eviction, it gives back what it took and raises OutOfSlotsError.

    Rules: lifecycle.grow, lifecycle.reads-back.
    """
    table = tree_cache.req_to_token_pool
    preconditions.extend(reqs, seq_lens, table)
    prefixes = [cast(Tensor, req.prefix_indices) for req in reqs]
    before = [ReqKv(**vars(req.kv)) for req in reqs]
    try:
        _alloc_rows_and_states(reqs, tree_cache)
        slots = _alloc_slots(prefixes, seq_lens, tree_cache)
    except OutOfSlotsError:
        for req, kv in zip(reqs, before, strict=True):
            _undo_allocation(req, kv, table)
            req.extend_refused = True
        raise
    for req, prefix in zip(reqs, prefixes, strict=True):
        if req.kv.kv_allocated_len == 0:  # A row that is in use holds its prefix already.
            _append(req, prefix, table)
    _append_to_rows(reqs, seq_lens, slots, table)
    for req, seq_len in zip(reqs, seq_lens, strict=True):
        req.kv.kv_committed_len = req.fill_len = seq_len
        req.extend_refused = False
    return slots


def alloc_for_decode(reqs: Sequence[Req], tree_cache: Any) -> Tensor:
    """Grows each row by one slot, commits it, and gives the new slots. Rules: lifecycle.grow."""
    allocator, table = tree_cache.token_to_kv_pool_allocator, tree_cache.req_to_token_pool
    seq_lens = [req.kv.kv_committed_len + 1 for req in reqs]
    preconditions.decode(reqs, seq_lens, table)

    evict_from_tree_cache(tree_cache, allocator.page_size * len(reqs))
    rows, lengths = torch.tensor([req.kv.req_pool_idx for req in reqs]), as_tensor(seq_lens)
    if allocator.page_size == 1:
        slots = _slots_or_error(allocator.alloc(len(reqs)), tree_cache)
    else:
        slots = _slots_or_error(
            allocator.alloc_decode(lengths, lengths, table.get_last_loc(rows, lengths - 1)), tree_cache
        )
    table.write((rows, lengths - 1), slots)
    for req, seq_len in zip(reqs, seq_lens, strict=True):
        req.kv.kv_committed_len = req.kv.kv_allocated_len = seq_len
    return slots


def alloc_for_spec_decode(reqs: Sequence[Req], reserve_lens: Sequence[int], tree_cache: Any) -> Tensor:
    """Grows each row to at least its length, and commits nothing. Rules: lifecycle.grow."""
    table = tree_cache.req_to_token_pool
    preconditions.batch(reqs, reserve_lens, table)
    rows = [row_of(req.kv, table) for req in reqs]
    seq_lens = [max(len(row), length) for row, length in zip(rows, reserve_lens, strict=True)]
    if seq_lens == [len(row) for row in rows]:
        return as_tensor([])
    slots = _alloc_slots(rows, seq_lens, tree_cache)
    _append_to_rows(reqs, seq_lens, slots, table)
    return slots


def check_decode_mem(reqs: Sequence[Req], tree_cache: Any) -> bool:
    """Evicts for a page per request whose last page is full, and says whether that much is free.

    Rules: lifecycle.make-room.
    """
    allocator = tree_cache.token_to_kv_pool_allocator
    needed = sum(allocator.page_size for req in reqs if req.kv.kv_committed_len % allocator.page_size == 0)
    evict_from_tree_cache(tree_cache, needed)
    return bool(allocator.available_size() >= needed)


def make_room_for_states(count: int, tree_cache: Any) -> None:
    """Evicts what the Mamba allocator lacks of so many free slots. Rules: lifecycle.make-room."""
    if tree_cache.config.evict_rule == "demand":
        tree_cache.evict_for_alloc(KVDemand(state_slots=count))
    elif (shortfall := count - tree_cache.req_to_token_pool.mamba_allocator.available_size()) > 0:
        tree_cache.evict_for_alloc(EvictParams(mamba_num=shortfall))


def _alloc_rows_and_states(reqs: Sequence[Req], tree_cache: Any) -> None:
    table = tree_cache.req_to_token_pool
    if tree_cache.supports_mamba():
        make_room_for_states(_state_budget(reqs, table, tree_cache.config.budget_rule), tree_cache)
    if table.alloc(reqs) is None:
        raise OutOfSlotsError(f"too few request rows or states for a batch of {len(reqs)}")


def _state_budget(reqs: Sequence[Req], table: Any, budget_rule: str | None) -> int:
    """Counts the Mamba slots that an extend makes room for."""
    if budget_rule == "exact":
        return sum(_lacking_states(req.kv, table) for req in reqs)
    lazy = table.enable_mamba_extra_buffer_lazy
    return len(reqs) * (MAMBA_STATE_PER_REQ_PREFIX_CACHE_LAZY if lazy else MAMBA_STATE_PER_REQ_PREFIX_CACHE)


def _lacking_states(kv: ReqKv, table: Any) -> int:
    """Counts the Mamba slots that the table would give this request."""
    lacks_tracking = table.enable_mamba_extra_buffer and kv.mamba_ping_pong_track_buffer is None
    return int(kv.mamba_pool_idx is None) + int(lacks_tracking) * (1 if table.enable_mamba_extra_buffer_lazy else 2)


def _undo_allocation(req: Req, before: ReqKv, table: Any) -> None:
    """Frees whichever of a state slot, tracking slots and a row the request has gained since `before`."""
    kv = req.kv
    if before.mamba_pool_idx is None and kv.mamba_pool_idx is not None:
        table.free_mamba_cache(req)
    if before.mamba_ping_pong_track_buffer is None and kv.mamba_ping_pong_track_buffer is not None:
        table.mamba_allocator.free(kv.mamba_ping_pong_track_buffer[kv.mamba_ping_pong_track_buffer != -1])
    if before.req_pool_idx is None and kv.req_pool_idx is not None:
        table.free(req)
    vars(kv).update(vars(before))


def _alloc_slots(rows: list[Tensor], seq_lens: Sequence[int], tree_cache: Any) -> Tensor:
    """Makes room, and takes the slots that grow each row to its length. It allows for a spare page per row."""
    allocator, prefix_lens = tree_cache.token_to_kv_pool_allocator, [len(row) for row in rows]
    num_tokens = sum(seq_lens) - sum(prefix_lens)
    if allocator.page_size == 1:
        evict_from_tree_cache(tree_cache, num_tokens)
        return _slots_or_error(allocator.alloc(num_tokens), tree_cache)
    evict_from_tree_cache(tree_cache, num_tokens + allocator.page_size * len(rows))
    lengths = as_tensor(prefix_lens), as_tensor(prefix_lens), as_tensor(seq_lens), as_tensor(seq_lens)
    return _slots_or_error(allocator.alloc_extend(*lengths, as_tensor(map(_last_slot, rows)), num_tokens), tree_cache)


def _last_slot(row: Tensor) -> int:
    return int(row[-1]) if len(row) else -1


def _slots_or_error(slots: Tensor | None, tree_cache: Any) -> Tensor:
    if slots is None:
        raise OutOfSlotsError(f"too few slots ({available_and_evictable_str(tree_cache)})")
    return slots


def _append_to_rows(reqs: Sequence[Req], seq_lens: Sequence[int], slots: Tensor, table: Any) -> None:
    for req, seq_len in zip(reqs, seq_lens, strict=True):
        count = seq_len - req.kv.kv_allocated_len
        _append(req, slots[:count], table)
        slots = slots[count:]


def _append(req: Req, slots: Tensor, table: Any) -> None:
    start = req.kv.kv_allocated_len
    table.write((req.kv.req_pool_idx, slice(start, start + len(slots))), slots)
    req.kv.kv_allocated_len += len(slots)
