"""The compressor's cases catch planted faults and say where they are. Its planners keep their limits."""

import re
from dataclasses import replace

import pytest
import torch

from kvconform.backends import load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.conformance.compressor.plans import COMPRESS
from kvconform.contract import IllegalCallError
from kvconform.contract.compressor import DecodePlanConfig, PrefillPlanConfig
from kvconform.engine.runner import run
from kvconform.engine.shrink import shrink
from kvconform.engine.trace import write_trace
from kvconform.fixtures import TRACES, to_seq_extend
from kvconform.optimized import compressor as optimized
from kvconform.optimized.backend import assemble
from kvconform.optimized.kernels import portable
from kvconform.optimized.kernels.portable.compressor import KERNELS
from kvconform.reference import compressor as reference
from kvconform.reference.backend import REFERENCE

CPU = torch.device("cpu")
CASES = {case.id.removeprefix("compressor."): case for case in all_cases()}
CUTS = "step/cuts/c4-page256-ring8-float32"
PAGED = {"compress_ratio": 4, "layout": "paged", "swa_page_size": 8, "ring_size": 8}


def with_kernels(**kernels):
    return assemble("planted", portable.KERNELS, CPU, "hardware", compressor_kernels=replace(KERNELS, **kernels))


def with_plans(change):
    """`change` edits the int32 fields of both halves of each prefill plan."""

    def plan_prefill(*arguments):
        plans = KERNELS.plan_prefill(*arguments)
        change(*plans)
        return plans

    return with_kernels(plan_prefill=plan_prefill)


def with_outputs(change):
    def compress(pool, tokens, entries, ape, out):
        KERNELS.compress(pool, tokens, entries, ape, out)
        change(out)

    return with_kernels(compress=compress)


def reverse_valid(*plans):
    for plan in plans:
        valid = plan[:, 0] != -1
        plan[valid] = plan[valid].flip(0)


def invalid_first(*plans):
    for plan in plans:
        plan.copy_(plan.flip(0))


def decode_one_off(*arguments):
    return KERNELS.plan_decode(*arguments) + torch.tensor([0, 1, 0, 0], dtype=torch.int32)


def write_a_stray_row(pool, tokens, entries):
    KERNELS.write(pool, tokens, entries)
    pool[-1, 0, 0] = 1


def gather_in_reverse(pool, tokens, entries, windows):
    KERNELS.gather(pool, tokens, entries, windows)
    windows.copy_(windows.flip(1))


WRONG_PAGE = with_plans(lambda compress, write: compress[:, 3].copy_(compress[:, 2]))
LOW_PRECISION = with_outputs(lambda out: out.copy_(out.half()))


def test_a_broken_planner_is_reported_by_entry_request_position_and_field(kvconform):
    backend = ("--backend", f"{__name__}:WRONG_PAGE", "--in-process")
    code, report = kvconform("replay", TRACES / "compressor.prefill_plan" / "0000.jsonl.gz", *backend)
    assert code == 1
    assert "rule     compressor.compress-entry" in report
    assert re.search(r"plan_c, entry \d+, request \d+, position \d+: read_page_1\ndue +\d+\nseen +\d+\n", report)


@pytest.mark.parametrize(
    ("candidate", "case", "rule", "where"),
    [
        (WRONG_PAGE, "prefill_plan/story/the-next-window-is-saved", "compress-entry", "position 7: read_page_1"),
        (with_plans(lambda _, write: write[:1, 1].add_(1)), "prefill_plan/trace/0001", "write-entry", ": write_loc"),
        (with_plans(lambda plan, _: plan[1:, 1].fill_(-1)), "prefill_plan/story/padding", "padding", "1: ragged_id"),
        (with_plans(reverse_valid), "prefill_plan/story/page-ends-are-saved", "compress-entry", "entry 0, request 0"),
        (with_kernels(plan_decode=decode_one_off), "decode_plan/trace/0000", "decode-entry", ": write_loc"),
        (with_kernels(write=write_a_stray_row), CUTS, "saved", "overlap value, channel 0"),
        (with_kernels(gather=gather_in_reverse), "windows/story/a-token-is-in-two-windows", "window", "window row 0"),
        (LOW_PRECISION, CUTS, "output-bound", "request 0, position 3, channel"),
        (with_outputs(lambda out: out.fill_(torch.nan)), CUTS, "output-bound", "channel 0"),
    ],
)
def test_a_planted_fault_breaks_its_rule_within_five_steps(candidate, case, rule, where):
    failed = run(CASES[case].scenario(0), REFERENCE, candidate)
    assert failed.failure.rule.id == f"compressor.{rule}"
    assert where in failed.failure.difference.where
    assert len(shrink(failed, REFERENCE, candidate, seconds=60).calls) <= 5


def test_device_mode_may_give_its_valid_entries_in_any_order_but_they_come_first():
    scenario = CASES["prefill_plan/story/padding"].scenario(0)
    on_device = replace(scenario, steps=[step for step in scenario.steps if step.operation.op != "plan"])
    assert run(on_device, REFERENCE, with_plans(reverse_valid)).failure is None
    assert run(on_device, REFERENCE, with_plans(invalid_first)).failure.rule.id == "compressor.compress-entry"


@pytest.mark.parametrize(
    ("change", "case", "rule"),
    [
        (lambda compress, _: compress[:, 0].add_(4), "prefill_plan/sweep/edges-c4-legacy-host", "every-row"),
        (lambda _, write: write[-1].fill_(-1), "prefill_plan/sweep/edges-c4-legacy-host", "continues"),
        (lambda _, write: write[:, 1].fill_(0), CUTS, "one-writer"),
        (lambda compress, _: compress[:, 3].add_(1), "prefill_plan/sweep/edges-c4-legacy-host", "one-page"),
    ],
)
def test_the_invariants_catch_a_fault_that_the_reference_shares(change, case, rule):
    assert run(CASES[case].scenario(0), with_plans(change), with_plans(change)).failure.rule.id == f"compressor.{rule}"


def test_a_reference_whose_rows_depend_on_the_cuts_fails():
    def compress(pool, tokens, entries, ape, out):
        KERNELS.compress(pool, tokens, entries, ape, out)
        out.view(torch.int32).add_(entries.is_decode)

    assert run(CASES[CUTS].scenario(0), with_kernels(compress=compress), None).failure.rule.id == "compressor.cuts"


def test_an_output_may_be_a_bit_off_and_is_reported_apart(kvconform):
    done = run(CASES[CUTS].scenario(0), REFERENCE, with_outputs(lambda out: out.view(torch.int32).add_(1)))
    assert done.failure is None
    outputs = sum(call.operation.op == "compress" for call in done.calls)
    _, summary = kvconform("run", "--backend", "torch", "--in-process", "--level", "smoke", "-k", CUTS)
    assert f"{outputs} of the steps have a result held to a bound" in summary


def test_a_failed_output_replays(kvconform, tmp_path):
    write_trace(tmp_path / "step.jsonl", run(CASES[CUTS].scenario(0), REFERENCE, LOW_PRECISION), "a test", "")
    replay = ("replay", "step.jsonl", "--in-process", "--backend")
    assert kvconform(*replay, f"{__name__}:LOW_PRECISION")[0] == 1
    code, output = kvconform(*replay, "torch")
    assert code == 0
    assert "; 1 of them within a bound, not bit for bit" in output


@pytest.mark.parametrize("module", [reference, optimized])
def test_an_entry_has_sglangs_bytes(module):
    plan = module.CompressorPrefillPlan.generate_legacy(4, torch.tensor([1]), *to_seq_extend([(14, 11)]), CPU)
    assert bytes(plan.plan_c[0].tolist()).hex(" ") == "04 00 00 00 00 00 07 00 02 00 00 00 02 00 00 00"
    assert COMPRESS.read(plan.plan_c)["buffer_len"].tolist() == [7, 3, 0]


@pytest.mark.parametrize("module", [reference, optimized])
@pytest.mark.parametrize(
    ("ratio", "page", "ring", "cause"),
    [(8, 16, 16, "compress_ratio must be"), (128, 256, 8, "ring_size 8"), (4, 12, 8, "swa_page_size 12")],
)
def test_both_planners_check_the_ratio_and_the_ring(module, ratio, page, ring, cause):
    one, tables = torch.tensor([1]), (torch.zeros(2, 4, dtype=torch.int32), torch.tensor([0]))
    with pytest.raises(IllegalCallError, match=cause):
        module.CompressorDecodePlan.generate(ratio, one, *tables, one, page, ring)
    with pytest.raises(IllegalCallError, match=cause):
        module.CompressorPrefillPlan.generate(ratio, one, one, one, *tables, page, ring, 1)


@pytest.mark.parametrize(
    ("pair", "num_q_tokens", "cause"),
    [((65536, 65536), 65536, "65535"), ((2**31, 1), 1, "seq_len 2147483648"), ((4, 4), 5, "num_q_tokens 5")],
)
def test_lengths_past_a_limit_are_refused_without_debug_and_before_any_launch(pair, num_q_tokens, cause):
    backend = load_backend("triton", "cpu")
    planner, before = backend.create(PrefillPlanConfig(compress_ratio=4, layout="legacy")), backend.launches()
    with pytest.raises(IllegalCallError, match=cause):
        planner.generate_legacy(4, torch.tensor([0]), *to_seq_extend([pair])[:2], num_q_tokens, CPU)
    assert backend.launches() == before


def test_planning_never_waits_for_the_device():
    """A tensor on the meta device has no data, so any wait for one would raise."""
    backend, vector = load_backend("torch", "cpu"), torch.empty(2, dtype=torch.int64, device="meta")
    tables = torch.empty(2, 16, dtype=torch.int32, device="meta"), vector
    prefill, decode = backend.create(PrefillPlanConfig(**PAGED)), backend.create(DecodePlanConfig(**PAGED))
    lengths = to_seq_extend([(4, 4), (9, 2)])[:2]
    assert prefill.generate(4, vector, *lengths, *tables, 8, 8, 6).plan_c.shape == (2, 16)
    assert prefill.generate(4, vector, vector, vector, *tables, 8, 8, 7).plan_c.shape == (7, 16)
    assert decode.generate(4, vector, *tables, vector, 8, 8).plan_d.shape == (2, 16)


@pytest.mark.parametrize("module", [reference, optimized])
def test_a_captured_plan_is_refilled_only_from_one_of_its_size(module):
    def plan(seq_len, extend_len):
        lengths = to_seq_extend([(seq_len, extend_len)])
        return module.CompressorPrefillPlan.generate_legacy(4, torch.tensor([0]), *lengths, CPU, use_cuda_graph=True)

    captured, later = plan(3, 3), plan(9, 3)
    captured.copy_(later)
    with pytest.raises(IllegalCallError, match="differ in ratio or size"):
        captured.copy_(plan(4, 4))
    assert (captured.plan_c.tolist(), captured.plan_w.tolist()) == (later.plan_c.tolist(), later.plan_w.tolist())
