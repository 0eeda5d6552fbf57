"""The depth of a Mamba state, through the public classes and with a model of this file's own."""

from array import array
from dataclasses import replace

import pytest

from kvconform.backends import load_backend
from kvconform.conformance.lifecycle.states import stories
from kvconform.contract import IllegalCallError, LifecycleConfig, MambaRadixConfig, Req
from kvconform.contract.pools.hybrid_linear import HybridLinearConfig
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.runner import run
from kvconform.reference.backend import REFERENCE

TORCH = load_backend("torch", "cpu")
BOTH = pytest.mark.parametrize("backend", [REFERENCE, TORCH], ids=lambda backend: backend.name)
SIZES = {"size": 64, "max_requests": 2, "max_context_len": 32, "mamba_size": 8}
TRACKING = {"enable_mamba_extra_buffer": True, "mamba_chunk_size": 2, "mamba_track_interval": 2}


def states_of(stack):
    return stack.tree_cache.req_to_token_pool.mamba_pool.mamba_cache.temporal[0, :, 0]


def prefilled(stack, tokens):
    """The model's state is the sum of the tokens."""
    req, cache = Req(array("q", tokens)), stack.tree_cache
    stack.admit(req, cache)
    stack.alloc_for_extend([req], [len(tokens)], cache)
    states_of(stack)[req.kv.mamba_pool_idx] = sum(tokens)
    if cache.mamba_track_grid:
        tracked = stack.track_extend([req], cache)
        for depth, slot in zip(tracked.seqlens, tracked.slots, strict=True):
            states_of(stack)[slot] = sum(tokens[:depth])
    return req


@BOTH
@pytest.mark.parametrize("profile", ["sglang-0.5.19", "sglang-1.0.1"])
@pytest.mark.parametrize(
    ("fields", "matches"),
    [
        ({}, {1: 6, 2: 6, 4: 0, 8: 0}),
        ({"enable_mamba_extra_buffer": True}, {1: 6, 2: 6, 4: 0, 8: 0}),
        (TRACKING, {1: 6, 2: 6, 4: 4, 8: 0}),
    ],
)
def test_a_match_has_the_state_of_its_own_tokens(backend, profile, fields, matches):
    for page_size, due in matches.items():
        stack = replace(backend, profile=profile).create(LifecycleConfig(page_size=page_size, **SIZES, **fields))
        stack.release_kv_cache(prefilled(stack, [1, 2, 3, 4, 5, 6]), stack.tree_cache)
        req = Req(array("q", [1, 2, 3, 4, 5, 6, 9]))
        assert len(stack.admit(req, stack.tree_cache)) == due
        assert not due or states_of(stack)[req.kv.mamba_pool_idx] == {4: 10, 6: 21}[due]


@BOTH
def test_a_state_that_has_moved_on_is_not_shared(backend):
    stack = backend.create(LifecycleConfig(page_size=1, **SIZES))
    (req := prefilled(stack, [1, 2])).output_ids.append(3)
    stack.alloc_for_decode([req], stack.tree_cache)
    stack.maybe_cache_unfinished_req(req, stack.tree_cache)
    assert stack.tree_cache.describe_nodes() == []


@BOTH
def test_a_wrong_tracking_call_is_refused_and_changes_nothing(backend):
    stack = backend.create(LifecycleConfig(page_size=2, **SIZES, **TRACKING))
    cache, req = stack.tree_cache, prefilled(stack, [1, 2, 3])
    stack.alloc_for_decode([req], cache)
    plain = backend.create(LifecycleConfig(page_size=2, **SIZES)).tree_cache
    for call, message in [
        (lambda: stack.track_extend([req], cache), "decoded since"),
        (lambda: stack.track_decode([req], [2], cache), "new tokens"),
        (lambda: stack.track_decode([req], [], cache), "new.tokens"),
        (lambda: stack.track_decode([req, req], [1, 1], cache), "twice|repeated"),
        (lambda: stack.track_decode([req, Req([1])], [1, 0], cache), "no tracking slots"),
        (lambda: stack.track_decode([req], [1], plain), "no mamba_track_interval"),
    ]:
        with pytest.raises(IllegalCallError, match=message):
            call()
        assert (req.kv.mamba_last_track_seqlen, req.kv.mamba_next_track_idx) == (2, 1)
    config = MambaRadixConfig(size=8, page_size=2, mamba_size=2, mamba_track_interval=2)
    with pytest.raises(IllegalCallError, match="extra buffer"):
        backend.create(config, req_to_token_pool=plain.req_to_token_pool)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"enable_mamba_extra_buffer": False}, "needs enable_mamba_extra_buffer"),
        ({"cache": "chunk"}, "needs a tree"),
        ({"mamba_track_interval": 0}, "at least 1"),
    ],
)
def test_a_wrong_config_is_named(fields, message):
    with pytest.raises(ValueError, match=message):
        LifecycleConfig(page_size=2, **SIZES, **TRACKING | fields)


def test_a_tree_that_knows_no_tracking_is_unsupported():
    def older_tree(config, **parts):
        tree = TORCH.factories["cache.mamba_radix"](config, **parts)
        del tree.mamba_track_grid
        return tree

    case = next(case for case in stories.cases() if case.level == "smoke")
    with pytest.raises(UnsupportedError, match="does not track"):
        run(case.scenario(0), REFERENCE, TORCH.with_class("cache.mamba_radix", older_tree))


@BOTH
def test_the_hybrid_pool_copies_the_states_of_a_table(backend):
    layers = {"full_attention_layer_ids": (1,), "mamba_layer_ids": (0,)}
    config = HybridLinearConfig(size=4, page_size=2, dtype="float16", mamba_size=8, **layers)
    stack = backend.create(LifecycleConfig(page_size=2, **SIZES))
    first, second = prefilled(stack, [1, 2]), prefilled(stack, [7])
    pool = backend.create(config, mamba_pool=stack.tree_cache.req_to_token_pool.mamba_pool)
    no_slots = first.prefix_indices
    pool.load_cpu_copy(pool.get_cpu_copy(no_slots, first.kv.mamba_pool_idx), no_slots, second.kv.mamba_pool_idx)
    assert states_of(stack)[second.kv.mamba_pool_idx] == 3
