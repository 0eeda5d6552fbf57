"""The watch, on a small scheduler over kvconform's own lifecycle. tests/live runs it in SGLang's."""

import json
import random
import subprocess
import sys
import tracemalloc
from array import array
from dataclasses import replace

import pytest
import torch

from kvconform.backends import load_backend
from kvconform.contract import LifecycleConfig
from kvconform.devices import counting
from kvconform.watch import findings, taps
from kvconform.watch.findings import Folder
from kvconform.watch.watch import Watch

WINDOW = {"size_swa": 160, "sliding_window_size": 8}
SECRET = 987_654_321


@pytest.fixture(autouse=True)
def _classes_lose_their_taps():
    yield
    while taps._WRAPPED:
        owner, name = taps._WRAPPED.pop()
        setattr(owner, name, vars(owner)[name].__wrapped__)


class Server:
    def __init__(self, folder, backend="torch", device="cpu", profile="sglang-0.5.19", **fields):
        self.config = LifecycleConfig(
            **{"size": 192, "page_size": 4, "max_requests": 6, "max_context_len": 128} | fields
        )
        self.backend = replace(load_backend(backend, device), profile=profile)
        self.stack = self.backend.create(self.config)
        self.tree = self.stack.tree_cache
        self.allocator, self.table = self.tree.token_to_kv_pool_allocator, self.tree.req_to_token_pool
        self.folder, self.running = Folder(folder, "rank0", "a test"), []
        self.watch = Watch(self.folder, self.allocator, self.table, self.tree, self.config.sliding_window_size)

    def prefill(self, **prompts):
        reqs = [self.stack.new_request(array("q", [SECRET + token for token in each])) for each in prompts.values()]
        for req, rid in zip(reqs, prompts, strict=True):
            req.rid, req.finished_reason = rid, None
            self.stack.admit(req, self.tree)
        self.stack.alloc_for_extend(reqs, [len(req.origin_input_ids) for req in reqs], self.tree)
        self.watch.batch_starts(reqs)
        for req in reqs:
            self.stack.maybe_cache_unfinished_req(req, self.tree)
            req.output_ids.append(SECRET)
        self.running += reqs
        self.watch.batch_ends(self.running)
        return reqs

    def decode(self, *finishing, release=None):
        for req in self.running if self.config.size_swa else ():
            self.slide(req, req.kv.kv_committed_len)
        while not self.stack.check_decode_mem(self.running, self.tree):
            self.stack.release_kv_cache(self.running.pop(), self.tree, is_insert=False)
        self.stack.alloc_for_decode(self.running, self.tree)
        self.watch.batch_starts(self.running)
        self.allocator.free_group_begin()
        for req in list(self.running):
            req.output_ids.append(SECRET)
            if req in finishing:
                req.finished_reason = "length"
                (release or self.release)(req)
        self.allocator.free_group_end()
        self.watch.batch_ends(self.running)
        self.running = [req for req in self.running if req not in finishing]

    def slide(self, req, length):
        sizes = {"sliding_window_size": self.config.sliding_window_size, "page_size": self.config.page_size}
        parts = {"req_to_token_pool": self.table, "token_to_kv_pool_allocator": self.allocator}
        self.stack.free_swa_out_of_window_slots(req, length, **sizes, **parts, **self.tree.config.slide_options())

    def release(self, req):
        self.stack.release_kv_cache(req, self.tree)

    def row(self, req):
        return self.table.req_to_token[req.kv.req_pool_idx, : req.kv.kv_allocated_len]

    def traffic(self, seed, steps):
        draw = random.Random(seed)
        for step in range(steps):
            if len(self.running) < 3:
                prompts = [[0] * draw.randrange(12) + draw.choices(range(2), k=draw.randint(1, 9)) for _ in range(2)]
                self.prefill(**{f"r{step}-{at}": prompt for at, prompt in enumerate(prompts)})
            self.decode(*(req for req in self.running if draw.random() < 0.1 or len(req.output_ids) > 20))

    def found(self):
        assert self.folder.status.stopped is None
        return [json.loads(path.read_text()) for path in sorted(self.folder.path.glob("finding-*.json"))]

    def named(self):
        return [(finding["rule"], finding["request"]) for finding in self.found()]


@pytest.fixture
def server(tmp_path):
    return lambda **options: Server(tmp_path / "watch", **options)


@pytest.mark.parametrize("profile", ["sglang-0.5.19", "sglang-1.0.1"])
@pytest.mark.parametrize("window", [{}, WINDOW], ids=["full", "window"])
@pytest.mark.parametrize("page_size", [1, 4])
def test_right_code_gives_no_finding(server, kvconform, tmp_path, profile, window, page_size):
    served = server(profile=profile, page_size=page_size, **window)
    served.traffic(page_size, 300)
    served.decode(*served.running)
    served.tree.reset()
    served.table.clear()
    served.allocator.clear()
    served.traffic(0, 20)
    served.watch.idles(served.running)
    assert served.found() == []
    code, output = kvconform("audit", tmp_path / "watch")
    assert code == 0
    assert f"no findings in {served.folder.status.steps} steps" in output
    assert served.folder.status.compared_calls > 900


def keeps_its_last_page(server, req):
    req.kv.kv_committed_len = req.kv.kv_allocated_len = (req.kv.kv_allocated_len - 1) & -server.config.page_size
    server.release(req)


def keeps_a_lock(server, req):
    server.tree.inc_lock_ref(req.last_node)
    server.release(req)


def keeps_its_row(server, req):
    server.tree.cache_finished_req(req, kv_len_to_handle=req.kv.kv_committed_len)


def frees_twice(server, req):
    last, req.skip_radix_cache_insert = server.row(req)[-1:].long(), True
    server.release(req)
    server.allocator.free_group_end()
    server.allocator.free(last)


def frees_its_row_twice(server, req):
    row = req.kv.req_pool_idx
    server.release(req)
    server.table.free_rows([row])


def frees_a_page_of_the_tree(server, req):
    first = server.row(req)[: server.config.page_size].long()
    server.release(req)
    server.allocator.free(first)


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize(
    ("bug", "rule"),
    [
        (keeps_its_last_page, "live.leak"),
        (keeps_a_lock, "live.lock-leak"),
        (keeps_its_row, "live.row-leak"),
        (frees_twice, "live.double-free"),
        (frees_its_row_twice, "live.double-free"),
        (frees_a_page_of_the_tree, "live.two-owners"),
    ],
)
def test_a_wrong_release_is_named_in_its_own_batch_and_once(server, page_size, bug, rule):
    served = server(page_size=page_size)
    _, culprit = served.prefill(other=range(20, 30), culprit=range(9))
    served.decode()
    served.decode(culprit, release=lambda req: bug(served, req))
    assert served.named() == [(rule, "culprit")]
    assert served.found()[0]["step"] == 3
    served.decode()
    served.decode(*served.running)
    assert served.named() == [(rule, "culprit")]


def test_a_finding_has_the_lines_that_took_and_lost_the_page_and_no_token(server, kvconform, tmp_path, caplog):
    served = server()
    (req,) = served.prefill(**{"a\nb\x1b[31m": range(9)})
    served.decode(req, release=lambda req: keeps_its_last_page(served, req))
    (finding,) = served.found()
    assert finding["took"]["step"] == 1
    assert any(" in prefill" in line for line in finding["took"]["lines"])
    assert any(" in keeps_its_last_page" in line for line in finding["lost"]["lines"])
    code, output = kvconform("audit", tmp_path / "watch")
    assert code == 1
    assert output.startswith(r"live.leak: request a\nb\x1b[31m, step 2: page 3 is in use")
    assert len(caplog.records) == 1
    assert str(SECRET)[:7] not in "".join(path.read_text() for path in served.folder.path.iterdir())


def test_the_trace_of_a_double_free_shows_it(server, kvconform):
    served = server()
    (req,) = served.prefill(culprit=range(9))
    served.decode(req, release=lambda req: frees_twice(served, req))
    trace = served.folder.path / served.found()[0]["trace"]
    assert f"{trace}:4: illegal call" in kvconform("replay", trace)[1]


def test_a_row_that_keeps_its_freed_duplicates_is_named(server):
    served = server()
    served.table.write = lambda cells, values, write=served.table.write: len(values) == 8 or write(cells, values)
    served.prefill(first=[*range(8), 1], twin=[*range(8), 2])
    assert served.named() == [("live.stale-row", "twin")]


@pytest.mark.parametrize("page_size", [1, 4])
def test_a_stray_write_to_an_old_cell_is_found(server, page_size):
    served = server(page_size=page_size)
    victim, other = served.prefill(victim=range(9), other=range(20, 29))
    served.row(victim)[1] = served.row(other)[1]
    served.decode()
    assert served.named() == [("live.stale-row", "victim")]


def test_two_requests_that_get_each_others_pages_are_found(server):
    served = server(page_size=1)
    served.prefill(first=range(4), second=range(20, 24))
    served.table.write = lambda cells, values, write=served.table.write: write(cells, values.flip(0))
    served.decode()
    assert served.named() == [("live.stale-row", "second")]


def test_a_request_that_loses_its_lock_is_named(server):
    served = server()
    (req,) = served.prefill(culprit=range(9))
    served.tree.unlock(req.lock)
    served.decode()
    served.decode()
    assert served.named() == [("live.lock-missing", "culprit")]


def test_a_request_that_releases_anothers_lock_is_named_with_its_victim(server):
    served = server()
    victim, culprit = served.prefill(victim=range(9), culprit=range(9))

    def unlocks_twice(req):
        served.tree.unlock(victim.lock)
        served.release(req)

    served.decode(culprit, release=unlocks_twice)
    assert served.named() == [("live.lock-missing", "culprit")]
    assert "request victim runs" in served.found()[0]["message"]


def test_a_leak_among_many_requests_is_found_in_its_batch(server):
    """With so many rows, a batch reads only the cells that calls have changed."""
    served = server(size=4096, max_requests=40)
    reqs = served.prefill(**{f"r{at}": [at] * 9 for at in range(40)})
    served.decode()
    served.decode(reqs[7], release=lambda req: keeps_its_last_page(served, req))
    assert served.named() == [("live.leak", "r7")]
    served.row(reqs[30])[0] = served.row(reqs[31])[0]
    for _ in range(3):
        served.decode()
    assert served.named()[1:] == [("live.stale-row", "r30")]


def test_an_eviction_that_frees_nothing_names_the_request_that_took_the_pages(server):
    served = server()
    served.decode(*served.prefill(old=range(9)))
    served.tree._free_node = lambda *_: None
    served.prefill(new=range(20, 30))
    served.stack.evict_from_tree_cache(served.tree, 192)
    served.decode()
    assert served.named() == [("live.leak", "old")]


@pytest.mark.parametrize("window", [{}, WINDOW], ids=["full", "window"])
def test_an_allocator_that_takes_another_page_differs_from_the_reference(server, kvconform, window):
    served = server(backend="reference", **window)
    served.prefill(first=range(6), second=range(20, 28))
    getattr(served.allocator, "full", served.allocator).pages.ready.reverse()
    served.decode()
    served.decode()
    assert served.named() == [("live.allocator", "second")]
    code, output = kvconform("replay", served.folder.path / served.found()[0]["trace"])
    assert code == 1
    assert "allocator.decode" in output


def test_an_allocator_that_hands_out_a_page_in_use_names_both_requests(server):
    served = server(backend="reference")
    served.prefill(first=range(6))
    served.allocator.pages.ready.appendleft(2)
    served.prefill(second=range(20, 22))
    finding = served.found()[0]
    assert (finding["rule"], finding["request"], finding["took"]["request"]) == ("live.two-owners", "second", "first")


@pytest.mark.parametrize(("length", "named"), [(0, "live.leak"), (40, "live.stale-row")])
def test_a_window_that_slides_too_little_or_too_far_is_named(server, length, named):
    served = server(**WINDOW)
    (req,) = served.prefill(culprit=range(3))
    for _ in range(20):
        served.decode()
    if length:
        served.allocator.free_swa(served.row(req)[-5:-4].long())
    else:
        req.kv.swa_evicted_seqlen += 4
    served.watch.batch_ends(served.running)
    assert served.named() == [(named, "culprit")]


@pytest.mark.parametrize("device", ["sim-cuda", "sim-npu"])
@pytest.mark.parametrize("window", [{}, WINDOW], ids=["full", "window"])
def test_it_waits_for_the_device_once_in_a_batch(server, device, window):
    served = server(device=device, **window)
    guarded, waits = served.watch.taps.guarded, []

    def counted(*args, **kwargs):
        with counting(served.backend.device) as counts:
            result = guarded(*args, **kwargs)
        waits.extend(counts.waits)
        return result

    served.watch.taps.guarded = counted
    served.traffic(0, 30)
    assert len(waits) == served.folder.status.steps
    assert served.found() == []


def test_memory_and_files_stay_flat_while_every_request_leaks_a_lock(server, caplog):
    served = server()
    served.release = lambda req, release=served.release: (served.tree.inc_lock_ref(served.tree.root), release(req))
    tracemalloc.start()
    sizes = []
    for seed in range(3):
        served.traffic(seed, 250)
        served.tree._held &= {req.lock for req in served.running}
        sys._clear_type_cache()  # It keeps thousands of the names that numpy looks up.
        own = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/watch/*")])
        sizes.append((sum(each.size for each in own.statistics("filename")), len(list(served.folder.path.iterdir()))))
    tracemalloc.stop()
    assert served.folder.status.findings > 200
    assert sizes[2][0] < 1.2 * sizes[0][0]
    assert sizes[2][1] == sizes[0][1] == len(caplog.records) + 1 == findings.MOST_OF_A_CAUSE + 1


def test_an_error_of_the_watch_leaves_the_server_running_and_is_no_clean_audit(server, kvconform, tmp_path):
    served = server()
    served.traffic(0, 3)
    served.watch._pages.used = None
    served.traffic(1, 10)
    code, output = kvconform("audit", tmp_path / "watch")
    assert code == 2
    assert "the watch stopped after step" in output


def test_a_folder_that_cannot_be_written_leaves_the_finding_in_the_log(server, caplog):
    served = server()
    served.folder.path = served.folder.path / "watch.json"
    served.decode(*served.prefill(culprit=range(9)), release=lambda req: keeps_a_lock(served, req))
    assert "live.lock-leak: request culprit" in caplog.text
    assert served.folder.status.stopped is None


def test_a_restart_keeps_the_findings_and_a_damaged_file_hides_none(server, kvconform, tmp_path):
    for rid in ("earlier", "later"):
        served = server()
        served.decode(*served.prefill(**{rid: range(9)}), release=lambda req, served=served: keeps_a_lock(served, req))
    (served.folder.path / "watch.json").write_text('{"format": "kvconform-watch/2"}')
    code, output = kvconform("audit", tmp_path / "watch")
    assert code == 1
    assert output.index("request earlier") < output.index("request later")
    assert "unknown format 'kvconform-watch/2'" in output


def test_a_folder_from_the_first_format_opens(kvconform, request):
    code, output = kvconform("audit", request.path.parent / "samples" / "watch-1")
    assert code == 1
    assert "live.leak: request hit-0" in output


def test_nothing_watched_is_no_clean_audit(server, kvconform, tmp_path):
    (tmp_path / "watch").mkdir()
    for cause in ("no server has run with KVCONFORM_WATCH", "the server has run no batch"):
        code, output = kvconform("audit", tmp_path / "watch")
        assert code == 2
        assert f"nothing was watched: {cause}" in output
        server()
    assert kvconform("audit", tmp_path / "missing")[0] == 2


def test_segments_from_a_generator_reach_the_allocator(server):
    served = server()
    slots = served.allocator.alloc(8)
    served.allocator.free_segments(segment for segment in [(slots, 0)])
    served.watch.idles([])
    assert (served.allocator.available_size(), served.found()) == (192, [])
    assert torch.equal(served.allocator.alloc(8), slots)


def test_the_plug_in_imports_nothing_unless_it_is_asked_and_then_stops_the_server_if_it_fails():
    program = """
import sys
from importlib.metadata import entry_points
(entry,) = entry_points(group="sglang.srt.plugins", name="kvconform")
sys.modules["sglang"], before = None, set(sys.modules)
try:
    entry.load()()
except Exception:
    print("SGLang would go on")
print(*set(sys.modules) - before - {"sglang"})
"""
    quiet = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env={"KVCONFORM_WATCH": ""})
    assert {name.partition(".")[0] for name in quiet.stdout.split()} <= {"kvconform", "typing", "_typing"}
    asked = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env={"KVCONFORM_SERVE": "x"}
    )
    assert (asked.returncode, asked.stdout) == (1, "")
    assert "KVCONFORM_SERVE cannot be followed" in asked.stderr
