"""What a scheduler's step costs on a simulated GPU: no wait, and launches that do not grow with what it frees."""

from array import array
from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch

from kvconform.adapters.sglang.caches.direct import Direct
from kvconform.backends import load_backend
from kvconform.contract import RadixConfig
from kvconform.contract.caches import EvictParams
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.devices import counting
from kvconform.optimized.allocators.plain import PagedAllocator
from kvconform.optimized.allocators.swa import SwaAllocator
from kvconform.workload import prefill

PAGE, WINDOW = 4, 8
OLD, NEW = "sglang-0.5.19", "sglang-1.0.1"

backends = pytest.mark.parametrize("name", ["torch", "triton"])
profiles = pytest.mark.parametrize("profile", [OLD, NEW])
windows = pytest.mark.parametrize("window", [None, WINDOW])


class Scheduler:
    def __init__(self, backend, profile, window=None, size=1024, **fields):
        sizes = {"size_swa": size, "sliding_window_size": window} if window else {}
        config = LifecycleConfig(size=size, page_size=PAGE, max_requests=8, max_context_len=64, **sizes, **fields)
        self.calls = replace(backend, profile=profile).create(config)
        self.tree, self._tokens = self.calls.tree_cache, count(1000)
        self.allocator, self.table = self.tree.token_to_kv_pool_allocator, self.tree.req_to_token_pool

    def prefill(self, prompts):
        reqs = [self.calls.new_request(array("q", prompt)) for prompt in prompts]
        for req in reqs:
            self.calls.admit(req, self.tree)
        self.calls.alloc_for_extend(reqs, [len(prompt) for prompt in prompts], self.tree)
        for req in reqs:
            self.calls.maybe_cache_unfinished_req(req, self.tree)
        return reqs

    def decode(self, reqs, steps):
        for _ in range(steps):
            for req in reqs:
                req.output_ids.append(next(self._tokens))
                self._slide(req)
            assert self.calls.check_decode_mem(reqs, self.tree)
            self.calls.alloc_for_decode(reqs, self.tree)

    def _slide(self, req):
        if window := self.tree.sliding_window_size:
            parts = {"req_to_token_pool": self.table, "token_to_kv_pool_allocator": self.allocator}
            options = parts | self.tree.config.slide_options()
            self.calls.free_swa_out_of_window_slots(
                req, req.kv.kv_committed_len, sliding_window_size=window, page_size=PAGE, **options
            )

    def release(self, reqs, **options):
        for req in reqs:
            self.calls.release_kv_cache(req, self.tree, **options)

    def release_in_a_group(self, reqs, **options):
        self.allocator.free_group_begin()
        self.release(reqs, **options)
        self.allocator.free_group_end()

    def serve(self):
        """The pool is too small for two rounds, and twins in a batch bring duplicates. A prompt comes back, too."""
        for turn, release in [(0, self.release_in_a_group), (1, self.release), (0, self.release_in_a_group)]:
            reqs = self.prefill([[turn] * 21, [turn] * 21, [turn] * 8 + [9] * 10])
            self.decode(reqs, 14)
            release(reqs)

    def state(self):
        return self.allocator.free_lists(), sorted(self.tree.describe_nodes())


def prompts(number):
    return [[each] * 10 for each in range(number)]


def served_by_the_reference(profile, window):
    reference = Scheduler(load_backend("reference", "cpu"), profile, window, size=128)
    reference.serve()
    return reference.state()


@backends
@profiles
@windows
def test_a_step_never_waits(name, profile, window):
    backend = load_backend(name, "sim-cuda")
    scheduler = Scheduler(backend, profile, window, size=128)
    with counting(backend.device) as counts:
        scheduler.serve()
    assert counts.waits == []
    assert counts.launches
    assert scheduler.state() == served_by_the_reference(profile, window)


@backends
@profiles
@pytest.mark.parametrize("fields", [{}, {"window": WINDOW}, {"mamba_size": 32}], ids=["plain", "window", "mamba"])
def test_an_eviction_takes_the_same_launches_for_any_number_of_leaves(name, profile, fields):
    backend = load_backend(name, "sim-cuda")
    scheduler = Scheduler(backend, profile, **fields)
    for batch in (prompts(9)[:5], prompts(9)[5:]):
        scheduler.release(scheduler.prefill([prompt[:8] for prompt in batch]))
    launches = []
    for leaves in (1, 8):
        with counting(backend.device) as counts:
            assert scheduler.tree.evict(EvictParams(8 * leaves)).num_tokens_evicted == 8 * leaves
        assert counts.waits == []
        launches.append(len(counts.launches))
    assert 0 < launches[0] == launches[1] <= 20


@backends
@pytest.mark.parametrize(("profile", "window"), [(OLD, None), (NEW, None), (OLD, WINDOW)])
@pytest.mark.parametrize("is_insert", [True, False])
def test_a_group_releases_any_number_of_requests_in_the_same_launches(name, profile, window, is_insert):
    """From 0.5.20 on, a window's pages are unmapped at once even in a group, so there each request has launches."""
    backend = load_backend(name, "sim-cuda")
    scheduler = Scheduler(backend, profile, window)
    scheduler.decode(reqs := scheduler.prefill(prompts(8)), 15)
    launches = []
    for batch in (reqs[:1], reqs[1:]):
        with counting(backend.device) as counts:
            scheduler.release_in_a_group(batch, is_insert=is_insert)
        assert counts.waits == []
        launches.append(len(counts.launches))
    assert 0 < launches[0] == launches[1] <= 30


@profiles
@windows
def test_a_released_row_may_be_used_again_before_its_group_ends(profile, window):
    def state(backend):
        scheduler = Scheduler(backend, profile, window)
        scheduler.decode(reqs := scheduler.prefill(prompts(8)), 7)
        scheduler.allocator.free_group_begin()
        scheduler.release(reqs)
        for row in scheduler.table.alloc_rows(8):
            scheduler.table.req_to_token[row].zero_()
        scheduler.allocator.free_group_end()
        return scheduler.state()

    assert state(load_backend("torch", "sim-cuda")) == state(load_backend("reference", "cpu"))


def test_a_row_whose_peers_the_caller_has_freed_is_released_without_them():
    def state(backend):
        scheduler = Scheduler(backend, OLD, WINDOW, cache="chunk")
        (req,) = scheduler.prefill(prompts(1))
        scheduler.allocator.free_swa(scheduler.table.req_to_token[req.kv.req_pool_idx, :PAGE])
        scheduler.release([req])
        return scheduler.state()

    assert state(load_backend("torch", "cpu")) == state(load_backend("reference", "cpu"))


@profiles
@windows
def test_a_tree_serves_over_an_allocator_that_has_only_the_contract(profile, window):
    component, reference = "allocator.swa" if window else "allocator.paged", load_backend("reference", "cpu")
    port = load_backend("torch", "cpu").with_class(component, reference.factories[component])
    scheduler = Scheduler(port, profile, window, size=128)
    scheduler.serve()
    assert scheduler.state() == served_by_the_reference(profile, window)


@pytest.mark.parametrize(("base", "method"), [(PagedAllocator, "free"), (SwaAllocator, "free_full")])
def test_an_eviction_calls_the_free_of_a_subclass(base, method):
    def free(self, slots):
        freed.append(slots)
        getattr(base, method)(self, slots)

    freed, backend, window = [], load_backend("torch", "cpu"), WINDOW if base is SwaAllocator else None
    component = "allocator.swa" if window else "allocator.paged"
    own = partial(type("Own", (base,), {method: free, "__module__": "port"}), **backend.factories[component].keywords)
    scheduler = Scheduler(backend.with_class(component, own), OLD, window)
    scheduler.release(scheduler.prefill([[1] * 8]))
    scheduler.tree.evict(EvictParams(8))
    assert (torch.cat(freed) // PAGE).tolist() == [1, 2]


def test_long_evictions_of_single_slots_keep_the_free_order():
    def free_lists(backend):
        tree = backend.create(RadixConfig(size=4000, page_size=1))
        for turn in range(12):
            prefill(Direct(tree), array("q", [turn] * (600, 700, 1900)[turn % 3]))
            yield tree.token_to_kv_pool_allocator.free_lists()

    assert [*free_lists(load_backend("torch", "cpu"))] == [*free_lists(load_backend("reference", "cpu"))]
