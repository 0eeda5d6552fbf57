"""`kvconform replay` on good, wrong and broken files."""

import gzip
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvconform.conformance.catalog import COMPONENTS, all_cases
from kvconform.engine.jsonl import SPARE_LISTS, read_lines
from kvconform.engine.runner import run
from kvconform.engine.trace import read_trace, write_trace
from kvconform.fixtures import TRACES
from kvconform.reference.backend import REFERENCE

HEADER = {"format": "kvconform-trace/1", "component": "allocator.paged", "config": {"size": 16, "page_size": 4}}
ALLOC = {"op": "alloc", "args": {"need_size": 4}, "returns": [4, 5, 6, 7], "state": {"available_size": 12}}
FREE = {"op": "free", "args": {"indices": [4]}}
POOL = {"size": 4, "page_size": 4, "dtype": "float16", "layer_num": 1, "head_num": 1, "head_dim": 1}
MHA = HEADER | {"component": "pool.mha", "config": POOL}
PACKED = HEADER | {"component": "pool.dsv4_kv"}
ROW = {"dtype": "float16", "shape": [1, 1, 1], "base64": "ADw="}


def store(**row):
    return {"op": "set_kv_buffer", "args": {"layer_id": 0, "loc": [4], "cache_k": ROW | row, "cache_v": ROW}}


@pytest.mark.parametrize(
    ("lines", "line", "cause"),
    [
        ([], 1, "empty"),
        ([HEADER], 1, "no steps"),
        (["size,page_size"], 1, "malformed"),
        ([HEADER | {"format": "kvconform-trace/2"}, ALLOC], 1, "unknown format"),
        ([HEADER | {"component": "allocator.other"}, ALLOC], 1, "unsupported component"),
        ([HEADER | {"profile": "other"}, ALLOC], 1, "unknown profile"),
        ([HEADER | {"config": {"size": 16, "page_size": 3}}, ALLOC], 1, "power of two"),
        ([HEADER | {"config": {"size": 16, "page_size": 4, "sorted": True}}, ALLOC], 1, "unknown field `sorted`"),
        ([HEADER | {"config": {"size": 2**40, "page_size": 4}}, ALLOC], 1, "past the limit"),
        ([MHA | {"config": POOL | {"head_dim": 2**40}}, store()], 1, "past the limit"),
        ([PACKED | {"config": {"size": 64, "page_size": 64, "layer_num": 2**70}}, store()], 1, "past the limit"),
        ([HEADER | {"steps": 2}, ALLOC], 2, "truncated"),
        ([HEADER, json.dumps(ALLOC)[:30]], 2, "truncated"),
        ([HEADER, '{"op": "clear", "seen": ' + "[" * 100_000], 2, "nested too deeply"),
        ([HEADER, {"op": "shrink"}], 2, "unknown operation 'shrink'"),
        ([HEADER, {"op": "alloc", "args": {"need_size": "4"}, "returns": None}], 2, "Expected `int`"),
        ([HEADER, {"op": "alloc", "args": {"need_size": 4}}], 2, "needs `returns`"),
        ([HEADER, ALLOC | {"returns": ["4"]}], 2, "Expected `int`"),
        ([HEADER, ALLOC | {"state": {"free": 12}}], 2, "unknown observation 'free'"),
        ([HEADER, ALLOC, FREE, "", FREE], 5, "illegal call of free: slot 4 is not allocated"),
        ([MHA, store(shape=[1, 1, 2])], 2, "2 bytes are not"),
        ([MHA, store(strides=[1, 1])], 2, "do not fit shape"),
        ([MHA, {"op": "load_cpu_copy", "args": {"backup": "b", "indices": []}}], 2, "no earlier step"),
    ],
)
def test_bad_input_names_the_file_the_line_and_the_cause(kvconform, write_lines, lines, line, cause):
    path = write_lines(*lines)
    code, output = kvconform("replay", path, "--backend", "torch")
    assert code == 2
    assert output.startswith(f"{path}:{line}: ")
    assert cause in output


def test_unreadable_files_are_bad_input_and_the_rest_still_replay(kvconform, write_lines, tmp_path):
    cut = tmp_path / "cut.jsonl.gz"
    cut.write_bytes((TRACES / "allocator.token" / "0000.jsonl.gz").read_bytes()[:-20])
    code, output = kvconform("replay", "missing.jsonl", cut, tmp_path, write_lines(HEADER, ALLOC))
    assert code == 2
    for expected in ("missing.jsonl: cannot be read", "the file is truncated", "Is a directory", "1 steps match"):
        assert expected in output


def test_a_component_that_the_backend_lacks_is_unsupported(kvconform, write_lines):
    code, output = kvconform("replay", write_lines(HEADER, ALLOC), "--backend", "tests.broken:token_only")
    assert code == 2
    assert "does not support allocator.paged" in output


@pytest.mark.parametrize("wrong", [{"returns": [4, 5, 6, 8]}, {"returns": None}, {"state": {"available_size": 8}}])
def test_a_wrong_record_is_a_difference(kvconform, write_lines, wrong):
    code, output = kvconform("replay", write_lines(HEADER, ALLOC | wrong), "--backend", "torch")
    assert code == 1
    assert "the reference differs from what is recorded" in output


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_line_ends_blank_lines_letter_case_and_a_byte_order_mark_change_nothing(kvconform, tmp_path, line_end):
    header = HEADER | {"component": "Allocator.Paged", "profile": "SGLang-0.5.19"}
    text = "\ufeff" + (2 * line_end).join(map(json.dumps, [header, ALLOC, FREE | {"op": "FREE"}]))
    (tmp_path / "A.JSONL.GZ").write_bytes(gzip.compress(text.encode()))
    assert kvconform("replay", "A.JSONL.GZ") == (0, "A.JSONL.GZ: 2 steps match on reference (hardware, cpu)\n")


def test_joined_files_may_each_have_a_byte_order_mark(kvconform, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(
        b"".join(f"{json.dumps(each)}\n".encode("utf-8-sig") for each in (HEADER, ALLOC))
    )
    assert kvconform("replay", "a.jsonl")[0] == 0


def test_the_profile_sets_the_options_that_the_config_leaves_open(kvconform, write_lines):
    header = HEADER | {"config": {"size": 12, "page_size": 4, "need_sort": True}}
    extend = {"op": "alloc_extend", "args": {"prefix_lens": [0], "seq_lens": [4], "last_loc": [-1]}}
    steps = [
        ALLOC | {"state": {}},
        FREE,
        extend | {"args": extend["args"] | {"seq_lens": [8]}, "returns": [*range(8, 16)]},
    ]
    assert kvconform("replay", write_lines(header, *steps))[0] == 1
    assert kvconform("replay", write_lines(header | {"profile": "sglang-0.5.19-ascend"}, *steps))[0] == 0


def test_a_written_trace_replays_for_every_component(tmp_path):
    first_of_each_kind = {case.id.rpartition("/")[0]: case for case in reversed(all_cases()) if case.level == "smoke"}
    assert {kind.partition("/")[0] for kind in first_of_each_kind} == set(COMPONENTS)
    for case in first_of_each_kind.values():
        original = run(case.scenario(0), REFERENCE, None)
        write_trace(tmp_path / "trace.jsonl", original, "a test", case.id)
        replayed = run(read_trace(tmp_path / "trace.jsonl", COMPONENTS), REFERENCE, None)
        assert (case.id, replayed.failure, len(replayed.calls)) == (case.id, None, len(original.calls))


def _places(value):
    for key in value if isinstance(value, dict) else range(min(len(value), 3)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


@pytest.mark.parametrize("folder", sorted(path.name for path in TRACES.iterdir()))
@settings(max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_no_damaged_trace_gives_a_traceback(kvconform, write_lines, folder, data):
    with gzip.open(min((TRACES / folder).iterdir())) as file:
        lines = [json.loads(line) for line, _ in zip(file, range(12), strict=False)]
    lines[0].pop("steps", None)
    holder, key = data.draw(st.sampled_from([place for line in lines for place in _places(line)]))
    holder[key] = data.draw(st.sampled_from([None, True, -1, 0, 1, 2**31 - 1, 2**70, 0.5, "x", [], [[0]], {}]))
    assert kvconform("replay", write_lines(*lines), "--backend", "torch", "--in-process")[0] in (0, 1, 2)


@pytest.mark.parametrize(
    ("value", "per_line", "num_lines"), [("[]", 2**22, 1), ("{}", 2**17, 32), ("[0]", 2**23, 1), ("0", 2**26, 1)]
)
def test_a_file_that_would_swell_in_memory_is_refused_before_its_end(kvconform, tmp_path, value, per_line, num_lines):
    """The file is cut short, so a reader that got to its end would say that instead."""
    start, values = f"{json.dumps(HEADER)}\n".encode(), gzip.compress(f"{value},".encode() * 2**17)
    line = gzip.compress(b'{"op":"clear","seen":[') + values * (per_line >> 17) + gzip.compress(b"0]}\n")
    (tmp_path / "a.jsonl.gz").write_bytes((gzip.compress(start) + line * num_lines)[:-40])
    code, output = kvconform("replay", "a.jsonl.gz")
    assert (code, "past the limit" in output) == (2, True), output


def test_a_large_mapping_is_within_the_limits(write_lines):
    pairs = json.dumps([[slot, slot] for slot in range(SPARE_LISTS + 1000)], separators=(",", ":"))
    assert [text for _, text in read_lines(write_lines(pairs))] == [pairs]


def test_a_pretty_printed_trace_is_told_so(kvconform, write_lines):
    code, output = kvconform("replay", write_lines(json.dumps(HEADER, indent=2)))
    assert (code, "pretty-printed" in output) == (2, True), output


def test_bad_input_on_a_later_line_outranks_a_difference(kvconform, write_lines):
    path = write_lines(HEADER, ALLOC, FREE, FREE)
    code, output = kvconform("replay", path, "--backend", "tests.test_export:interrupts", "--in-process")
    assert (code, output.startswith(f"{path}:4: illegal call")) == (2, True), output
