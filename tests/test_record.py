"""`kvconform.record`, and traces that begin from a snapshot."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvconform import record
from kvconform.backends import load_backend
from kvconform.conformance.catalog import COMPONENTS
from kvconform.contract import IllegalCallError, MhaConfig, PagedConfig, SwaConfig, TokenConfig
from kvconform.engine.context import Context, IndexForm
from kvconform.engine.runner import run
from kvconform.engine.trace import read_trace, write_trace
from kvconform.recording.state import largest_snapshot
from kvconform.reference.backend import REFERENCE

TORCH = load_backend("torch", "cpu")
PAGED = PagedConfig(size=64, page_size=4)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def churn(allocator, config, rounds):
    """Rows come and go out of order, some in free groups, so that the free lists end up shuffled."""
    rows, context = [], Context(config, torch.device("cpu"), IndexForm())
    operations = COMPONENTS[config.component].operations
    for number in range(rounds):
        length = 1 + number * 7 % 11
        grow = operations["alloc"](length) if config.page_size == 1 else operations["alloc_extend"]([0], [length], [-1])
        if (row := grow.run(allocator, context)) is not None:
            rows.append(row.tensor)
        if len(rows) > 3 or row is None:
            allocator.free_group_begin()
            allocator.free_segments(iter([(rows.pop(number % len(rows)), 0)]))
            allocator.free_group_end()
        yield


@pytest.mark.parametrize("need_sort", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        TokenConfig(size=48),
        PAGED,
        *(SwaConfig(size=a, size_swa=b, page_size=page) for a, b in [(136, 60), (60, 136)] for page in (1, 4)),
    ],
    ids=str,
)
def test_the_latest_calls_replay_from_a_snapshot_within_the_bound(tmp_path, config, need_sort):
    config = type(config)(
        **{name: getattr(config, name) for name in config.__struct_fields__} | {"need_sort": need_sort}
    )
    path, bound = tmp_path / "live.jsonl", 2 * largest_snapshot(config)
    allocator = record(TORCH.create(config), path, max_bytes=bound)
    snapshots = []
    for _ in churn(allocator, config, 60):
        assert path.stat().st_size <= bound
        if (start := lines(path)[0].get("start")) and start not in snapshots:
            snapshots.append(start)
            assert run(read_trace(path, COMPONENTS), REFERENCE, TORCH).failure is None
    assert len(snapshots) > 2
    assert lines(path)[-1]["state"]["available_size"] == allocator.available_size()


def test_a_live_allocator_that_goes_wrong_late_is_found_by_a_replay(tmp_path, kvconform):
    inner, path = REFERENCE.create(PAGED), tmp_path / "live.jsonl"
    allocator = record(inner, path, max_bytes=4000)
    assert isinstance(allocator, type(inner))
    list(churn(allocator, PAGED, 200))
    assert kvconform("replay", path)[0] == 0
    inner.pages.ready.reverse()
    allocator.alloc(4)
    code, output = kvconform("replay", path)
    assert code == 1
    assert f"{path}:{len(lines(path))}" in output


def test_a_snapshot_survives_in_a_rewritten_trace(tmp_path):
    path = tmp_path / "live.jsonl"
    list(churn(record(TORCH.create(PAGED), path, max_bytes=4000), PAGED, 50))
    write_trace(tmp_path / "again.jsonl", run(read_trace(path, COMPONENTS), REFERENCE, None), "", "")
    assert lines(tmp_path / "again.jsonl")[0]["start"] == lines(path)[0]["start"]
    assert len(lines(tmp_path / "again.jsonl")) == len(lines(path))


def test_the_call_that_kills_the_process_is_in_the_file(tmp_path, kvconform):
    program = f"""
import os, kvconform
from kvconform.contract import PagedConfig
from kvconform.reference.backend import REFERENCE
inner = REFERENCE.create(PagedConfig(size=64, page_size=4))
allocator = kvconform.record(inner, {str(tmp_path / "live.jsonl")!r})
allocator.alloc(4)
inner.alloc = lambda need_size: os._exit(9)
allocator.alloc(need_size=8)
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1]).returncode == 9
    assert lines(tmp_path / "live.jsonl")[-1]["args"] == {"need_size": 8}
    assert "2 steps match" in kvconform("replay", tmp_path / "live.jsonl")[1]


def test_a_call_larger_than_the_bound_starts_a_new_trace(tmp_path):
    config, path = PagedConfig(size=4096, page_size=256), tmp_path / "live.jsonl"
    allocator = record(TORCH.create(config), path, max_bytes=4000)
    row = allocator.alloc(2048)
    allocator.free(row[:1])
    assert [step["op"] for step in lines(path)[1:]] == ["free"]
    assert run(read_trace(path, COMPONENTS), REFERENCE, TORCH).failure is None


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ({"pools": [{"ready": [2, 2]}]}, "a page is free twice"),
        ({"pools": [{"ready": [17]}]}, "outside the pool"),
        ({"pools": []}, "has 1 pools"),
        ({"free": [1]}, "start: "),
    ],
)
def test_a_wrong_snapshot_is_bad_input(kvconform, write_lines, start, cause):
    header = {"format": "kvconform-trace/1", "component": "allocator.paged", "config": {"size": 64, "page_size": 4}}
    code, output = kvconform("replay", write_lines(header | {"start": start}, {"op": "clear"}))
    assert code == 2
    assert ":1: " in output
    assert cause in output


def test_what_cannot_be_recorded_is_refused_before_a_file_is_written(tmp_path):
    pool = TORCH.create(MhaConfig(size=4, page_size=1, dtype="float16", layer_num=1, head_num=1, head_dim=1))
    with pytest.raises(TypeError, match="not a token, paged or SWA allocator"):
        record(pool, tmp_path / "a.jsonl")
    with pytest.raises(ValueError, match="max_bytes must be from"):
        record(TORCH.create(PAGED), tmp_path / "a.jsonl", max_bytes=10)
    assert not list(tmp_path.iterdir())


def test_an_audit_lists_the_pages_that_are_still_held_with_their_steps(tmp_path, kvconform):
    allocator = record(REFERENCE.create(PAGED), path := tmp_path / "live.jsonl")
    first, second = allocator.alloc(8), allocator.alloc(16)
    allocator.free(first[:4])
    assert kvconform("audit", path) == (
        1,
        "page 2: allocated in step 1 (line 2, alloc)\npages 3-6: allocated in step 2 (line 3, alloc)\n"
        f"{path}: 5 pages are still held after 3 steps\n",
    )
    allocator.free(torch.cat([first[4:], second]))
    assert kvconform("audit", path) == (0, f"{path}: no pages are still held after 4 steps\n")
    with pytest.raises(IllegalCallError):
        allocator.free(first[:4])
    code, output = kvconform("audit", path)
    assert code == 1
    assert "step 5 (line 6, free) is illegal" in output


def test_an_audit_says_which_pages_are_older_than_the_snapshot(tmp_path, kvconform):
    inner = TORCH.create(SwaConfig(size=8, size_swa=8, page_size=1))
    old = inner.alloc(2)
    allocator = record(inner, path := tmp_path / "live.jsonl")
    allocator.free_swa(old)
    allocator.alloc(1)
    assert kvconform("audit", path)[1].splitlines()[:3] == [
        "pages 1, 2: allocated before the recording's snapshot",
        "page 3: allocated in step 2 (line 3, alloc)",
        "window page 3: allocated in step 2 (line 3, alloc)",
    ]


def test_the_wrapper_has_the_allocators_own_attributes(tmp_path):
    """SGLang 1.0.1 keeps an object in its allocator's `__dict__`."""
    inner = TORCH.create(PAGED)
    assert record(inner, tmp_path / "live.jsonl").__dict__ is inner.__dict__
