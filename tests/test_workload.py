"""`kvconform workload`, as a user runs it."""

import gzip
import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from kvconform.backends import with_kernels
from kvconform.optimized.backend import assemble
from kvconform.optimized.kernels import portable
from kvconform.recording import history

SAMPLE = Path(__file__).parent / "samples" / "workload-1.json"
SMALL = ["--device", "cpu", "--page-size", 64, "--pool-size", 1280]


def request(input_length, output_length, *hash_ids):
    return {"timestamp": 0, "input_length": input_length, "output_length": output_length, "hash_ids": hash_ids}


THREE = [request(600, 3, 0, 1), request(1000, 0, 0, 2), request(700, 1, 3, 4)]


def descending_pages(device):
    def release(ring, slots, *rest):
        """A ring of page size 1 is given whole pages, such as those of an evicted node."""
        portable.KERNELS.release(ring, slots.flip(0) if ring.page_size == 1 else slots, *rest)

    return assemble("descending", replace(portable.KERNELS, release=release), device, "hardware")


def overwrites_a_neighbour(device):
    """A store of one token also zeroes the slot before it. Only a check of the whole row sees that."""

    def store(buffer, slots, rows, scale):
        portable.KERNELS.store(buffer, slots, rows, scale)
        if len(slots) == 1:
            buffer[:, slots - 1] = 0

    return assemble("overwrites", replace(portable.KERNELS, store=store), device, "hardware")


def _out_of_memory(*_):
    raise RuntimeError("the chip is out of memory")


def extend_raises(device):
    return with_kernels("mychip", device, extend=_out_of_memory)


def take_raises(device):
    return with_kernels("mychip", device, take=_out_of_memory)


def constructor_raises(device):
    base = with_kernels("mychip", device)
    return base.with_class("cache.radix", _no_driver).with_class("lifecycle", _no_driver)


def _no_driver(config, **parts):
    _out_of_memory()


@pytest.fixture(autouse=True)
def _shrinks_briefly(monkeypatch):
    monkeypatch.setattr(history, "SHRINK_SECONDS", 0.5)
    monkeypatch.setattr("kvconform.commands.replay.SHRINK_SECONDS", 0)


@pytest.fixture
def figures(kvconform):
    def call(*arguments):
        code, output = kvconform("workload", "--json", *arguments)
        assert code == 0, output
        return json.loads(output.splitlines()[0])

    return call


@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_prefill_only_gives_the_figures_of_the_sample(figures, write_lines, backend):
    """Prompts are cut to 576, 960 and 640. The second hits block 0, and the third evicts both tails."""
    seen = figures(write_lines(*THREE), *SMALL, "--prefill-only", "--check", "--backend", backend)
    assert (seen["prompt_tokens"], seen["hit_tokens"], seen["evicted_tokens"]) == (2176, 512, 512)
    assert seen["seconds"] > 0
    assert seen | {"seconds": 0} == json.loads(SAMPLE.read_text()) | {"backend": backend, "seconds": 0}


def test_decoding_in_a_small_pool_retracts_and_still_finishes(figures, write_lines):
    path = write_lines(*(request(8, 20, block) for block in (0, 1, 0)), request(0, 5))
    seen = figures(path, "--device", "cpu", "--page-size", 4, "--pool-size", 48, "--check")
    assert (seen["requests"], seen["prompt_tokens"]) == (4, 24)
    assert seen["retractions"] > 0
    assert seen["evicted_tokens"] > 0


def test_the_synthetic_workload_follows_its_seed(figures):
    options = ["--device", "cpu", "--limit", 40, "--pool-size", 16384, "--prefill-only"]
    first, again, other = (figures(*options, "--seed", seed) | {"seconds": 0} for seed in (1, 1, 2))
    assert first == again != other
    assert first["requests"] == 40
    assert first["hit_tokens"] > 0
    assert figures(*options, "--seed", 1, "--policy", "MRU")["hit_tokens"] != first["hit_tokens"]


def test_a_file_as_users_save_it_gives_the_same_figures(kvconform, write_lines, tmp_path):
    text = "\ufeff" + "\r\n\r\n".join(map(json.dumps, THREE))
    (saved := tmp_path / "saved.JSONL.GZ").write_bytes(gzip.compress(text.encode()))
    clean, other = (kvconform("workload", path, *SMALL)[1].splitlines() for path in (write_lines(*THREE), saved))
    assert clean[:-1] == other[:-1]
    assert ["prompt_tokens", "2300"] in map(str.split, clean)


@pytest.mark.parametrize("mode", [[], ["--prefill-only"]])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{oops", "malformed"),
        (request(1024, 1, *range(64)), "would fit blocks of 16 tokens"),
        ({"input_length": 5, "output_length": 1}, "hash_ids"),
        (request(513, 1, 0), "needs 2 hash_ids"),
        (request(-1, 1, 0), "input_length"),
        (request(5, 1, 2**60), "hash_ids"),
        (request(1500, 1, 0, 1, 2), "the pool has 1280"),
    ],
)
def test_a_bad_line_is_named_unless_the_limit_comes_first(kvconform, write_lines, mode, line, cause):
    path = write_lines(THREE[0], line)
    code, output = kvconform("workload", path, *SMALL, *mode)
    assert (code, output.startswith(f"{path}:2: "), cause in output) == (2, True, True), output
    assert kvconform("workload", path, *SMALL, *mode, "--limit", 1)[0] == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--page-size", 3], "power of two"),
        (["--pool-size", 8], "--pool-size"),
        (["--pool-size", 2**40], "--pool-size"),
        (["--policy", "random"], "slru"),
        (["--limit", 0], "--limit"),
        (["input.jsonl", "--block-size", 0], "--block-size"),
        (["--backend", "nobody"], "unknown backend"),
        (["missing.jsonl", *SMALL], "missing.jsonl: cannot be read"),
        (["input.jsonl", *SMALL], "no request"),
    ],
)
def test_bad_options_get_a_message(kvconform, write_lines, options, cause):
    write_lines("")
    code, output = kvconform("workload", *options)
    assert (code, cause in output) == (2, True), output


@pytest.mark.parametrize(
    ("backend", "mode", "words"),
    [
        ("descending_pages", ["--prefill-only"], ["cache.free-order", "line 3"]),
        ("descending_pages", [], ["lifecycle.grow", "extend of line 3"]),
        ("overwrites_a_neighbour", [], ["lifecycle.reads-back", "release_kv_cache of line 1", "[599, 600]"]),
    ],
)
def test_the_check_finds_a_fault(kvconform, write_lines, backend, mode, words):
    arguments = ["workload", write_lines(*THREE), *SMALL, *mode, "--backend", f"{__name__}:{backend}"]
    assert kvconform(*arguments)[0] == 0
    code, output = kvconform(*arguments, "--check")
    assert (code, [word for word in words if word not in output]) == (1, []), output


def replayed(kvconform, output):
    return kvconform(*shlex.split(re.search(r"^replay +.*? (replay .*)", output, re.MULTILINE)[1]), "--in-process")


@pytest.mark.parametrize("seconds", [0, 0.5], ids=["whole", "shrunk"])
@pytest.mark.parametrize(
    ("backend", "mode"),
    [("extend_raises", []), ("take_raises", ["--prefill-only"]), ("constructor_raises", [])],
)
def test_an_exception_is_a_failure_with_its_trace(kvconform, write_lines, monkeypatch, backend, mode, seconds):
    monkeypatch.setattr(history, "SHRINK_SECONDS", seconds)
    path = write_lines(request(600, 3, 2**40, 1), *THREE)
    arguments = ["workload", path, *SMALL, *mode, "--backend", f"{__name__}:{backend}"]
    code, output = kvconform(*arguments)
    assert (code, "RuntimeError: the chip is out of memory" in output, "only --check" in output) == (1, True, True)
    code, output = kvconform(*arguments, "--check")
    assert (code, "breaks call.completes" in output) == (1, True), output
    code, output = replayed(kvconform, output)
    assert (code, "RuntimeError: the chip is out of memory" in output) == (1, True), output


@pytest.mark.parametrize("mode", [[], ["--prefill-only"]])
def test_a_wrong_result_in_the_default_pool_leaves_a_trace_too(kvconform, write_lines, monkeypatch, mode):
    monkeypatch.setattr(history, "SHRINK_SECONDS", 0)
    pool = SMALL if mode else ["--device", "cpu"]
    backend = f"{__name__}:{'descending_pages' if mode else 'overwrites_a_neighbour'}"
    arguments = ["workload", write_lines(*THREE), *pool, *mode, "--backend", backend, "--check"]
    code, output = replayed(kvconform, kvconform(*arguments)[1])
    assert (code, "the reference differs" in output) == (1, False), output
    monkeypatch.setattr(history, "MAX_TOKENS", 1000)
    assert "too long for a trace" in kvconform(*arguments)[1]


@pytest.mark.parametrize(
    ("size", "options", "hit"), [(16, [], 32), (1, [], 0), (2048, [], 4096), (48, ["--block-size", 48], 96)]
)
def test_the_block_size_follows_from_the_ids_and_lengths(figures, write_lines, size, options, hit):
    """The prompts share their first two blocks, and the first is too short to tell the size."""
    lines = [request(1, 1, 50), request(3 * size, 1, 0, 1, 2), request(4 * size - size // 2, 1, 0, 1, 3, 4)]
    seen = figures(write_lines(*lines), "--device", "cpu", "--page-size", 4, "--prefill-only", *options)
    assert seen["hit_tokens"] == hit


def test_a_block_size_that_is_no_power_of_two_is_named(kvconform, write_lines):
    code, output = kvconform("workload", write_lines(request(1200, 1, *range(25))), *SMALL)
    assert (code, "blocks of 48 to 49 tokens, and `workload --block-size`" in output) == (2, True), output


def test_ids_for_the_output_leave_the_block_size_as_it_is(figures, write_lines):
    path = write_lines(request(600, 500, 0, 1, 2), request(1000, 0, 0, 3))
    assert figures(path, *SMALL, "--prefill-only")["hit_tokens"] == 512


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(THREE[0], indent=2), "pretty-printed"),
        (json.dumps(THREE, indent=2), "a JSON array"),
        (json.dumps(THREE), "a JSON array"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 00:00:00,7,3", "CSV"),
        ('"Timestamp";"Model";"Request tokens";"Response tokens"\n1;"a";7;3', "CSV"),
    ],
)
@pytest.mark.parametrize("command", [["workload"], ["run", "--workload"]])
def test_a_file_of_another_format_is_told_what_is_due(kvconform, write_lines, command, text, cause):
    code, output = kvconform(*command, path := write_lines(text))
    assert code != 0
    assert re.search(f"{re.escape(str(path))}:1: .*{cause}.*JSON Lines in Mooncake's format", output), output


def long_take_raises(device):
    return with_kernels(
        "mychip", device, take=lambda ring, count: _out_of_memory() if count > 9 else portable.KERNELS.take(ring, count)
    )


def test_a_failure_after_a_long_history_is_traced_from_the_latest_requests(kvconform, write_lines, monkeypatch):
    monkeypatch.setattr(history, "MAX_TOKENS", 8000)
    path = write_lines(*(request(64, 1, block) for block in range(200)), request(1000, 1, 200, 201))
    backend = f"{__name__}:long_take_raises"
    code, output = kvconform("workload", path, *SMALL, "--prefill-only", "--check", "--backend", backend)
    assert (code, "line 201" in output) == (1, True)
    assert "the chip is out of memory" in replayed(kvconform, output)[1]
