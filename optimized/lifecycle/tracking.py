"""Tracking of Mamba states. Depths are host numbers and slots stay on the device, so only an eviction waits for it."""

from collections.abc import Sequence
from typing import Any

import torch

from kvconform.contract.caches.requests import Req
from kvconform.contract.lifecycle.tracking import Tracked
from kvconform.optimized.checks import check
from kvconform.optimized.lifecycle.allocation import evict_states, num_tokens_of


def track_extend(reqs: Sequence[Req], tree_cache: Any) -> Tracked:
    kvs, config = _checked(reqs, tree_cache), tree_cache.config
    check(all(req.fill_len == req.kv.kv_committed_len for req in reqs), "a request has decoded since its extend")
    chunk, page, grid = config.mamba_chunk_size, config.page_size, config.checkpoint_grid()
    least_tail = grid if config.snapshot_rule == "prompt_end" else 0
    depths = {}
    for at, req in enumerate(reqs):
        start, end, branch = len(req.prefix_indices), req.fill_len, req.branching_seqlen or 0  # type: ignore[arg-type]
        last = end - (end - start) % chunk
        if start < branch <= end and not (branch - start) % chunk and num_tokens_of(req) - end >= least_tail:
            last = branch
        # The offsets in a page repeat after one grid.
        if depth := next((each for each in range(last, max(start, last - grid), -chunk) if not each % page), 0):
            depths[at], kvs[at].mamba_prev_track_seqlen = depth, None
    return _advance(kvs, depths, tree_cache.req_to_token_pool)


def track_decode(reqs: Sequence[Req], num_new_tokens: Sequence[int], tree_cache: Any) -> Tracked:
    """Most steps track nothing, and then launch nothing."""
    kvs, table, grid = _checked(reqs, tree_cache), tree_cache.req_to_token_pool, tree_cache.mamba_track_grid
    check(len(num_new_tokens) == len(reqs), "each request needs a number of new tokens")
    depths = {}
    for at, (req, count) in enumerate(zip(reqs, num_new_tokens, strict=True)):
        end = req.kv.kv_committed_len
        check(0 <= count <= end - req.fill_len, "the new tokens are not among those committed since the extend")
        if end % grid < count:
            depths[at] = end - end % grid
    if not table.enable_mamba_extra_buffer_lazy:
        for kv in map(kvs.__getitem__, depths):
            if len(kv.mamba_ping_pong_track_buffer) == 2:
                kv.mamba_prev_track_seqlen = kv.mamba_last_track_seqlen
    elif depths:
        served = _replace_slots([reqs[at] for at in depths], tree_cache)
        if tree_cache.config.lazy_rule == "evict":
            depths = dict(list(depths.items())[:served])
    return _advance(kvs, depths, table)


def _replace_slots(reqs: list[Any], tree_cache: Any) -> int:
    """Gives a new slot to as many of the first requests as it can, in one allocation and one free, and counts them."""
    table = tree_cache.req_to_token_pool
    if tree_cache.config.lazy_rule == "evict":
        evict_states(len(reqs), tree_cache)
    if served := reqs[: table.mamba_allocator.available_size()]:
        old = torch.stack([req.kv.mamba_ping_pong_track_buffer[req.kv.mamba_next_track_idx] for req in served])
        for req, slot in zip(served, table.mamba_allocator.alloc(len(served)), strict=True):
            table.set_mamba_ping_pong_slot(req, req.kv.mamba_next_track_idx, -1)
            req.kv.mamba_next_track_idx ^= 1
            table.set_mamba_ping_pong_slot(req, req.kv.mamba_next_track_idx, slot)
        table.mamba_allocator.free(old)
    return len(served)


def _advance(kvs: list[Any], depths: dict[int, int], table: Any) -> Tracked:
    slots = []
    for at, depth in depths.items():
        kv = kvs[at]
        tracks, place = kv.mamba_ping_pong_track_buffer, kv.mamba_next_track_idx
        slots.append(tracks[place])
        kv.mamba_last_track_seqlen, kv.mamba_last_track_idx = depth, place
        kv.mamba_next_track_idx = place if table.enable_mamba_extra_buffer_lazy else len(tracks) - 1 - place
    stacked = torch.stack(slots).long() if slots else table.req_to_token.new_empty(0, dtype=torch.int64)
    return Tracked(list(depths), list(depths.values()), stacked)


def _checked(reqs: Sequence[Req], tree_cache: Any) -> list[Any]:
    check(getattr(tree_cache, "mamba_track_grid", None) is not None, "the cache has no mamba_track_interval")
    check(len(set(map(id, reqs))) == len(reqs), "a request is repeated")
    kvs = [req.kv for req in reqs]
    check(all(kv.mamba_ping_pong_track_buffer is not None for kv in kvs), "a request has no tracking slots")
    return kvs
