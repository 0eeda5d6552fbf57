"""Frees of parts of a row. All bounds are host numbers, and the slots are views of the request table."""

from collections.abc import Sequence
from typing import Any

import torch

from kvconform.contract.allocators import Segment
from kvconform.contract.caches.configs import DeadSideRule, NodeFreeRule, SlideRule
from kvconform.contract.caches.requests import Req
from kvconform.contract.pools import ReqToTokenPool
from kvconform.optimized.allocators.counted import takes_firsts
from kvconform.optimized.allocators.swa import SwaAllocator
from kvconform.optimized.checks import check


def shares_buffer(allocator: Any) -> bool:
    """Says whether this is a unified allocator, which has page tables in place of a mapping."""
    return hasattr(allocator, "transfer_swa_pages")


def _counts_peers(allocator: Any) -> bool:
    """Says whether this is a window allocator in which a request's lengths tell which of its pages have peers."""
    return takes_firsts(allocator, SwaAllocator) and not allocator.mapping_was_edited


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
    kv, allocator = req.kv, token_to_kv_pool_allocator
    if kv.req_pool_idx is None:
        return
    keep_from = pre_len - sliding_window_size
    if keep_from <= kv.swa_evicted_seqlen and slide_rule != "always":
        return
    if not is_chunk_cache:
        keep_from -= -sliding_window_size % page_size if slide_rule == "whole_pages" else 0
        keep_from = min(keep_from, pre_len - page_size, keep_from if retain_floor is None else retain_floor)
    keep_from &= -page_size
    check(keep_from <= kv.kv_committed_len, "the window starts past the committed length")
    gone = kv.swa_evicted_seqlen = max(kv.swa_evicted_seqlen, kv.cache_protected_len)
    if keep_from > gone:
        slots = req_to_token_pool.req_to_token[kv.req_pool_idx, gone:keep_from]
        if shares_buffer(allocator):
            allocator.free_swa(slots, start_pos=gone)
        elif node_free_rule == "row_order":
            allocator.free_swa_segment(slots, start_pos=gone)
        elif _counts_peers(allocator) and page_size == allocator.page_size and not gone % page_size:
            allocator.free_swa_firsts(allocator.firsts_of(slots), in_row_order=False)
            allocator.settle()
        else:  # One slot stands for its page.
            allocator.free_swa(slots[::page_size])
        kv.swa_evicted_seqlen = keep_from


def free_kv_row_segments(
    allocator: Any, segments: Sequence[Segment], *, swa_evicted_seqlen: int, dead_side_rule: DeadSideRule = "joined"
) -> None:
    dead, alive = _cut_at(swa_evicted_seqlen, segments, allocator.page_size)
    if dead:
        if dead_side_rule == "segments":
            allocator.free_full_segments(dead)
        else:
            allocator.free_full(torch.cat([slots for slots, _ in dead]) if len(dead) > 1 else dead[0][0])
    if alive:
        allocator.free_segments(alive)


def free_own_segments(allocator: Any, segments: Sequence[Segment], edge: int, dead_side_rule: DeadSideRule) -> None:
    """Is `free_kv_row_segments` for a request's own slots, which have peers from `edge` on and none before."""
    page_size = allocator.page_size
    if not _counts_peers(allocator) or any(start % page_size for _, start in segments):
        free_kv_row_segments(allocator, segments, swa_evicted_seqlen=edge, dead_side_rule=dead_side_rule)
        return
    dead, alive = ([allocator.firsts_of(slots) for slots, _ in side] for side in _cut_at(edge, segments, page_size))
    for firsts in [torch.cat(dead)] if len(dead) > 1 and dead_side_rule == "joined" else dead:
        allocator.free_full_firsts(firsts, in_row_order=dead_side_rule == "segments")
    allocator.settle()
    for firsts in alive:
        allocator.free_firsts(firsts, in_row_order=True)
    allocator.settle()


def _cut_at(edge: int, segments: Sequence[Segment], page_size: int) -> tuple[list[Segment], list[Segment]]:
    """Gives the parts of the segments before a position, and those from it on."""
    filled = [(slots, start) for slots, start in segments if slots.numel()]
    dead = [(slots[: edge - start], start) for slots, start in filled if start < edge]
    alive = [
        (slots, start) if start >= edge else (slots[edge - start :], edge)
        for slots, start in filled
        if start + slots.numel() > edge
    ]
    check(not (dead and alive and edge % page_size), "swa_evicted_seqlen is inside a page")
    return dead, alive
