"""How a request chooses the depths at which the model saves its Mamba state, and the slots for those states.

The running state moves on with every token, so it is seldom at a depth where a key can end. A tracked state stays.
"""

from collections.abc import Sequence
from typing import Any

from kvconform.contract.caches.requests import Req
from kvconform.contract.lifecycle.tracking import Tracked
from kvconform.reference.indices import as_tensor
from kvconform.reference.lifecycle import preconditions
from kvconform.reference.lifecycle.allocation import make_room_for_states


def track_extend(reqs: Sequence[Req], tree_cache: Any) -> Tracked:
    """Tracks one state in each extend that has a depth for one. Rules: states.track-extend."""
    preconditions.track_extend(reqs, tree_cache)
    depths = {req: depth for req in reqs if (depth := _depth_in_extend(req, tree_cache.config)) is not None}
    for req, depth in depths.items():
        _track(req, depth, tree_cache.req_to_token_pool)
        req.kv.mamba_prev_track_seqlen = None
    return _tracked(reqs, depths)


def _depth_in_extend(req: Req, config: Any) -> int | None:
    """The model's kernel has a state after each whole chunk of the extend, and a key ends at a page edge."""
    assert req.prefix_indices is not None
    start, end, chunk = len(req.prefix_indices), req.fill_len, config.mamba_chunk_size
    depths = [depth for depth in range(start + chunk, end + 1, chunk) if depth % config.page_size == 0]
    tokens_left = len(req.origin_input_ids) + len(req.output_ids) - end
    gives_way = config.snapshot_rule == "prompt_end" and tokens_left < config.checkpoint_grid()
    if req.branching_seqlen in depths and not gives_way:
        return req.branching_seqlen
    return max(depths, default=None)


def track_decode(reqs: Sequence[Req], num_new_tokens: Sequence[int], tree_cache: Any) -> Tracked:
    """Tracks a state for each request whose new tokens reach a point of the grid. Rules: states.track-decode."""
    preconditions.track_decode(reqs, num_new_tokens, tree_cache)
    table, depths = tree_cache.req_to_token_pool, {}
    for req, count in zip(reqs, num_new_tokens, strict=True):
        end = req.kv.kv_committed_len
        if points := [depth for depth in range(end - count + 1, end + 1) if depth % tree_cache.mamba_track_grid == 0]:
            depths[req] = points[-1]
    if table.enable_mamba_extra_buffer_lazy:
        depths = {req: depths[req] for req in _swap_lazy_slots(list(depths), tree_cache)}
    for req, depth in depths.items():
        if req.kv.mamba_next_track_idx != req.kv.mamba_last_track_idx and not table.enable_mamba_extra_buffer_lazy:
            req.kv.mamba_prev_track_seqlen = req.kv.mamba_last_track_seqlen
        _track(req, depth, table)
    return _tracked(reqs, depths)


def _swap_lazy_slots(reqs: list[Req], tree_cache: Any) -> list[Req]:
    """Each request takes a slot for its empty place, and then each frees its old one. It gives those that may track.

    Rules: states.lazy-slot.
    """
    table, evicts = tree_cache.req_to_token_pool, tree_cache.config.lazy_rule == "evict"
    if evicts:
        make_room_for_states(len(reqs), tree_cache)
    new_slots = {req: slot for req in reqs if (slot := table.mamba_allocator.alloc(1)) is not None}
    for req, slot in new_slots.items():
        old_place = req.kv.mamba_next_track_idx
        assert old_place is not None
        table.mamba_allocator.free(as_tensor([_slot_at(req, old_place)]))
        table.set_mamba_ping_pong_slot(req, old_place, -1)
        table.set_mamba_ping_pong_slot(req, 1 - old_place, slot[0])
        req.kv.mamba_next_track_idx = 1 - old_place
    return list(new_slots) if evicts else reqs


def _track(req: Req, depth: int, table: Any) -> None:
    """The state goes to the next place. Unless tracking is lazy, the one after it will go to the other place."""
    kv, place = req.kv, req.kv.mamba_next_track_idx
    assert place is not None
    kv.mamba_last_track_idx, kv.mamba_last_track_seqlen = place, depth
    if not table.enable_mamba_extra_buffer_lazy:
        kv.mamba_next_track_idx = (place + 1) % len(_slots_of(req))


def _tracked(reqs: Sequence[Req], depths: dict[Req, int]) -> Tracked:
    slots = [_slot_at(req, req.kv.mamba_last_track_idx) for req in depths]
    return Tracked([reqs.index(req) for req in depths], list(depths.values()), as_tensor(slots))


def _slots_of(req: Req) -> list[int]:
    assert req.kv.mamba_ping_pong_track_buffer is not None
    return req.kv.mamba_ping_pong_track_buffer.tolist()


def _slot_at(req: Req, place: int | None) -> int:
    assert place is not None
    return _slots_of(req)[place]
