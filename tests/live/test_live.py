"""The plug-in in a real SGLang engine on a CPU. `scripts/live` runs these in an environment that has SGLang."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(find_spec("sglang") is None, reason="needs SGLang; run scripts/live")
NGRAM = {"speculative_algorithm": "NGRAM", "speculative_ngram_capacity": 100_000, "speculative_num_draft_tokens": 4}
WINDOW = {"model": "window", "max_total_tokens": 400}


class Run:
    def __init__(self, folder, watch=True, serve="", fork=True, **setup):
        self.folder = folder / "watch"
        variables = {"KVCONFORM_WATCH": str(self.folder) * watch, "KVCONFORM_SERVE": serve}
        command = [sys.executable, "-m", "tests.live.engine", json.dumps({"fork": fork, **setup})]
        with (folder / "log").open("w") as log:  # SGLang kills its whole process group when its scheduler fails.
            options = {"stdout": log, "stderr": log, "start_new_session": True, "timeout": 600}
            self.code = subprocess.run(
                command, cwd=Path(__file__).parents[2], env=os.environ | variables, **options
            ).returncode
        self.log = (folder / "log").read_text()

    @property
    def counts(self):
        assert self.code == 0, self.log[-4000:]
        return json.loads(self.log.partition("counts:")[2].splitlines()[0])

    def named(self):
        findings = [json.loads(path.read_text()) for path in sorted(self.folder.glob("*/finding-*.json"))]
        return [(finding["rule"], finding["request"]) for finding in findings]

    def is_right(self):
        assert self.counts["tokens"] > 400
        assert self.counts["wrong"] == 0
        assert min(self.counts["hits"], self.counts["retractions"], self.counts["aborts"]) > 0
        assert set(self.counts["addresses"]) <= {"127.0.0.1"}
        return True


def test_a_server_that_is_served_and_watched_as_a_user_starts_it(tmp_path, kvconform):
    run = Run(tmp_path, serve="torch", fork=False, page_size=4)
    assert run.is_right()
    assert "kvconform: serving on the backend torch" in run.log
    assert kvconform("audit", run.folder)[0] == 0


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize(("watch", "serve"), [(False, ""), (True, ""), (False, "torch"), (True, "torch")])
def test_the_tokens_are_those_of_transformers(tmp_path, kvconform, page_size, watch, serve):
    run = Run(tmp_path, watch, serve, page_size=page_size)
    assert run.is_right()
    assert ("kvconform: serving" in run.log) == bool(serve)
    assert kvconform("audit", run.folder)[0] == (0 if watch else 2)


@pytest.mark.parametrize(
    "setup",
    [
        {"traffic": "storm", "page_size": 4, "enable_mixed_chunk": True},
        {"traffic": "storm", "page_size": 1, **WINDOW},
        {"traffic": "storm", "page_size": 4, **WINDOW},
        {"traffic": "storm", "page_size": 4, "serve": "torch", "schedule_policy": "lpm"},
        {"model": "mla", "serve": "torch"},
        NGRAM,
        {**NGRAM, "serve": "torch"},
    ],
    ids=["mixed", "window1", "window4", "served-lpm", "served-mla", "ngram", "served-ngram"],
)
def test_the_watch_is_silent(tmp_path, kvconform, setup):
    run = Run(tmp_path, **setup)
    assert run.is_right()
    assert bool(run.counts["verify_steps"]) == ("speculative_algorithm" in setup)
    code, output = kvconform("audit", run.folder)
    assert code == 0, output
    assert ("SWATokenToKVPoolAllocator" in output) == (setup.get("model") == "window")


@pytest.mark.parametrize(
    "setup",
    [{"disable_radix_cache": True}, {"disable_radix_cache": True, "serve": "torch"}, {"traffic": "beam"}],
    ids=["no-tree", "served-no-tree", "beam"],
)
def test_the_watch_is_silent_with_no_prefix_hit(tmp_path, kvconform, setup):
    run = Run(tmp_path, page_size=1 if "traffic" in setup else 4, **setup)
    assert (run.counts["hits"], run.counts["wrong"]) == (0, 0)
    assert kvconform("audit", run.folder)[0] == 0


def test_each_planted_bug_is_named_with_its_request(tmp_path):
    bugs = {
        "keeps_its_last_page": ("hit-0", "live.leak"),
        "keeps_its_row": ("chunked-0", "live.row-leak"),
        "row_keeps_its_duplicates": ("twins-1", "live.stale-row"),
        "keeps_its_lock": ("again-0", "live.lock-leak"),
        "frees_twice": ("flushed-0", "live.double-free"),
    }
    run = Run(tmp_path, page_size=4, bugs={name: request for name, (request, _) in bugs.items()})
    assert run.named() == [(rule, request) for request, rule in bugs.values()]


@pytest.mark.parametrize(
    ("bug", "request_id", "rule", "setup"),
    [
        ("keeps_its_last_page", "hit-0", "live.leak", {"page_size": 1}),
        ("duplicates_are_not_freed", "twins-1", "live.leak", {}),
        ("allocator_drops_a_free", "again-0", "live.leak", {}),
        # This is the last request, as pages that stay locked can leave too little room for a later one.
        ("tree_ignores_an_unlock", "flushed-0", "live.lock-leak", {}),
        ("frees_a_page_of_the_tree", "hit-0", "live.two-owners", {}),
        ("is_never_released", "aborted-0", "live.row-leak", {}),
        ("window_pages_are_not_freed", "chunked-0", "live.leak", WINDOW),
        ("window_is_freed_early", "hit-0", "live.stale-row", WINDOW),
    ],
)
def test_the_first_finding_names_the_bug_even_if_the_server_dies(tmp_path, bug, request_id, rule, setup):
    run = Run(tmp_path, bugs={bug: request_id}, **{"page_size": 4} | setup)
    assert f"planted: {bug}" in run.log
    assert run.named()[:1] == [(rule, request_id)], run.log[-4000:]


def test_a_recording_of_a_window_allocator_replays(tmp_path, kvconform):
    assert Run(tmp_path, watch=False, page_size=4, record=str(path := tmp_path / "live.jsonl"), **WINDOW).is_right()
    assert '"allocator.swa"' in path.read_text()
    assert kvconform("replay", path)[0] == 0


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ({"serve": "tourch"}, "'tourch' is no backend to serve on"),
        ({"serve": "npu", "page_size": 4}, "its keys are laid out as"),
        ({"serve": "torch", **WINDOW}, "this server needs a SWAKVPool"),
        ({"serve": "torch", "schedule_policy": "dfs-weight"}, "does not work with --schedule-policy dfs-weight"),
        ({"enable_streaming_session": True}, "KVCONFORM_WATCH does not work with --enable-streaming-session"),
    ],
    ids=["backend", "layout", "window", "policy", "session"],
)
def test_what_cannot_be_followed_stops_the_server_with_the_reason(tmp_path, setup, reason):
    run = Run(tmp_path, **setup)
    assert run.code != 0
    assert reason in run.log
