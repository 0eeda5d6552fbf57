"""`kvconform workload`, as a user runs it."""

import gzip
import json
from dataclasses import replace
from pathlib import Path

import pytest

from kvconform.optimized.backend import assemble
from kvconform.optimized.kernels import portable

SAMPLE = Path(__file__).parent / "samples" / "workload-1.json"
SMALL = ["--device", "cpu", "--page-size", 64, "--pool-size", 1280]


def request(input_length, output_length, *hash_ids):
    return {"timestamp": 0, "input_length": input_length, "output_length": output_length, "hash_ids": hash_ids}


THREE = [request(600, 3, 0, 1), request(1000, 0, 0, 2), request(700, 1, 3, 4)]


def descending_pages(device):
    def distinct_pages(*arguments):
        return portable.KERNELS.distinct_pages(*arguments).flip(0)

    return assemble("descending", replace(portable.KERNELS, distinct_pages=distinct_pages), device, "hardware")


def overwrites_a_neighbour(device):
    """A store of one token also zeroes the slot before it. Only a check of the whole row sees that."""

    def store(buffer, slots, rows, scale):
        portable.KERNELS.store(buffer, slots, rows, scale)
        if len(slots) == 1:
            buffer[:, slots - 1] = 0

    return assemble("overwrites", replace(portable.KERNELS, store=store), device, "hardware")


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
