"""How a request gives up parts of its row. Both the caches and the lifecycle call these."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvconform.contract.allocators import Segment
from kvconform.contract.caches.configs import DeadSideRule, NodeFreeRule, SlideRule
from kvconform.contract.caches.requests import Req, ReqKv
from kvconform.contract.pools import ReqToTokenPool
from kvconform.reference.caches import preconditions


def page_align_floor(length: int, page_size: int) -> int:
    """Rounds a length down to whole pages. Rules: lifecycle.page-info."""
    return length - length % page_size


def row_of(kv: ReqKv, req_to_token_pool: ReqToTokenPool | None) -> Tensor:
    """Gives a copy of the request's slots, up to its allocated length."""
    preconditions.has_row(kv, req_to_token_pool)
    assert req_to_token_pool is not None
    return req_to_token_pool.req_to_token[kv.req_pool_idx, : kv.kv_allocated_len].long()


def is_unified(allocator: Any) -> bool:
    """Says whether this is a unified allocator, which has page tables in place of a mapping."""
    return hasattr(allocator, "transfer_swa_pages")


def free_window(allocator: Any, slots: Tensor, node_free_rule: NodeFreeRule | None) -> None:
    """Frees the window pages of whole pages of a row. A unified allocator has no call that keeps the row's order."""
    if node_free_rule == "row_order" and not is_unified(allocator):
        allocator.free_swa_segment(slots, start_pos=0)
    else:
        allocator.free_swa(slots)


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
    slide_rule: SlideRule = "always",
    node_free_rule: NodeFreeRule = "sorted",
) -> None:
    """Frees the request's own window pages that lie before the window of position `pre_len`. Rules: lifecycle.slide."""
    kv = req.kv
    if kv.req_pool_idx is None:
        return
    if slide_rule != "always" and pre_len - sliding_window_size <= kv.swa_evicted_seqlen:
        return
    if is_chunk_cache:
        limit = pre_len - sliding_window_size
    else:
        # At least a page stays, so that the leaf which this row will become is not all tombstone.
        kept = max(sliding_window_size, page_size)
        if slide_rule == "whole_pages":
            kept += -kept % page_size
        limit = pre_len - kept
        if retain_floor is not None:
            limit = min(limit, retain_floor)
    start = max(kv.swa_evicted_seqlen, kv.cache_protected_len)
    end = max(start, page_align_floor(limit, page_size))
    preconditions.slide_window(kv, end)

    slots = row_of(kv, req_to_token_pool)[start:end]
    if start < end and is_unified(token_to_kv_pool_allocator):
        token_to_kv_pool_allocator.free_swa(slots, start_pos=start)
    elif start < end:
        free_window(token_to_kv_pool_allocator, slots, node_free_rule)
    kv.swa_evicted_seqlen = end


def free_kv_row_segments(
    allocator: Any, segments: Sequence[Segment], *, swa_evicted_seqlen: int, dead_side_rule: DeadSideRule = "joined"
) -> None:
    """Frees pieces of one row: first their *dead* side, and then the rest.

    The dead side lies before `swa_evicted_seqlen`, and has no window slots.

    Rules: lifecycle.release, cache.free-order.
    """
    dead, alive = [], []
    for slots, start in segments:
        cut = max(swa_evicted_seqlen - start, 0)
        if len(slots[:cut]):
            dead.append((slots[:cut], start))
        if len(slots[cut:]):
            alive.append((slots[cut:], start + cut))
    preconditions.free_both_sides(dead, alive, swa_evicted_seqlen, allocator)
    if dead:
        free_dead_side = _free_joined if dead_side_rule == "joined" else _free_as_segments
        free_dead_side(allocator, dead)
    if alive:
        allocator.free_segments(alive)


def _free_joined(allocator: Any, dead: list[Segment]) -> None:
    """Up to SGLang 0.5.19, where `dead_side_rule` is "joined", the dead pieces are freed as one list of slots."""
    allocator.free_full(torch.cat([slots for slots, _ in dead]))


def _free_as_segments(allocator: Any, dead: list[Segment]) -> None:
    """From SGLang 0.5.20 on, where `dead_side_rule` is "segments", they are freed one after the other."""
    allocator.free_full_segments(dead)
