"""What the optimized code promises beyond its results. None of this needs a GPU, or runs on one."""

import re
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from kvconform.backends import load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.contract import IllegalCallError, MhaConfig, PagedConfig, ReqToTokenConfig, SwaConfig, TokenConfig
from kvconform.engine.launches import Launches
from kvconform.engine.runner import run
from kvconform.optimized.backend import assemble, torch_backend
from kvconform.optimized.kernels import cpu
from kvconform.optimized.kernels import triton as triton_kernels
from kvconform.optimized.kernels.triton import compress_plan, compress_step, jit
from kvconform.reference.backend import REFERENCE

TRITON = load_backend("triton", "cpu")
TARGETS = {"ptx": GPUTarget("cuda", 90, 32), "amdgcn": GPUTarget("hip", "gfx942", 64)}
SCALES = ("scale", "k_scale", "v_scale")


def record_launches(cases):
    """The kernel and named arguments of each launch that these cases make."""
    launches, launch = [], jit.Function.launch

    def spy(function, grid, *args, **constants):
        launches.append((function, dict(zip(function.arg_names, args, strict=False)), constants))
        return launch(function, grid, *args, **constants)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit.Function, "launch", spy)
        for case in cases:
            assert run(case.scenario(0), REFERENCE, TRITON).failure is None
    return launches


def signature(args):
    """Integers are passed at run time, so 1 must not count as a constant."""
    return {name: "i32" if type(value) is int else mangle_type(value) for name, value in args.items()}


def test_every_kernel_compiles_for_sm_90_and_gfx942(monkeypatch, tmp_path):
    """Nothing is specialized here. test_launches.py compiles the row kernels as a GPU would."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compress_step, "INTERPRETED_TILE", compress_step.TILE)  # The sizes that a GPU gets.
    monkeypatch.setattr(compress_plan, "INTERPRETED_PREFILL_BLOCK", compress_plan.BLOCK)
    launches = record_launches(case for case in all_cases() if case.level == "smoke")
    variants = {
        (function, *signature(args).values()): (function, args, constants) for function, args, constants in launches
    }
    assert {function for function, *_ in variants} == set(jit.LAUNCHABLE)
    for function, args, constants in variants.values():
        constants = constants | {name: None for name, value in args.items() if value is None}
        source = ASTSource(function, signature(args) | dict.fromkeys(constants, "constexpr"), constants)
        code = {kind: triton.compile(source, target=target).asm[kind] for kind, target in TARGETS.items()}
        assert all(code.values())
        if function.__name__.startswith("plan_"):  # An atomic counter would leave the order of entries open.
            assert not re.search(r"\b(?:atom|red)\.", code["ptx"])
        if function.__name__.startswith("store_") and any(args.get(name) is not None for name in SCALES):
            # Any other division, or flushed subnormals, would change bits.
            assert set(re.findall(r"\b(?:div|rcp)\.\S*f32|\S*\.ftz\S*", code["ptx"])) == {"div.rn.f32"}


def specialization(function, args, constants):
    """What Triton's cache is keyed on: types, constants, and for some arguments whether 1 or divisible by 16."""
    numbers = [
        value.data_ptr() if isinstance(value, torch.Tensor) else value
        for parameter, value in zip(function.params, args.values(), strict=False)
        if not parameter.do_not_specialize and value is not None
    ]
    return (*signature(args).values(), *constants.values(), *((number == 1, number % 16 == 0) for number in numbers))


@pytest.mark.parametrize(
    ("case_id", "most"),
    [
        ("allocator.paged/sweep/batch-sizes-page4", 1),
        ("pool.req_to_token/sweep/batch-sizes", 1),
        ("pool.req_to_token/sweep/long-runs", 1),
        ("compressor.prefill_plan/sweep/batch-sizes-c4-page16-ring16", 1),
        ("pool.mha/sweep/batch-sizes", 4),  # K and V differ in width, and a call has one layer or all.
    ],
)
def test_lengths_cause_no_recompiles(case_id, most):
    variants = defaultdict(set)
    for launch in record_launches(case for case in all_cases() if case.id == case_id):
        variants[launch[0]].add(specialization(*launch))
    assert 1 <= max(map(len, variants.values())) <= most


def serve(allocator, device):
    """One prefill, one decode, and a free by segment."""
    if allocator.page_size == 1:
        return allocator.free(allocator.alloc(40))
    zero, length = torch.tensor([0]), torch.tensor([40])
    row = allocator.alloc_extend(zero.to(device), zero, length.to(device), length, zero.to(device) - 1, 40)
    allocator.alloc_decode(length.to(device) + 1, length + 1, row[-1:])
    if not hasattr(allocator, "size_swa"):
        allocator.free_segment(row, start_pos=0)
    return None


def configs(size):
    return [
        TokenConfig(size=size),
        PagedConfig(size=size, page_size=4),
        SwaConfig(size=size, size_swa=size, page_size=4),
    ]


@pytest.mark.parametrize("config", configs(256), ids=lambda config: config.component)
def test_allocation_never_waits_for_the_device(config):
    """A tensor on the meta device has no data, so any wait for one would raise."""
    allocator = torch_backend(torch.device("meta")).create(config)
    serve(allocator, "meta")
    assert allocator.available_size() == (
        212 if config.component == "allocator.swa" else 256 - 4 * (config.page_size > 1)
    )


class ElementsMade(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not any(out.alias_info for out in operator._schema.returns):
            self.count += result.numel()
        return result


@pytest.mark.parametrize(("small", "large"), [*zip(configs(256), configs(1 << 20), strict=True)])
def test_a_call_makes_no_more_in_a_larger_pool(small, large):
    counts = []
    for allocator in (torch_backend(torch.device("meta")).create(config) for config in (small, large)):
        with ElementsMade() as made:
            serve(allocator, "meta")
        counts.append(made.count)
    assert counts[0] == counts[1] > 0


def test_a_refused_call_launches_nothing():
    allocator, before = TRITON.create(PagedConfig(size=4, page_size=4)), TRITON.launches()
    zeros, ones = torch.zeros(2, dtype=torch.int64), torch.ones(2, dtype=torch.int64)
    assert allocator.alloc_extend(zeros, zeros, ones, ones, -ones, 2) is None
    assert allocator.alloc_decode(ones, ones, -ones) is None
    assert TRITON.launches() == before


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_slots_past_32_bits_come_out_whole(backend):
    allocator = load_backend(backend, "cpu").create(PagedConfig(size=1 << 33, page_size=1 << 10))
    length = torch.tensor([(1 << 32) + 6])
    assert allocator.alloc_decode(length, length, length + 1022).tolist() == [(1 << 32) + 1029]


@pytest.mark.parametrize(
    ("kernels", "plain", "dropped"),
    [
        (triton_kernels.KERNELS, "store", "prepare_store"),
        (triton_kernels.KERNELS, "move", "prepare_move"),
        (triton_kernels.KERNELS, "copy", "prepare_move"),
        (cpu.KERNELS, "write_run", "prepare_run"),
        (cpu.KERNELS, "release", "release_distinct"),
        (cpu.KERNELS, "distinct_pages", "release_distinct"),
    ],
)
def test_replacing_a_plain_kernel_drops_the_fused_one_and_no_other(kernels, plain, dropped):
    replaced = vars(replace(kernels, **{plain: print}))
    assert {name for name, kernel in vars(kernels).items() if replaced[name] is not kernel} == {plain, dropped}
    assert replaced[dropped] is None


def test_a_ports_own_kernels_get_each_buffer_by_itself():
    calls = []
    own = dict.fromkeys(("store", "move"), lambda *given: calls.append([getattr(x, "shape", x) for x in given]))
    backend = assemble("port", replace(triton_kernels.KERNELS, **own), torch.device("cpu"), "interpreted")
    pool = backend.create(MhaConfig(size=7, page_size=1, layer_num=3, dtype="float16", head_num=2, head_dim=4))
    slots, rows = torch.arange(1, 6), torch.ones(5, 2, 4)
    pool.set_kv_buffer(SimpleNamespace(layer_id=1), slots, rows, rows, 0.5, 2.0)
    pool.move_kv_cache(slots, slots)
    stores = [[(1, 8, 2, 4), (5,), (1, 5, 2, 4), scale] for scale in (0.5, 2.0)]
    assert calls == [*stores, *[[(3, 8, 2, 4), (5,), (5,)]] * 2]


@pytest.mark.parametrize("positions", [slice(2, 5), slice(None, 3), slice(5, None), slice(1, 7, 2)])
def test_a_run_may_be_any_slice_but_must_fit_its_values(positions):
    table, due = load_backend("torch", "cpu").create(ReqToTokenConfig(size=1, max_context_len=8)), [0] * 8
    for wrong in (torch.tensor([9]), torch.tensor([[9, 9, 9]]), torch.ones(3)):  # NumPy would take each of these.
        with pytest.raises(IllegalCallError, match="integer vectors of one length"):
            table.write((1, positions), wrong)
    table.write((1, positions), torch.tensor([4, 5, 6]))
    due[positions] = 4, 5, 6
    assert table.req_to_token.tolist() == [[0] * 8, due]


@pytest.mark.parametrize("wrong", [torch.tensor([1]), torch.tensor([[1, 1]]), torch.tensor([True, True])])
@pytest.mark.parametrize("at", range(3))
def test_cells_need_integer_vectors_of_one_length(wrong, at):
    table = load_backend("torch", "cpu").create(ReqToTokenConfig(size=1, max_context_len=2))
    rows, positions, values = (wrong if each == at else torch.tensor([0, 1]) for each in range(3))
    with pytest.raises(IllegalCallError, match="integer vectors of one length"):
        table.write((rows, positions), values)


@pytest.mark.parametrize("count", [4, 5, 33, 256, 257])
def test_a_move_reads_every_source_first_in_any_order_of_instances(count):
    """Each target is the next row's source. K needs several strips of the tallest tile, and V fills no strip."""
    shape = {"head_num": 1, "head_dim": 72, "v_head_dim": 3}
    pool = TRITON.create(MhaConfig(size=300, page_size=1, layer_num=2, dtype="float32", **shape))
    buffers = [buffer for layer in range(2) for buffer in pool.get_kv_buffer(layer)]
    due = [buffer.copy_(torch.arange(buffer.numel()).view_as(buffer) + at).clone() for at, buffer in enumerate(buffers)]
    sources = torch.arange(1, count + 1)
    for rows in due:
        rows[sources.roll(-1)] = rows[sources]
    with (watcher := Launches()).watching():
        pool.move_kv_cache(sources.roll(-1), sources)
    assert watcher.ran_both_ways
    assert all(map(torch.equal, buffers, due))
