"""Finds each option's value from what SGLang's own classes do.

A probe is a few calls of the contract. It runs on SGLang, and on the reference under each named value of its option,
and the value with SGLang's outcome is chosen. So a probe cannot excuse any behaviour that no release has.
"""

from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvconform.adapters.sglang.tiers import probes as tiers
from kvconform.contract import (
    Backend,
    Dsv4Config,
    EvictParams,
    HybridReqToTokenConfig,
    InsertParams,
    LifecycleConfig,
    MambaRadixConfig,
    MatchPrefixParams,
    PagedConfig,
    RadixConfig,
    RadixKey,
    Req,
    ReqToTokenConfig,
    SwaConfig,
    SwaRadixConfig,
)
from kvconform.contract.profiles import VALUES, options_of, with_options
from kvconform.devices.simulated import on_host
from kvconform.reference.backend import REFERENCE

Probe = Callable[[Backend], Any]


def fitting_values(option: str, stock: Backend) -> list[str] | None:
    """Gives the values under which the reference does what `stock` does, or None if `stock` cannot run the probe."""
    try:
        seen = PROBES[option](replace(stock, follows_options=True))
    except Exception:  # It lacks the class or is broken. In the latter case, the cases will say how.
        return None
    profiles = {value: with_options(stock.profile, {option: value}) for value in VALUES[option]}
    with on_host():
        return [value for value, name in profiles.items() if PROBES[option](replace(REFERENCE, profile=name)) == seen]


def _extend(backend: Backend, allocator: Any, *lengths: int) -> Tensor:
    ends = torch.tensor(lengths)
    starts, device = torch.zeros_like(ends), backend.device
    last_loc = (starts - 1).to(device)
    slots: Tensor = allocator.alloc_extend(starts.to(device), starts, ends.to(device), ends, last_loc, sum(lengths))
    return slots


def _merge(backend: Backend) -> Any:
    """The first page is released and some later ones are ready. A batch gets the first only if it merges."""
    firsts = []
    for ready in range(2, 8):
        allocator = backend.create(PagedConfig(size=32, page_size=4, need_sort=True))
        slots = allocator.alloc(32)
        allocator.free(slots[-4 * ready :])
        allocator.merge_and_sort_free()
        allocator.free(slots[:4])
        firsts.append(_extend(backend, allocator, 4, 4).tolist()[0])
    return firsts


def _in_a_group(method: str) -> Probe:
    def probe(backend: Backend) -> Any:
        allocator = backend.create(SwaConfig(size=2, size_swa=2, page_size=1))
        slots = allocator.alloc(2)
        allocator.free_group_begin()
        getattr(allocator, method)(slots)
        peers = allocator.translate_loc_from_full_to_swa(slots).tolist()
        return peers if method == "free" else allocator.swa_available_size()

    return probe


def _rows(backend: Backend) -> Any:
    return backend.create(ReqToTokenConfig(size=2, max_context_len=1)).alloc([Req([])])


def _generations(backend: Backend) -> Any:
    table = backend.create(ReqToTokenConfig(size=1, max_context_len=1))
    table.alloc([Req([])])
    table.clear()
    return table.req_generation.tolist()


def _tracking_slots(backend: Backend) -> Any:
    config = HybridReqToTokenConfig(size=2, max_context_len=1, mamba_size=6, enable_mamba_extra_buffer=True)
    backend.create(config).alloc(reqs := [Req([]), Req([])])
    return [req.kv.mamba_pool_idx is not None and int(req.kv.mamba_pool_idx) for req in reqs]


def _spare_page(backend: Backend) -> Any:
    sizes: dict[str, Any] = {"swa_size": 4, "c4_size": 64, "c128_size": 2}
    sizes |= {"swa_page_size": 4, "c4_state_pool_size": 8, "c128_state_pool_size": 128}
    return backend.create(Dsv4Config(compression_ratios=(4,), **sizes)).get_contiguous_buf_infos()[1]


def _insert(cache: Any, *tokens: int, **fields: Any) -> Any:
    slots = cache.token_to_kv_pool_allocator.alloc(len(tokens))
    if fields.get("swa_evicted_seqlen"):
        cache.token_to_kv_pool_allocator.free_swa(slots)
    state = cache.mamba_allocator.alloc(1) if cache.supports_mamba() else None
    return cache.insert(InsertParams(RadixKey(tokens), slots, state, **fields))


def _node_frees(backend: Backend) -> Any:
    cache = backend.create(RadixConfig(size=4, page_size=2))
    allocator = cache.token_to_kv_pool_allocator
    cache.insert(InsertParams(RadixKey([1, 2, 3, 4]), torch.cat([allocator.alloc(2), allocator.alloc(2)][::-1])))
    cache.evict(EvictParams(4))
    return allocator.alloc(4).tolist()


def _duplicates(backend: Backend) -> Any:
    cache = backend.create(RadixConfig(size=8, page_size=2))
    allocator = cache.token_to_kv_pool_allocator
    _insert(cache, 1, 2, 3, 4)
    cache.insert(InsertParams(RadixKey([1, 2, 3, 4]), torch.cat([allocator.alloc(2), allocator.alloc(2)][::-1])))
    return allocator.alloc(4).tolist()


def _hits(backend: Backend) -> Any:
    cache = backend.create(RadixConfig(size=2, page_size=1, eviction_policy="lfu"))
    _insert(cache, 1)
    _insert(cache, 2, chunked=True)
    cache.evict(EvictParams(1))
    return cache.describe_nodes()


def _split(backend: Backend) -> Any:
    cache = backend.create(MambaRadixConfig(size=3, page_size=1, mamba_size=2, mamba_chunk_size=1))
    _insert(cache, 1, 2)
    _insert(cache, 3)
    cache.match_prefix(MatchPrefixParams(RadixKey([1])))
    cache.evict(EvictParams(mamba_num=1))
    return sorted(node.slots for node in cache.describe_nodes())


def _states_on_a_path(backend: Backend) -> Any:
    cache = backend.create(MambaRadixConfig(size=3, page_size=1, mamba_size=2, mamba_chunk_size=1))
    _insert(cache, 1)
    _insert(cache, 1, 2)
    return cache.mamba_evictable_size()


def _lock_on_a_tombstone(backend: Backend) -> Any:
    cache = backend.create(SwaRadixConfig(size=2, size_swa=2, page_size=1, sliding_window_size=1))
    cache.inc_lock_ref(_insert(cache, 1, swa_evicted_seqlen=1).last_device_node)
    _insert(cache, 1)
    return cache.swa_protected_size()


def _stack(backend: Backend, page_size: int = 1, **fields: Any) -> Any:
    return backend.create(LifecycleConfig(size=16, page_size=page_size, max_requests=1, max_context_len=16, **fields))


def _prefilled(stack: Any, *tokens: int) -> Any:
    req = stack.new_request(array("q", tokens))
    stack.admit(req, stack.tree_cache)
    stack.alloc_for_extend([req], [len(tokens)], stack.tree_cache)
    return req


def _states_for_an_extend(backend: Backend) -> Any:
    stack = _stack(backend, mamba_size=2, mamba_chunk_size=1)
    stack.release_kv_cache(_prefilled(stack, 1), stack.tree_cache)
    _prefilled(stack, 2)
    return stack.tree_cache.mamba_evictable_size()


def _tracking_stack(backend: Backend, **fields: Any) -> Any:
    return _stack(backend, 2, mamba_chunk_size=2, mamba_track_interval=2, enable_mamba_extra_buffer=True, **fields)


def _tracked(stack: Any, *tokens: int, decodes: int = 0) -> Any:
    stack.track_extend([req := _prefilled(stack, *tokens)], stack.tree_cache)
    for token in range(decodes):
        req.output_ids.append(token)
        stack.alloc_for_decode([req], stack.tree_cache)
        stack.track_decode([req], [1], stack.tree_cache)
    return req


def _snapshot(backend: Backend) -> Any:
    stack = _tracking_stack(backend, mamba_size=8)
    _insert(stack.tree_cache, 1, 2, 3, 4)
    return _tracked(stack, 1, 2, 5, 6).kv.mamba_last_track_seqlen


def _lazy_slot(backend: Backend) -> Any:
    stack = _tracking_stack(backend, mamba_size=2, enable_mamba_extra_buffer_lazy=True)
    return _tracked(stack, 1, 2, decodes=2).kv.mamba_last_track_seqlen


def _finish(backend: Backend) -> Any:
    """A request with no tracked state may count as a hit. A stripped one has its latest state too deep."""
    cache = (stack := _tracking_stack(backend, mamba_size=8, eviction_policy="lfu")).tree_cache
    _insert(cache, 1, 2)
    _insert(cache, 3, 4)
    req = _tracked(stack, 1, 2, 5)
    cache.match_prefix(MatchPrefixParams(RadixKey([3, 4])))
    stack.release_kv_cache(req, cache)
    cache.evict(EvictParams(1))
    survivors = [node.slots for node in cache.describe_nodes()]
    cache = (stack := _tracking_stack(backend, mamba_size=8, strip_thinking_cache=True)).tree_cache
    (req := _tracked(stack, 1, 2, decodes=2)).reasoning_tokens = 1
    previous = req.kv.mamba_ping_pong_track_buffer.tolist()[0]
    stack.release_kv_cache(req, cache)
    return survivors, previous in [node.mamba_slot for node in cache.describe_nodes()]


def _prompt(backend: Backend) -> Any:
    stack = _stack(backend)
    (req := _prefilled(stack, 1, 2)).output_ids.extend([3, 4])
    stack.alloc_for_decode([req], stack.tree_cache)
    stack.release_kv_cache(req, stack.tree_cache)
    return len(stack.tree_cache.describe_nodes())


def _branch(backend: Backend) -> Any:
    cache = (stack := _stack(backend, size_swa=16, sliding_window_size=1)).tree_cache
    _insert(cache, 1, 2, swa_evicted_seqlen=2)
    stack.maybe_cache_unfinished_req(_prefilled(stack, 1, 2, 3, 4, 5), cache)
    return cache.protected_size(), cache.swa_evictable_size()


def _slide(backend: Backend) -> Any:
    cache = (stack := _stack(backend, page_size=2, size_swa=16, sliding_window_size=3)).tree_cache
    stack.release_kv_cache(_prefilled(stack, 1, 2), cache)
    req, ends = _prefilled(stack, *range(1, 9)), []
    for pre_len in (3, 7):
        stack.free_swa_out_of_window_slots(
            req,
            pre_len,
            sliding_window_size=3,
            page_size=2,
            req_to_token_pool=cache.req_to_token_pool,
            token_to_kv_pool_allocator=cache.token_to_kv_pool_allocator,
            is_chunk_cache=False,
            slide_rule=options_of(backend.profile)["slide_rule"],
        )
        ends.append(req.kv.swa_evicted_seqlen)
    return ends


def _dead_side(backend: Backend) -> Any:
    stack = _stack(backend, page_size=2, size_swa=16, sliding_window_size=2)
    allocator = stack.tree_cache.token_to_kv_pool_allocator
    allocator.free_swa(row := _extend(backend, allocator, 4))
    rule = options_of(backend.profile)["dead_side_rule"]
    stack.free_kv_row_segments(allocator, [(row[:2], 0), (row[2:], 2)], swa_evicted_seqlen=4, dead_side_rule=rule)
    return _extend(backend, allocator, 4).tolist()


PROBES: dict[str, Probe] = {
    "merge_rule": _merge,
    "free_rule": _in_a_group("free"),
    "peer_rule": _in_a_group("free_swa"),
    "row_rule": _rows,
    "generation_rule": _generations,
    "track_rule": _tracking_slots,
    "spare_page_rule": _spare_page,
    "node_free_rule": _node_frees,
    "duplicate_rule": _duplicates,
    "hit_rule": _hits,
    "split_rule": _split,
    "state_rule": _states_on_a_path,
    "lock_rule": _lock_on_a_tombstone,
    "budget_rule": _states_for_an_extend,
    "prompt_rule": _prompt,
    "slide_rule": _slide,
    "branch_rule": _branch,
    "dead_side_rule": _dead_side,
    "snapshot_rule": _snapshot,
    "lazy_rule": _lazy_slot,
    "finish_rule": _finish,
    "write_rule": tiers.writes,
    "chain_rule": tiers.chain,
    "host_lock_rule": tiers.host_locks,
    "refill_rule": tiers.refill,
}
"""Each runs with the values that the earlier ones have found. The other options come from the release."""
