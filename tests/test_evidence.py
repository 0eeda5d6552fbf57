"""A verdict rests on what was compared, and says what it is about."""

import re
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps

import pytest
import torch
from msgspec import structs

from kvconform.backends import load_backend, with_kernels
from kvconform.conformance.catalog import COMPONENTS, all_cases
from kvconform.contract import BackendUnavailableError
from kvconform.contract.backend import is_a_ports
from kvconform.reference.backend import REFERENCE
from kvconform.verdict import summary
from kvconform.verdict.evidence import Evidence
from kvconform.verdict.judge import judge
from kvconform.verdict.model import Withheld
from kvconform.worker import choice
from kvconform.worker.members import INTERFACES, lacking_members
from tests.verdict_ports import SMALL, TOKEN

STORY = f"{TOKEN}/story/freed-slots"
STORIES = f"{TOKEN}/story/"
WITHOUT_LONG_CASES = f"{TOKEN}/ and not /search/ and not /large/"
SCOPE = f"1 of {len(COMPONENTS)} components, hardware on cpu, profile sglang-0.5.19"


def test_a_port_whose_kernel_ran_conforms_until_any_evidence_is_taken_away(run_port):
    code, output, report = run_port("honest", SMALL, "--require", "conforms")
    assert code == 0
    assert f"verdict: conforms ({SCOPE}; the port's code that ran is 1 kernel (compressor_gather), and" in output

    (backend,) = report.backends
    results = [each for each in backend.results if each.component == SMALL]
    operation, rule = min(results[0].operations), results[0].rules[0]
    results[-1].outcome = "unsupported"
    results[-1].withheld = Withheld(1, {operation: 1}, [rule])
    judge(report)
    assert backend.verdict == "conforms"  # Other cases have that operation and that rule.
    for each in results:
        each.operations.pop(operation, None)
        each.rules = [name for name in each.rules if name != rule]
    judge(report)
    assert (backend.verdict, backend.reasons) == (
        "incomplete",
        [f"no call of {operation} on {SMALL} was compared", f"{rule} went unchecked on {SMALL}"],
    )


def test_the_verdict_says_when_no_code_was_the_ports(run_port):
    code, output, _ = run_port("borrowed", SMALL)
    assert code == 0
    assert f"verdict: conforms ({SCOPE}; no code was the port's, and all that ran is kvconform's)" in output


@pytest.mark.parametrize(
    ("port", "gap"),
    [
        ("idle_kernel", "the port's kernel store never ran"),
        ("idle_class", f"the port's class for {TOKEN} never ran"),
        ("unreachable_component", f"no step of {TOKEN} was compared: backend port does not support page_size 1"),
    ],
)
def test_what_was_supplied_or_declared_and_never_ran_is_named(run_port, port, gap):
    code, _, report = run_port(port, f"{SMALL} or {TOKEN}/")
    assert (code, report.backends[0].verdict) == (0, "incomplete")
    assert any(reason.startswith(gap) for reason in report.backends[0].reasons)


def test_a_port_with_narrow_limits_conforms_and_is_held_to_every_operation(run_port):
    code, _, report = run_port("narrow", "pool.mla/")
    assert (code, report.backends[0].verdict) == (0, "conforms")
    made = Evidence(report.backends[0].results)
    assert set(made.operations) == set(COMPONENTS["pool.mla"].operations) - {"move_kv_cache"}
    assert made.values == {"dtype": {"bfloat16"}, "page_size": {128}}

    code, output, _ = run_port("narrow_and_deaf_to_transfers", "pool.mla/story/getters")
    assert (code, "rule     pool.layer-wait" in output, "page_size=128" in output) == (1, True, True)


def test_a_declared_page_size_or_dtype_that_no_case_compared_is_a_gap(run_port):
    report = run_port("narrow", "pool.mla/options")[2]
    (backend,) = report.backends
    backend.results = [each for each in backend.results if each.outcome != "not run"]
    limits = structs.replace(backend.facts.limits, page_sizes=(128, 512), dtypes=("bfloat16", "float16"))
    backend.facts = structs.replace(backend.facts, limits=limits)
    judge(report)
    assert backend.reasons == [
        f"no step of pool.mla was compared at {each}" for each in ("dtype float16", "page size 512")
    ]


def test_a_declared_operation_that_is_always_refused_is_a_gap(run_port):
    report = run_port("dodges_clear", STORIES)[2]
    (backend,) = report.backends
    backend.results = [each for each in backend.results if each.outcome != "not run"]
    judge(report)
    assert backend.verdict == "incomplete"
    assert re.match(rf"no call of clear\b.* on {TOKEN} was compared", backend.reasons[0])


def test_a_kernel_in_the_interpreter_makes_the_run_interpreted(run_port):
    _, output, report = run_port("interpreted_in_secret", f"{SMALL}/story")
    assert report.backends[0].facts.mode == "interpreted"
    assert "components, interpreted on cpu" in output
    assert "the run was interpreted, and says nothing of hardware" in report.backends[0].reasons


def test_torch_dtypes_are_taken_by_name(run_port):
    code, _, report = run_port("stores_nothing", "pool.mha/story/padding-moves")
    (backend,) = report.backends
    assert (code, backend.verdict, backend.facts.limits.dtypes) == (1, "fails", ("float16", "bfloat16"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"factories": {"allocator.tokens": dict}}, "component 'allocator.tokens'; there are allocator.token, "),
        ({"dtypes": ["bf16"]}, "dtype 'bf16'; there are .*bfloat16"),
        ({"dtypes": [torch.int8]}, "dtype 'int8'; there are"),
        ({"dtypes": "float16"}, "dtypes must be a tuple"),
        ({"page_sizes": [48]}, "page size 48"),
        ({"page_sizes": ["16"]}, "page size '16'"),
        ({"mode": "simulated"}, "mode 'simulated'; there are hardware"),
        ({"index_dtype": torch.int16}, "index_dtype torch.int16"),
        ({"eviction_policies": ["lur"]}, "eviction policy 'lur'; there are .*lru"),
        ({"left_out": [(TOKEN, "fre")]}, f"operation 'fre' of {TOKEN} in left_out; there are .*free"),
        ({"left_out": [(TOKEN, "move_kv_cache")]}, "operation 'move_kv_cache'"),
        ({"left_out": [("allocator", "free")]}, "component 'allocator' in left_out"),
        ({"left_out": (TOKEN, "free")}, "a tuple of a component and an operation"),
        ({"never_waits": {TOKEN: ["aloc"]}}, f"operation 'aloc' of {TOKEN} in never_waits"),
    ],
)
def test_a_declaration_of_something_unknown_is_an_error(monkeypatch, fields, cause):
    monkeypatch.setattr(
        choice, "declared", lambda device: replace(with_kernels("port", device), **fields), raising=False
    )
    with pytest.raises(BackendUnavailableError, match=cause):
        choice.Choice(f"{choice.__name__}:declared", "cpu").load()


def test_pools_may_share_one_list_of_operations_that_they_leave_out(monkeypatch):
    left_out = [(pool, "set_mla_kv_buffer") for pool in ("pool.mla", "pool.dsv4_index")]
    monkeypatch.setattr(choice, "declared", replace(REFERENCE, left_out=left_out), raising=False)
    assert choice.Choice(f"{choice.__name__}:declared").load().left_out == left_out


def test_a_decorator_does_not_change_whose_code_a_function_is():
    @wraps(with_kernels)
    def wrapper():
        pass

    assert [is_a_ports(each) for each in (wrapper, torch.no_grad()(wrapper))] == [True, True]
    assert [is_a_ports(each(with_kernels)) for each in (contextmanager, torch.no_grad())] == [False, False]


@pytest.mark.parametrize(
    ("port", "device", "case", "rule"),
    [
        ("waits", "sim-cuda", "story/two-requests", "call.no-wait"),
        ("many_variants", "cpu", "sweep/doubling-page16", "kernel.few-variants"),
    ],
)
def test_a_cost_fails_only_a_port_that_promised_it(run_port, monkeypatch, port, device, case, rule):
    monkeypatch.setattr("kvconform.plugin.check.FIRST_SHRINK_SECONDS", 0)
    code, output, lenient = run_port(port, f"allocator.paged/{case}", device=device)
    assert (code, lenient.backends[0].outcomes()["failed"]) == (0, 0)
    assert re.search(f"cost: {rule}: .* did not promise this", output)

    code, output, strict = run_port(f"{port}_against_its_word", f"allocator.paged/{case}", device=device)
    assert (code, strict.backends[0].reasons) == (1, ["1 case broke a rule of cost that it promised to keep"])
    assert re.search(f"cost, not a wrong result: .*{rule}", output)


def test_a_waiver_covers_a_crash_only_by_its_rule(run_port, waivers, monkeypatch):
    monkeypatch.setattr("kvconform.plugin.check.FIRST_SHRINK_SECONDS", 0)
    code, output, report = run_port("crashes", STORY, *waivers(case=f"{STORY}*"), in_process=False)
    assert (code, report.backends[0].verdict) == (1, "fails")
    assert "it covers a crash or a hang only if it names the rule, call.no-crash" in output
    code, _, report = run_port("crashes", STORY, *waivers(rule="call.no-crash"), in_process=False)
    assert (code, report.backends[0].outcomes()["waived"]) == (0, 1)


def test_a_waiver_that_hides_other_rules_makes_the_run_incomplete(run_port, waivers):
    _, _, whole = run_port("sound", STORIES)
    code, _, report = run_port("one_off_and_never_frees", STORIES, *waivers(rule="allocator.alloc"))
    (backend,) = report.backends
    assert (code, backend.verdict) == (0, "incomplete")
    assert re.search(rf"waivers left .*allocator\.free\b.* unchecked on {TOKEN}", "\n".join(backend.reasons))
    assert f"kept {whole.backends[0].steps() - backend.steps()} steps from being compared" in backend.reasons[-1]


def test_a_waiver_of_one_operation_leaves_no_gap(run_port, waivers):
    code, _, report = run_port("never_clears", WITHOUT_LONG_CASES, *waivers(rule="allocator.clear"))
    assert (code, report.backends[0].outcomes()["waived"] > 0) == (0, True)
    assert [reason for reason in report.backends[0].reasons if reason.startswith("waivers")] == []


def test_require_makes_the_exit_code_follow_the_verdict(run_port):
    code, output, _ = run_port("honest", f"{SMALL}/story", "--require", "passes")
    assert (code, "--require passes is not met" in output) == (1, True)
    code, _, report = run_port("honest", SMALL, "--require", "passes", "--order", "any")
    assert (code, report.backends[0].verdict) == (0, "passes")
    judge(report, "conforms")
    assert report.problems == ["--require conforms is not met: tests.verdict_ports:honest got passes"]


def test_the_members_that_a_class_lacks_are_listed_at_once_before_its_cases(run_port):
    _, output, _ = run_port("lacks_members", STORY)
    found = re.search(f"the class for {TOKEN} lacks (.*)", output)
    members = set(re.findall(r"\w+", found[1]))
    assert {"available_size", "clear", "free", "free_group_begin"} <= members
    assert not {"alloc", "size", "free_segments"} & members
    assert found.start() < output.index("test_allocators.py")


@pytest.mark.parametrize("name", ["reference", "torch"])
def test_no_built_in_class_lacks_a_member(name):
    backend = load_backend(name, "cpu")
    cases = {case.id.partition("/")[0]: case for case in all_cases() if "/story/" in case.id or "/traffic/" in case.id}
    assert set(INTERFACES) == set(COMPONENTS) == set(cases)
    lacking = {component: lacking_members(backend, case.scenario(0).config) for component, case in cases.items()}
    assert {component: members for component, members in lacking.items() if members} == {}


def test_the_summary_and_the_page_say_what_was_fitted_and_searched(run_port, tmp_path):
    _, output, report = run_port("without_groups", f"{TOKEN}/traffic/page1")
    fitted = "steps are left out, as the backend lacks their calls"
    assert fitted in output
    assert fitted in (tmp_path / "report/report.html").read_text()
    first, second = [each for each in report.backends[0].results if each.outcome == "passed"]
    first.searched = {"states": 10, "pairs": 50, "histories": 7, "depth": 3}
    second.searched = {"states": 1, "pairs": 5, "histories": 2, "depth": 4}
    assert "  2 searches covered 11 states, 55 pairs and 9 histories, to a depth of 3 to 4" in summary.lines(report)
