"""The fnuz formats and slot -1: who gets their cases, and the paths that a conformance run on the CPU leaves out."""

from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest
import torch
import triton
from triton.compiler import ASTSource

from kvconform.backends import load_backend, with_kernels
from kvconform.conformance.catalog import all_cases
from kvconform.contract import Dsv4KvConfig, MhaConfig
from kvconform.contract.configs import ALL_DTYPE_NAMES, DTYPE_NAMES, FNUZ_NAMES
from kvconform.engine.plan import plan
from kvconform.engine.runner import run
from kvconform.optimized.kernels import portable
from kvconform.optimized.pools.mha import MhaPool
from kvconform.reference.backend import REFERENCE
from kvconform.verdict.model import read_report
from kvconform.verdict.scope import not_tested
from kvconform.worker.facts import Limits, facts_of
from tests.test_kernels import TARGETS, record_launches, signature

CPU = torch.device("cpu")
SHAPE = {"size": 7, "page_size": 1, "layer_num": 2, "head_num": 1}
NEW_CASES = "test_pools and (fnuz or minus-one or both-padding)"


def _old_store(buffer, slots, rows, scale):
    """A port's kernel that knows neither fnuz nor slot -1."""
    assert slots.min() >= 0
    assert "fnuz" not in f"{buffer.dtype} {rows.dtype}"
    portable.KERNELS.store(buffer, slots, rows, scale)


def _old_quantize(groups, floor):
    return portable.KERNELS.quantize(groups, floor)


def old_port(device):
    return with_kernels("port", device, store=_old_store, quantize=_old_quantize)


def _skips_negative_slots(buffer, slots, rows, scale):
    assert slots.all()
    portable.KERNELS.store(buffer, slots, rows, scale)


def pads_with_minus_one(device):
    return replace(with_kernels("port", device, store=_skips_negative_slots).only("pool.mla"), padding_slots=[-1])


def on_an_mi300(device):
    port = with_kernels("port", device).only("pool.dsv4_kv", "pool.dsv4_index", "pool.dsa")
    return replace(port, dtypes=["bfloat16", "float8_e4m3fnuz"])


class KeysBesideValues(MhaPool):
    """Each head's K lies beside its V, so a layer's K or V is no run of pages."""

    def __init__(self, config):
        super().__init__(config, portable.KERNELS, CPU)
        joined = torch.cat([block.view(self.store_dtype) for block in self._blocks], dim=-1).view(self.dtype)
        self._k, self._v = self._blocks = [*joined.split([self._k.shape[-1], self._v.shape[-1]], dim=-1)]


def keys_beside_values(device):
    port = with_kernels("port", device).with_class("pool.mha", KeysBesideValues).only("pool.mha")
    return replace(port, left_out=[("pool.mha", "get_contiguous_buf_infos")])


@pytest.fixture
def run_here(kvconform, tmp_path):
    """Runs the selected cases on a port of this module. Gives the exit code, the report and the cases that it tried."""

    def call(name, cases):
        options = ["--device", "cpu", "--in-process", "--report", "report", "-k", cases]
        code, _ = kvconform("run", "--backend", f"tests.test_formats:{name}", *options)
        report = read_report(tmp_path / "report" / "report.json")
        return code, report, [each for each in report.backends[0].results if each.outcome != "not run"]

    return call


@pytest.mark.parametrize("name", ["reference", "torch", "triton", "npu", "npu-fia"])
@pytest.mark.parametrize("debug", [False, True])
def test_slot_minus_one_changes_no_live_slot(name, debug):
    pool = load_backend(name, "cpu").create(MhaConfig(**SHAPE, head_dim=1, dtype="float16", debug=debug))
    three, batch = torch.full((1, 1, 1), 3.0), torch.tensor([1.0, 9.0]).view(2, 1, 1)
    for layer_id in (0, 1):
        pool.set_kv_buffer(SimpleNamespace(layer_id=layer_id), torch.tensor([7]), three, three)
    pool.set_kv_buffer(SimpleNamespace(layer_id=1), torch.tensor([4, -1]), batch, batch)
    held = [pool.get_key_buffer(layer_id).flatten()[1:].tolist() for layer_id in (0, 1)]
    assert held == [[0, 0, 0, 0, 0, 0, 3], [0, 0, 0, 1, 0, 0, 3]]


@pytest.mark.parametrize(
    ("name", "device", "dtypes"),
    [
        *((name, "cpu", ALL_DTYPE_NAMES) for name in ("reference", "torch", "triton")),
        ("torch", "sim-cuda", ALL_DTYPE_NAMES),
        ("torch", "sim-npu", DTYPE_NAMES),
        ("npu", "cpu", DTYPE_NAMES),
    ],
)
def test_our_backends_declare_slot_minus_one_and_all_but_ascend_fnuz(name, device, dtypes):
    limits = facts_of(load_backend(name, device)).limits
    assert (limits.dtypes, limits.padding_slots) == (dtypes, (0, -1))


def test_a_port_has_only_what_it_declares():
    on_ours = load_backend("torch", "cpu").with_class("pool.mha", KeysBesideValues)
    for port in (old_port(CPU), on_ours, replace(REFERENCE, factories={"pool.mha": KeysBesideValues})):
        assert (port.dtypes, port.padding_slots) == (DTYPE_NAMES, (0,))
        declared = replace(port, dtypes=ALL_DTYPE_NAMES, padding_slots=(0, -1)).only("pool.mha")
        assert (declared.dtypes, declared.padding_slots) == (ALL_DTYPE_NAMES, (0, -1))


def test_an_older_port_never_meets_fnuz_or_slot_minus_one(run_here):
    _, report, results = run_here("old_port", NEW_CASES)
    assert len(results) > 80
    assert {each.outcome for each in results} == {"unsupported"}
    said = "\n".join(not_tested(report, report.backends[0], report.backends[0].facts))
    assert "does not declare: float8_e4m3fnuz and float8_e5m2fnuz." in said
    assert "Slot -1 as padding" in said


def test_an_older_report_has_slot_0_and_no_fnuz():
    limits = msgspec.json.decode(b'{"need_sort": false}', type=Limits)
    assert (limits.dtypes, limits.padding_slots) == (DTYPE_NAMES, (0,))


def test_a_backend_that_takes_only_slot_minus_one_gets_that_for_slot_0(run_here):
    code, _, results = run_here("pads_with_minus_one", "pool.mla/sweep/row-strides or pool.mla/padding")
    assert (code, {each.outcome for each in results}) == (0, {"passed"})


def test_a_backend_with_only_fnuz_gets_its_packed_pools_in_fnuz():
    target = facts_of(on_an_mi300(CPU)).target()
    cases = [case for case in all_cases() if case.id.startswith(("pool.dsv4_kv/traffic/u", "pool.dsv4_index/options"))]
    assert len(cases) > 2
    for case in cases:
        for scenario in plan(case, 0, target).scenarios:
            assert scenario.config.fp8_dtype == "float8_e4m3fnuz"


def test_the_pairs_of_options_are_the_same_with_and_without_fnuz():
    case = next(case for case in all_cases() if case.id == "pool.mha/options/pairs")
    assert plan(case, 0, REFERENCE).scenarios == plan(case, 0, replace(REFERENCE, dtypes=DTYPE_NAMES)).scenarios


def test_an_older_trace_in_which_slot_minus_one_is_illegal_still_replays(kvconform, write_lines):
    header = {"format": "kvconform-trace/1", "component": "pool.mha", "fill": 0}
    header["config"] = SHAPE | {"head_dim": 1, "dtype": "float16", "debug": True}
    moves = [{"op": "move_kv_cache", "args": {"tgt_loc": [slot], "src_loc": [4]}} for slot in (-1, 8)]
    trace = write_lines(header, *(move | {"raises": "illegal_call"} for move in moves))
    assert kvconform("replay", trace, "--backend", "torch", "--device", "cpu", "--in-process")[0] == 0


def test_a_pool_with_keys_beside_values_leaves_out_its_buffer_list_and_keeps_the_rest(run_here):
    code, _, results = run_here("keys_beside_values", "pool.mha/story or pool.mha/traffic")
    made = {operation for each in results for operation in each.operations}
    assert code == 0
    assert made >= {"set_kv_buffer", "move_kv_cache", "load_cpu_copy", "get_kv_size_bytes", "layer_waits"}
    assert not made & {"get_contiguous_buf_infos", "read_page"}


def test_the_kernels_of_other_devices():
    backend = replace(with_kernels("portable", CPU), dtypes=ALL_DTYPE_NAMES, padding_slots=(0, -1))
    cases = [case for case in all_cases() if case.level == "standard" and ("fnuz" in case.id or "minus-one" in case.id)]
    assert len(cases) > 70
    assert [case.id for case in cases if run(case.scenario(0), REFERENCE, backend).failure] == []


def test_the_fnuz_kernels_compile_for_sm_90_and_gfx942(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    names = (
        "pool.mha/cast/float8_e4m3fnuz-to-float8_e5m2fnuz-in-range-scale0.3",
        "pool.mla/cast/read-float8_e5m2fnuz-to-bfloat16-in-range",
        "pool.dsa/story/e4m3fnuz-is-scaled-to-224",
        "pool.dsv4_kv/story/e4m3fnuz-is-scaled-to-240",
    )
    launches = record_launches(case for case in all_cases() if case.id in names)
    variants = {(function, *constants.values()): (function, args, constants) for function, args, constants in launches}
    casting = [
        each
        for each in variants.values()
        if "LIMIT" in each[2] or each[2].get("SRC", each[2].get("K_SRC")) != each[2].get("DST")
    ]
    assert len(casting) == 4
    for function, args, constants in casting:
        constants = constants | {name: None for name, value in args.items() if value is None}
        source = ASTSource(function, signature(args) | dict.fromkeys(constants, "constexpr"), constants)
        assert all(triton.compile(source, target=target).asm[kind] for kind, target in TARGETS.items())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"padding_slots": [1]}, "unknown padding slot 1; there are 0, -1"),
        ({"padding_slots": []}, "must have 0, -1 or both"),
        ({"padding_slots": -1}, "padding_slots must be a tuple"),
    ],
)
def test_a_wrong_declaration_is_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        replace(REFERENCE, **fields)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"fp8_dtype": FNUZ_NAMES[1]}, "fp8_dtype must be one of float8_e4m3fn, float8_e4m3fnuz"),
        ({"fnuz_limit": 224}, "not 224 with float8_e4m3fn$"),
        ({"fp8_dtype": FNUZ_NAMES[0], "fnuz_limit": 448}, "must be 224 or 240"),
    ],
)
def test_a_wrong_quantizer_is_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        Dsv4KvConfig(size=4, page_size=4, layer_num=1, **fields)
