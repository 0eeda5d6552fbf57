"""How a request gives up parts of its row. Both the caches and the lifecycle call these."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.allocators import Segment
from kvconform.contract.caches.configs import DeadSideRule
from kvconform.contract.caches.requests import Req, ReqKv
from kvconform.contract.pools import ReqToTokenPool
from kvconform.reference.preconditions import require


def page_align_floor(length: int, page_size: int) -> int:
    return length - length % page_size


def row_of(kv: ReqKv, req_to_token_pool: ReqToTokenPool | None) -> Tensor:
    """A copy of the request's slots, up to its allocated length."""
    if kv.req_pool_idx is None or req_to_token_pool is None:
        raise IllegalCallError("the request holds no row")
    return req_to_token_pool.req_to_token[kv.req_pool_idx, : kv.kv_allocated_len].long()


def is_unified(allocator: Any) -> bool:
    """Its two sides share one buffer, and page tables stand in for the mapping."""
    return hasattr(allocator, "transfer_swa_pages")


def free_swa_out_of_window_slots(
    req: Req,
    pre_len: int,
    *,
    sliding_window_size: int,
    page_size: int,
    req_to_token_pool: ReqToTokenPool,
    token_to_kv_pool_allocator: Any,
    is_chunk_cache: bool = False,
    retain_floor: int | None = None,
) -> None:
    kv = req.kv
    if kv.req_pool_idx is None:
        return
    if is_chunk_cache:
        limit = pre_len - sliding_window_size
    else:
        # At least a page stays, so that the leaf which this row will become is not all tombstone.
        limit = pre_len - max(sliding_window_size, page_size)
        if retain_floor is not None:
            limit = min(limit, retain_floor)
    start = max(kv.swa_evicted_seqlen, kv.cache_protected_len)
    end = max(start, page_align_floor(limit, page_size))
    require(end <= kv.kv_committed_len, f"the window would start at {end}, past the computed part of the row")

    slots = row_of(kv, req_to_token_pool)[start:end]
    if start < end and is_unified(token_to_kv_pool_allocator):
        token_to_kv_pool_allocator.free_swa(slots, start_pos=start)
    elif start < end:
        token_to_kv_pool_allocator.free_swa(slots)
    kv.swa_evicted_seqlen = end


def free_kv_row_segments(
    allocator: Any, segments: Sequence[Segment], *, swa_evicted_seqlen: int, dead_side_rule: DeadSideRule = "joined"
) -> None:
    """The *dead* side of a row lies before `swa_evicted_seqlen`, and has no window slots."""
    dead, alive = [], []
    for slots, start in segments:
        cut = max(swa_evicted_seqlen - start, 0)
        if len(slots[:cut]):
            dead.append((slots[:cut], start))
        if len(slots[cut:]):
            alive.append((slots[cut:], start + cut))
    if dead and alive:
        require(swa_evicted_seqlen % allocator.page_size == 0, f"swa_evicted_seqlen {swa_evicted_seqlen} splits a page")

    if dead and dead_side_rule == "joined":
        allocator.free_full(torch.cat([slots for slots, _ in dead]))
    elif dead:
        allocator.free_full_segments(dead)
    if alive:
        allocator.free_segments(alive)
