"""What the cases cannot show of the caches and the lifecycle: sizes past the reference's reach, and the checks."""

import sys
from array import array
from dataclasses import replace

import pytest
import torch

from kvconform.backends import load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.contract.caches import EvictParams, InsertParams, MatchPrefixParams, RadixKey
from kvconform.contract.caches.configs import MambaRadixConfig, RadixConfig, SwaRadixConfig
from kvconform.contract.caches.requests import OutOfSlotsError
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.engine.runner import run
from kvconform.optimized import lifecycle

REFERENCE, TORCH = load_backend("reference"), load_backend("torch", "cpu")
CASES = {case.id: case for case in all_cases() if case.id.startswith(("cache.", "lifecycle/"))}
both = pytest.mark.parametrize("backend", [REFERENCE, TORCH], ids=lambda backend: backend.name)


def put(cache, tokens):
    key, slots = RadixKey(array("q", tokens)), cache.token_to_kv_pool_allocator.alloc(len(tokens))
    state = cache.mamba_allocator.alloc(1) if cache.supports_mamba() else None
    return key, slots, cache.insert(InsertParams(key, slots, state)).last_device_node


@pytest.mark.parametrize(
    "config",
    [
        RadixConfig(size=100_000, page_size=1),
        SwaRadixConfig(size=3000, size_swa=3000, sliding_window_size=3000, page_size=1),
        MambaRadixConfig(size=3000, mamba_size=1, page_size=1),
    ],
    ids=lambda config: config.component,
)
def test_a_chain_needs_no_recursion(config):
    cache, length = TORCH.create(config), config.size
    key, slots, leaf = put(cache, range(length))
    whole = [leaf]
    while whole:  # Matches would split it too, but each returns its whole prefix, which is quadratic in all.
        node = whole.pop()
        if (size := node.end - node.start) > 1:
            whole += [cache._split(node, size // 2), node]
    assert len(cache.describe_nodes()) == length

    match = cache.match_prefix(MatchPrefixParams(key))
    assert torch.equal(match.device_indices, slots)
    lock = cache.inc_lock_ref(match.last_device_node)
    state = torch.tensor([1]) if cache.supports_mamba() else None
    assert cache.insert(InsertParams(key, slots, state, prev_prefix_len=length)).prefix_len == length
    assert cache.evict(EvictParams(length)).num_tokens_evicted == 0
    cache.dec_lock_ref(match.last_device_node, lock.to_dec_params())
    assert cache.evict(EvictParams(length)).num_tokens_evicted == length
    assert cache.token_to_kv_pool_allocator.available_size() == length


def test_an_eviction_makes_the_same_calls_in_a_tree_of_any_size():
    def calls_to_evict(num_leaves):
        cache, events = TORCH.create(RadixConfig(size=num_leaves, page_size=1, eviction_policy="slru")), []
        for token in range(num_leaves):
            put(cache, [token])
        cache.evict(EvictParams(1))
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            cache.evict(EvictParams(5))
        finally:
            sys.setprofile(None)
        return len(events)

    assert 0 < calls_to_evict(20) == calls_to_evict(2000)


def test_the_heap_does_not_grow_with_the_number_of_matches():
    cache = TORCH.create(RadixConfig(size=4, page_size=1))
    key, _, _ = put(cache, [1, 2])
    for _ in range(1000):
        cache.match_prefix(MatchPrefixParams(key))
    assert len(cache._leaves._heap) < 100


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "/trace/" in name and case.level == "deep"])
def test_the_traces_of_the_deep_level_match_on_torch(name):
    assert run(CASES[name].scenario(0), REFERENCE, TORCH).failure is None


def served(backend, size=8):
    stack = backend.create(LifecycleConfig(size=size, page_size=4, max_requests=2, max_context_len=16))
    req = stack.new_request(array("q", range(6)))
    stack.admit(req, stack.tree_cache)
    return stack, stack.tree_cache, req


@both
def test_a_refusal_says_what_is_free(backend):
    stack, cache, req = served(backend, size=4)
    with pytest.raises(OutOfSlotsError, match=r"available\D+4\D+evictable\D+0") as refusal:
        stack.alloc_for_extend([req], [6], cache)
    assert stack.available_and_evictable_str(cache) in str(refusal.value)
    stack.evict_from_tree_cache(None, 4)


@both
def test_a_release_frees_nothing_more_once_the_cache_has_the_row(backend):
    stack, cache, req = served(backend)
    stack.alloc_for_extend([req], [6], cache)
    cache.cache_finished_req = lambda req, *_, **__: setattr(req.kv, "req_pool_idx", None)
    stack.release_kv_cache(req, cache)
    assert (cache.token_to_kv_pool_allocator.available_size(), cache.req_to_token_pool.available_size()) == (0, 1)


def restores_nothing(req, *_):
    req.kv.retraction_backup = None


def forgets_the_spare_slots(req, cache, is_insert=True):
    req.kv.kv_allocated_len = req.kv.kv_committed_len
    lifecycle.release_kv_cache(req, cache, is_insert)


def keeps_its_lock(req, cache, is_insert=True):
    cache.inc_lock_ref(req.last_node)
    lifecycle.release_kv_cache(req, cache, is_insert)


def ignores_the_namespace(req, cache):
    own, req.extra_key = req.extra_key, None
    try:
        return lifecycle.admit(req, cache)
    finally:
        req.extra_key = own


@pytest.mark.parametrize(
    ("function", "planted", "stack", "rule"),
    [
        ("retraction_restore", restores_nothing, "unified", "lifecycle.reads-back"),
        ("retraction_restore", restores_nothing, "mamba", "lifecycle.reads-back"),
        ("admit", ignores_the_namespace, "token", "lifecycle.reads-back"),
        ("release_kv_cache", forgets_the_spare_slots, "paged-speculative", "cache.one-owner"),
        ("release_kv_cache", keeps_its_lock, "swa", "lifecycle.locked-prefix"),
    ],
)
def test_the_invariants_catch_a_fault_that_both_sides_share(function, planted, stack, rule):
    faulty = TORCH.with_class("lifecycle", type("Faulty", (lifecycle.Lifecycle,), {function: staticmethod(planted)}))
    scenario = CASES[f"lifecycle/scheduler/{stack}-long"].scenario(0)
    assert run(scenario, replace(faulty, name="twin"), faulty).failure.rule.id == rule
