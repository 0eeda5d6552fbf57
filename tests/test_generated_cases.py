"""The cases that follow from a family's declaration: searches, pairs of options, large sizes and a port's limits."""

from dataclasses import replace
from itertools import combinations, product

import msgspec
import pytest
import torch

from kvconform.backends import load_backend, with_kernels
from kvconform.conformance.catalog import COMPONENTS, all_cases
from kvconform.contract.caches.configs import ALL_POLICIES
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.plan import plan
from kvconform.engine.runner import run
from kvconform.engine.values import to_json
from kvconform.faults import FAULTS
from kvconform.faults.fault import gives, kind
from kvconform.plugin.memory import room_for
from kvconform.reference.backend import REFERENCE
from kvconform.worker.facts import facts_of

CPU = torch.device("cpu")
CASES = {case.id: case for case in all_cases()}
TORCH = load_backend("torch", "cpu")
HUGE = "pool.mha/large/offsets-past-32-bits"
WITHOUT_SLOTS = {"storage.page_hash", "storage.store", "storage.files"}


def planned(case_id, backend=REFERENCE, order="exact"):
    return plan(CASES[case_id], 0, facts_of(backend).target(), order)


def first_failure(case_id, backend, order="exact"):
    runs = (run(scenario, REFERENCE, backend) for scenario in planned(case_id, backend, order).scenarios)
    return next((each.failure for each in runs if each.failure), None)


def components_with(part_of_id, level):
    return {name.partition("/")[0] for name, case in CASES.items() if part_of_id in name and case.level == level}


@pytest.mark.parametrize("order", ["exact", "any"])
def test_the_search_finds_a_group_that_is_closed_twice(order):
    assert first_failure("allocator.token/search/page1", FAULTS["group-closed-twice"](CPU), order)


def test_the_search_finds_a_tail_that_keeps_an_old_mapping():
    failure = first_failure("allocator.swa/search/page2", FAULTS["tail-keeps-old-mapping"](CPU))
    assert failure.rule.id == "allocator.mapping"


def test_a_search_has_every_legal_history_up_to_its_depth():
    case, made = CASES["pool.req_to_token/search/two-rows"], planned("pool.req_to_token/search/two-rows")
    space, depth = case.scenario(0), made.searched["depth"]
    searched = {repr(scenario.steps[:depth]) for scenario in made.scenarios[: made.searched["histories"]]}

    def each_move_makes_a_call(history):
        counts = [len(run(replace(space, steps=history[:end]), REFERENCE, None).calls) for end in range(depth + 1)]
        return len(set(counts)) == depth + 1

    assert searched == {repr([*each]) for each in product(space.steps, repeat=depth) if each_move_makes_a_call(each)}


def test_a_search_says_when_it_is_smaller():
    whole = planned("allocator.mamba/search/three-slots")
    small = planned("allocator.mamba/search/three-slots", replace(TORCH, mode="interpreted"))
    assert 0 < small.searched["pairs"] < whole.searched["pairs"]
    assert (whole.fitted, small.fitted) == ([], ["the search has smaller bounds, as the backend is interpreted"])


def test_a_port_gets_the_whole_search_however_it_runs():
    port = replace(with_kernels("chip", CPU, store=lambda *_, **__: None), mode="interpreted")
    assert planned("allocator.mamba/search/three-slots", port).searched["depth"] == 3


def test_each_allocator_table_and_tree_is_searched():
    due = {name for name in COMPONENTS if name.startswith(("allocator.", "cache.")) or name.endswith("req_to_token")}
    due = due - {"cache.swa_host", "cache.mamba_host"} | {"tiers.controller"}
    assert components_with("/search/", "standard") == components_with("/search/", "deep") == due


@pytest.mark.parametrize(
    ("component", "choices"),
    [
        (
            "allocator.paged",
            {
                "page_size": (1, 4, 64),
                "need_sort": (False, True),
                "merge_rule": ("tokens", "tokens_per_request", "exact"),
                "free_rule": ("anywhere", "page_start"),
            },
        ),
        (
            "lifecycle",
            {
                "cache": ("radix", "chunk"),
                "eviction_policy": ALL_POLICIES,
                "speculative": (False, True),
                "is_eagle": (False, True),
                "lazy_compaction": (False, True),
            },
        ),
    ],
)
def test_every_pair_of_options_is_in_some_scenario(component, choices):
    configs = [scenario.config for scenario in planned(f"{component}/options/pairs").scenarios]
    for one, other in combinations(choices, 2):
        seen = {(getattr(config, one), getattr(config, other)) for config in configs}
        assert seen == set(product(choices[one], choices[other]))


def test_each_component_with_options_has_their_pairs():
    assert components_with("/options/pairs", "standard") == COMPONENTS.keys() - {"storage.store", "storage.files"}


def test_a_store_that_writes_nothing_fails_at_the_one_page_size_that_its_backend_declares():
    backend = replace(with_kernels("chip", CPU, store=lambda *_, **__: None), page_sizes=(128,))
    for case_id in ("pool.mha/traffic/bfloat16-page16", "pool.mla/options/pairs"):
        assert {scenario.config.page_size for scenario in planned(case_id, backend).scenarios} == {128}
        assert first_failure(case_id, backend)


def test_traffic_leaves_out_a_missing_operation_and_keeps_the_rest():
    left_out = [("allocator.paged", "free_segment"), ("allocator.paged", "free_segments")]
    backend = replace(TORCH, left_out=left_out, need_sort=False)
    (scenario,) = planned("allocator.paged/traffic/page16-sorted", backend).scenarios
    made = run(scenario, REFERENCE, backend)
    operations = {call.operation.op for call in made.calls}
    assert (made.failure, scenario.config.need_sort) == (None, False)
    assert operations >= {"alloc_extend", "alloc_decode", "free"}
    assert not operations & {"free_segment", "free_segments"}


def test_a_tree_gets_only_what_its_backend_declares():
    backend = replace(TORCH, namespaces=False, eagle_keys=False, eviction_policies=["lfu"])
    scenarios = planned("cache.radix/options/pairs", backend).scenarios
    assert {(each.config.is_eagle, each.config.eviction_policy) for each in scenarios} == {(False, "lfu")}
    assert first_failure("cache.radix/options/pairs", backend) is None
    with pytest.raises(UnsupportedError, match=r"supports no config of cache\.radix"):
        planned("cache.radix/options/pairs", replace(backend, eviction_policies=[]))


@pytest.mark.parametrize(
    ("case_id", "narrow"), [("past-16-bits", torch.Tensor.short), ("past-24-bits", torch.Tensor.float)]
)
def test_slots_in_a_narrow_type_fail(case_id, narrow):
    backend = kind("narrow", "allocator.token", "", alloc=gives(lambda slots: narrow(slots).long()))(CPU)
    assert first_failure("allocator.token/traffic/page1", backend) is None
    assert first_failure(f"allocator.token/large/{case_id}", backend)


def numbers_in(value):
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from numbers_in(part)
    elif isinstance(value, int):
        yield value


@pytest.mark.parametrize("component", sorted(COMPONENTS.keys() - WITHOUT_SLOTS - {"tiers.controller"}))
def test_the_standard_level_reaches_slots_past_16_bits(component):
    case = next(case for name, case in CASES.items() if name.startswith(f"{component}/large/past-16-bits"))
    calls = run(case.scenario(0), REFERENCE, None).calls
    values = [(msgspec.to_builtins(call.operation), to_json(call.returns, digest=True)) for call in calls]
    assert case.level == "standard"
    assert any(2**16 < number < 2**20 for number in numbers_in(values))


def test_the_controller_gets_slots_past_16_bits_though_its_steps_show_none():
    def narrow(call):
        return call({name: slots & 0xFFFF for name, slots in call[0].items()})

    case, backend = CASES["tiers.controller/large/past-16-bits"], kind("narrow", "tiers.controller", "", write=narrow)
    assert case.level == "standard"
    assert run(case.scenario(0), REFERENCE, backend(CPU)).failure is not None


def test_the_deep_level_has_a_huge_buffer_in_each_pool():
    assert components_with("/large/offsets-past-32-bits", "deep") == {name for name in COMPONENTS if "pool." in name}


def test_a_small_machine_skips_a_huge_case(monkeypatch):
    monkeypatch.setattr("kvconform.plugin.memory.MIN_MEMORY_GIB", 1 << 20)
    with pytest.raises(UnsupportedError, match="need a machine with"), room_for(CASES[HUGE]):
        pass
    with room_for(CASES["pool.mha/large/past-16-bits"]):
        assert not CASES["pool.mha/large/past-16-bits"].is_huge
