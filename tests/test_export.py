"""`kvconform export`, and the replay of its folder with a report."""

import gzip
import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from kvconform.backends import with_kernels
from kvconform.cli import main
from kvconform.commands import export
from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.components import TOKEN
from kvconform.contract import TokenConfig
from kvconform.engine.scenario import Call, Case, Plan, Scenario
from kvconform.optimized.kernels import portable
from kvconform.verdict.model import read_report
from kvconform.verdict.required import required_cases

PROFILE = "sglang-0.5.19"
POOL_STORIES = "pool.mha/story/"
HEADER = {"format": "kvconform-trace/1", "component": "allocator.token", "config": {"size": 8}}
ALLOC = {"op": "alloc", "args": {"need_size": 2}, "returns": [1, 2]}


def pool(device):
    return with_kernels("mychip", device, store=lambda *given: portable.KERNELS.store(*given)).only("pool.mha")


def pool_writes_nothing(device):
    return with_kernels("mychip", device, store=lambda *_: None).only("pool.mha")


def pool_of_one_dtype(device):
    return replace(pool(device), dtypes=["float8_e4m3fn"])


def interrupts(device):
    def take(ring, count):
        if count == 3:
            raise KeyboardInterrupt
        return portable.KERNELS.take(ring, count) + 1

    return with_kernels("mychip", device, take=take)


def lines_of(path):
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


@pytest.fixture(autouse=True)
def _shrinks_briefly(monkeypatch):
    monkeypatch.setattr("kvconform.commands.replay.SHRINK_SECONDS", 0.2)


@pytest.fixture
def exported(kvconform, tmp_path):
    def call(*options, folder="out"):
        code, output = kvconform("export", folder, *options)
        assert code == 0, output
        return json.loads((tmp_path / folder / "index.json").read_text())

    return call


@pytest.fixture
def replayed(kvconform, tmp_path):
    """Gives the exit code, the output and the one backend's report."""

    def call(backend, *paths):
        name = f"{__name__}:{backend}" if backend in globals() else backend
        code, output = kvconform(
            "replay", *paths, "--backend", name, "--device", "cpu", "--in-process", "--report", "r"
        )
        return code, output, read_report(tmp_path / "r/report.json").backends[0]

    return call


def test_a_case_of_each_component_is_written_and_replays(exported, kvconform):
    required = sorted(required_cases(PROFILE), key=lambda case: ("/story/" in case, "/illegal/" in case, case))
    cases = {case.partition("/")[0]: case for case in required}.values()
    index = exported(*(f"--only={case}" for case in cases))
    assert (set(cases) - index["cases"].keys(), index["left_out"]) == (set(), {})
    code, output = kvconform("replay", "out")
    assert (code, f"{len(index['cases'])} passed, 0 failed, 0 unsupported" in output) == (0, True), output


def test_an_export_has_the_required_cases_and_follows_its_profile_and_seed(exported, tmp_path):
    only = ["--only", "allocator.paged/story/", "--only", "allocator.token/traffic/"]
    first, again = exported(*only), exported(*only, folder="again")
    assert first == again
    assert first["cases"].keys() == {case for case in required_cases(PROFILE) if case.startswith(tuple(only))}
    assert exported(*only, "--seed", 1, folder="seed")["cases"] != first["cases"]
    other = exported("--only", "allocator.paged/story/", "--profile", "SGLang-1.0.1", folder="other")
    assert other["cases"].keys() == {case for case in required_cases("sglang-1.0.1") if case.startswith(only[1])}
    assert lines_of(next((tmp_path / "other").rglob("*.gz")))[0]["profile"] == "sglang-1.0.1"


def test_each_step_has_the_buffers_after_it_but_not_the_padding_slot(exported, tmp_path):
    exported("--only", POOL_STORIES)
    steps = [step for path in (tmp_path / "out").rglob("*.gz") for step in lines_of(path)[1:]]
    assert steps
    assert all("sha256" in step["state"]["k"] and "k_padding" not in step["state"] for step in steps)


def test_each_scenario_gets_a_file_and_a_case_that_no_trace_holds_is_named(exported, tmp_path, monkeypatch):
    def case(name, *sizes):
        steps = [Call(op.Alloc(1)), Call(op.Alloc(2))]
        scenarios = [Scenario(TOKEN, TokenConfig(size=size), steps, order="any") for size in sizes]
        return Case(f"allocator.token/search/{name}", "standard", lambda _: scenarios[0], lambda *_: Plan(scenarios))

    cases = [case("small", 2, 4), case("huge", 2, 2**30)]
    monkeypatch.setattr(export, "all_cases", lambda: cases)
    monkeypatch.setattr(export, "required_cases", lambda _: {each.id for each in cases})
    index = exported()
    assert "past the limit" in index["left_out"]["allocator.token/search/huge"]
    files = sorted((tmp_path / "out").rglob("*.gz"))
    assert files == [tmp_path / "out" / name for name in index["cases"]["allocator.token/search/small"]]
    steps = [[(step["returns"], step["state"]["available_size"]) for step in lines_of(path)[1:]] for path in files]
    assert steps == [[([1], 1), (None, 1)], [([1], 3), ([2, 3], 1)]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["."], "not empty"),
        (["input.jsonl"], "File exists"),
        (["out", "--profile", "other"], "unknown profile"),
        (["out", "--only", "allocator.tokens"], "'allocator.tokens' in its id"),
    ],
)
def test_bad_input_gets_a_message_and_changes_nothing(kvconform, write_lines, tmp_path, arguments, cause):
    path = write_lines("")
    code, output = kvconform("export", *arguments)
    assert (code, cause in output, list(tmp_path.iterdir())) == (2, True, [path]), output


def test_an_interrupted_export_leaves_no_file(tmp_path, monkeypatch):
    def interrupt(path):
        raise KeyboardInterrupt

    monkeypatch.setattr(export, "digest", interrupt)
    assert (main(["export", str(tmp_path)]), list(tmp_path.iterdir())) == (130, [])


def test_only_whole_and_supported_cases_count_for_the_verdict(exported, replayed, tmp_path, monkeypatch):
    cases = exported("--only", POOL_STORIES)["cases"]
    monkeypatch.setattr("kvconform.commands.replay_report.required_cases", lambda _: set(cases))
    code, _, backend = replayed("pool", "out")
    assert (code, backend.verdict, {each.case for each in backend.results}) == (0, "conforms", set(cases))
    code, _, backend = replayed("pool_of_one_dtype", "out")
    assert (code, backend.verdict) == (0, "incomplete")

    path = next((tmp_path / "out").rglob("*.gz"))
    header, step, *_ = lines_of(path)
    path.write_bytes(gzip.compress(f"{json.dumps(header | {'steps': 1})}\n{json.dumps(step)}".encode(), mtime=1))
    code, _, backend = replayed("pool", "out")
    assert (code, backend.verdict) == (0, "incomplete")
    path.unlink()
    code, output, backend = replayed("pool", "out")
    assert (code, backend.verdict, "cannot be read" in output) == (2, "incomplete", True)


def test_the_report_of_a_failed_replay_can_be_sent(exported, replayed, kvconform, tmp_path, monkeypatch):
    exported("--only", POOL_STORIES)
    code, _, backend = replayed("pool_writes_nothing", tmp_path / "out")
    assert (code, backend.verdict) == (1, "fails")
    assert str(tmp_path) not in (tmp_path / "r/report.json").read_text()
    monkeypatch.chdir("r")
    message = next(each.message for each in backend.results if each.outcome == "failed")
    command = shlex.split(message.rpartition("\nreplay ")[2])[1:]
    assert kvconform(*command, "--in-process")[0] == 1
    code, output = kvconform(*command, "--report", ".")
    assert (code, "another folder" in output, Path(command[1]).exists()) == (2, True, True)


def test_a_report_of_single_traces_has_each_and_earns_no_verdict(replayed, write_lines, tmp_path):
    good, wrong = write_lines(HEADER, ALLOC), write_lines(HEADER, ALLOC | {"returns": [2, 1]}, name="wrong.jsonl")
    code, _, backend = replayed("torch", good, good)
    assert (code, backend.verdict, backend.outcomes(), backend.steps()) == (0, "incomplete", {"passed": 2}, 2)
    code, _, backend = replayed("torch", good, wrong)
    assert (code, backend.verdict, backend.outcomes()) == (1, "fails", {"passed": 1, "failed": 1})
    assert replayed("torch", good, "missing.jsonl")[0] == 2
    assert "missing.jsonl" in (tmp_path / "r/report.html").read_text()
    code, _, backend = replayed("nobody", good)
    assert (code, backend.verdict, "unknown backend" in backend.error) == (2, "fails", True)


def test_an_interruption_loses_no_failure(replayed, write_lines, tmp_path):
    last = write_lines(HEADER, {"op": "alloc", "args": {"need_size": 3}, "returns": [1, 2, 3]}, name="last.jsonl")
    code, _, backend = replayed("interrupts", write_lines(HEADER, ALLOC), last)
    assert (code, backend.verdict) == (130, "fails")
    assert "interrupted" in read_report(tmp_path / "r/report.json").stopped


def test_a_report_that_cannot_be_written_is_refused_before_the_replay(kvconform, write_lines):
    path = write_lines(HEADER, ALLOC)
    code, output = kvconform("replay", path, "--report", path / "r")
    assert (code, "cannot be written" in output, "match" in output) == (2, True, False)
