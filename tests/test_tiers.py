"""What the tiers' cases catch, and what no case can show: kills, real waits, streams and the stored format."""

import gc
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from kvconform.backends import load_backend
from kvconform.conformance.catalog import FOLDER_OF, all_cases
from kvconform.conformance.kit.processes import Ended, run_apart
from kvconform.conformance.tiers import live
from kvconform.conformance.tiers.harness import Harness
from kvconform.contract import IllegalCallError, MhaConfig, MlaConfig
from kvconform.contract.caches import EvictParams, InsertParams, MatchPrefixParams, RadixKey
from kvconform.contract.caches.requests import Req
from kvconform.contract.configs import ReqToTokenConfig
from kvconform.contract.tiers import InitLoadBackParams, RankError
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.contract.tiers.stores import FileStoreConfig, Scope, StoreConfig
from kvconform.engine.runner import run
from kvconform.optimized.tiers import retraction, stores, threads
from kvconform.optimized.tiers.cache import TieredCache
from kvconform.optimized.tiers.ranks import Group
from kvconform.reference.backend import REFERENCE

CASES = {
    case.id: case
    for case in all_cases()
    if FOLDER_OF[case.id.partition("/")[0]] == "tiers" and "/debug/" not in case.id
}
TORCH = load_backend("torch", "cpu")
BOTH = pytest.mark.parametrize("backend", [REFERENCE, TORCH], ids=["reference", "torch"])
CONFIG = TieredConfig(
    size=64, page_size=4, host_size=128, storage=True, prefetch_threshold=4, prefetch_policy="wait_complete"
)
TOKENS = list(range(1000, 1040))
SAMPLE = Path(__file__).parent / "samples" / "page-store-1"


def insert(harness, tokens=TOKENS):
    slots = harness.token_to_kv_pool_allocator.alloc(len(tokens))
    harness.marks.write(slots.tolist(), harness.marks.of(tokens))
    harness.insert(InsertParams(RadixKey(tokens), slots))


def settle(cache):
    for _ in range(3):
        cache.wait_for_transfers()
        cache.check_hicache_events()


def load_back(cache, tokens=TOKENS):
    match = cache.match_prefix(MatchPrefixParams(RadixKey(tokens)))
    return cache.init_load_back(InitLoadBackParams(match.best_match_node))[0]


def ids_from_storage(harness):
    root = harness.match_prefix(MatchPrefixParams(RadixKey([]))).last_host_node
    assert harness.prefetch_from_storage("r", root, TOKENS)
    settle(harness)
    slots = load_back(harness).tolist()
    harness.wait_for_transfers()
    return harness.marks.ids(harness.marks.read_all(slots))


def on_files(backend, folder, config=CONFIG, **parts):
    return Harness(backend, config, store=backend.create(FileStoreConfig(), folder=folder), background=None, **parts)


def _frees_host_pages_in_flight(self, params, original=TieredCache.init_load_back):
    slots, node = original(self, params)
    for each in node.upward():
        each.loading = False
        self._update_settled(each)
    return slots, node


def _polls_only_with_work(self, original=TieredCache.check_hicache_events):
    if any(self.queue_lengths().values()):
        original(self)


class InPlaceStore(stores.FileStore):
    def __init__(self, config, folder):
        super().__init__(config, None, None, folder)

    def batch_set(self, scope, keys, pages):
        for key, page in zip(keys, pages, strict=True):
            (path := Path(self._file(scope, key))).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(stores._header(scope, key, page) + page)
        return len(keys)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "case", "rule"),
    [
        (TieredCache, "init_load_back", _frees_host_pages_in_flight, "a-load-in-flight-keeps", "tiers.evict-host"),
        (TieredCache, "check_hicache_events", _polls_only_with_work, "a-rank-with-nothing", "tiers.ranks-agree"),
        (TieredCache, "_host_room", lambda self: self.host_pool.available_size(), "a-rank-with-less", "tiers.write"),
        (threads.LayerCounter, "wait_until", lambda *_: None, "waits-for-its-own-layer", "tiers.content"),
        (TieredCache, "wait_for_transfers", lambda _: None, "a-reset-waits", "tiers.background"),
        (stores, "_header", lambda *_: bytes(49), "sweep/damage", "store.damage-is-a-miss"),
        (stores, "_scope_digest", lambda scope: str(hash(scope[:2])), "files/story/scopes", "store.leading-pages"),
        (retraction.Retracting, "retraction_discard", lambda *_: None, "a-request-comes-back", "retraction.host-slots"),
    ],
)
def test_a_planted_fault_breaks_its_rule(monkeypatch, owner, name, fault, case, rule):
    (scenario,) = [each.scenario(0) for each in CASES.values() if case in each.id]
    monkeypatch.setattr(owner, name, fault)
    assert run(scenario, REFERENCE, TORCH).failure.rule.id == rule


def test_a_store_that_writes_in_place_fails_the_kill():
    broken = TORCH.with_class("storage.files", InPlaceStore)
    scenario = CASES["storage.files/story/a-killed-writer-leaves-whole-pages"].scenario(0)
    assert run(scenario, broken, None).failure.difference.seen.startswith("3")


def test_the_stress_case_catches_a_getter_that_does_not_wait(monkeypatch):
    """Each layer's copy starts late, so a read that does not wait for it is sure to come first."""
    submit = threads.Threads.submit

    def late(self, lane, work):
        return submit(self, lane, lambda: (time.sleep(0.05 * (lane == "loads")), work())[1])

    monkeypatch.setattr(threads.Threads, "submit", late)
    monkeypatch.setattr(threads.LayerCounter, "wait_until", lambda *_: None)
    scenario = CASES["cache.tiered/threads/write-through"].scenario(0)
    failure = run(scenario, TORCH, None).failure
    assert failure.rule.id == "tiers.threads"
    assert failure.difference.where.startswith("tiers.content")


class Careless(Group):
    """On rank 0, it takes its own host room, or leaves that collective out."""

    def __init__(self, group, skips):
        super().__init__(group, 60)
        self._skips = skips

    def minimum(self, values):
        careless = self.rank == 0 and "host_room" in values
        agreed = None if careless and self._skips else super().minimum(values)
        return dict(values) if careless else agreed


@pytest.mark.parametrize(("skips", "words"), [(False, "rank 1's tree"), (True, "a rank skipped a collective")])
def test_two_ranks_fail_without_one_ranks_agreement(skips, words):
    """The same case passes on the unchanged backend in `pytest conformance`."""

    def careless(config, group=None, **parts):
        return TORCH.factories["cache.tiered"](config, **parts | ({"ranks": Careless(group, skips)} if group else {}))

    broken = TORCH.with_class("cache.tiered", careless)
    failure = run(CASES["cache.tiered/ranks/two-processes"].scenario(0), broken, None).failure
    assert failure.rule.id == "tiers.ranks-agree"
    assert words in str(failure.difference)


def _poll_alone(backend, rank, folder):
    """Rank 1 stays alive and silent until rank 0 has given up."""
    cache = backend.create(CONFIG, group=live.join_group(rank, folder), group_timeout=0.2)
    given_up = Path(folder, "given up")
    while rank and not given_up.exists():
        time.sleep(0.02)
    try:
        return rank or cache.check_hicache_events()
    except RankError as error:
        return str(error)
    finally:
        given_up.touch()


@BOTH
def test_a_collective_that_nobody_answers_ends_with_a_message(backend, tmp_path):
    message, _ = run_apart([partial(_poll_alone, backend, rank, str(tmp_path)) for rank in (0, 1)], seconds=120)
    assert "skipped" in message
    assert "writes, loads" in message


def _die_in_a_backup(backend, folder):
    """The seventh page is written, but not yet renamed, when the process is killed."""
    renames, rename = iter(range(6)), Path.replace

    def rename_or_die(*paths):
        return os.kill(os.getpid(), signal.SIGKILL) if next(renames, None) is None else rename(*paths)

    Path.replace = rename_or_die
    insert(harness := on_files(backend, folder))
    settle(harness)


@pytest.mark.parametrize(("writer", "reader"), [(TORCH, REFERENCE), (REFERENCE, TORCH)], ids=["torch", "reference"])
def test_the_next_process_serves_the_right_pages_after_a_kill(writer, reader, tmp_path):
    assert run_apart([partial(_die_in_a_backup, writer, tmp_path)], seconds=120) == [Ended(-signal.SIGKILL)]
    assert ids_from_storage(on_files(reader, tmp_path)) == TOKENS[:24]

    (draft,) = tmp_path.glob("v1/unfinished/*")
    os.utime(draft, (0, 0))
    reader.create(FileStoreConfig(), folder=tmp_path)
    assert not draft.exists()


@BOTH
def test_other_models_layouts_and_ranks_read_no_pages(backend, tmp_path):
    insert(harness := on_files(backend, tmp_path))
    settle(harness)
    assert ids_from_storage(on_files(backend, tmp_path, replace(CONFIG, size=128))) == TOKENS
    others = [
        {"model": "other"},
        *({"ranks": SimpleNamespace(rank=rank, size=size, minimum=dict)} for rank, size in ((0, 2), (1, 4))),
        *({"config": replace(CONFIG, **field)} for field in ({"layout": "page_first"}, {"dtype": "bfloat16"})),
        *({"config": replace(CONFIG, **field)} for field in ({"start_layer": 2}, {"head_num": 2, "head_dim": 4})),
    ]
    assert [ids_from_storage(on_files(backend, tmp_path, **other)) for other in others] == [[]] * len(others)


@BOTH
def test_version_1_of_the_page_format_opens_and_is_still_written(backend, tmp_path):
    shutil.copytree(SAMPLE, old := tmp_path / "old")
    assert ids_from_storage(on_files(backend, old)) == TOKENS[:12]

    insert(harness := on_files(backend, new := tmp_path / "new"), TOKENS[:12])
    settle(harness)
    contents = [{path.relative_to(top): path.read_bytes() for path in top.rglob("*.page")} for top in (SAMPLE, new)]
    assert contents[0] == contents[1]


@BOTH
def test_a_store_whose_folder_has_become_a_file_is_full_and_empty(backend, tmp_path):
    store = backend.create(FileStoreConfig(), folder=tmp_path / "store")
    (tmp_path / "store" / "v1").touch()
    place = Scope("model", "layout"), ["a" * 64]
    assert (store.batch_set(*place, [b"page"]), store.batch_exists(*place), store.batch_get(*place)) == (0, 0, [])


@BOTH
def test_a_retraction_waits_for_the_load_of_its_prefix(backend):
    table = backend.create(ReqToTokenConfig(size=1, max_context_len=64))
    insert(harness := Harness(backend, CONFIG, req_to_token_pool=table))
    settle(harness)
    harness.evict(EvictParams(64))
    harness.marks.write(list(range(68)), harness.marks.of([0] * 68))
    harness.work.hold(["loads"])
    slots, req = load_back(harness), Req([*TOKENS, 7], [])
    table.alloc([req])
    table.write((req.kv.req_pool_idx, slice(0, 40)), slots)
    req.kv.kv_committed_len = req.kv.kv_allocated_len = 40

    harness.retraction_restore(req, backup := harness.retraction_backup(req))
    assert harness.marks.ids(harness.marks.read_all(slots.tolist())) == TOKENS
    with pytest.raises(IllegalCallError, match="backup"):
        harness.retraction_discard(backup)


def test_a_getter_on_another_thread_returns_with_its_own_layer(monkeypatch):
    insert(harness := Harness(TORCH, CONFIG, background=None))
    settle(harness)
    harness.evict(EvictParams(64))
    second_layer, load = threading.Event(), harness.host_pool.load_to_device_per_layer
    monkeypatch.setattr(
        harness.host_pool, "load_to_device_per_layer", lambda *args: (args[-1] and second_layer.wait(60), load(*args))
    )
    load_back(harness)
    with ThreadPoolExecutor(1) as model:
        first, second = (model.submit(harness.host_pool.device_pool.get_key_buffer, layer) for layer in (0, 1))
        first.result(60)
        assert (second.done(), harness.queue_lengths()["loads"]) == (False, 0)
        second_layer.set()
        second.result(60)
    assert harness.queue_lengths()["loads"] == 1


def test_a_failed_copy_is_raised_by_the_poll(monkeypatch):
    harness = Harness(TORCH, CONFIG, background=None)
    monkeypatch.setattr(harness.host_pool, "backup_from_device_all_layer", lambda *_: 1 / 0)
    insert(harness)
    while not harness.queue_lengths()["writes"]:
        time.sleep(0.01)
    with pytest.raises(ZeroDivisionError):
        harness.check_hicache_events()


def test_the_threads_end_with_their_cache():
    before = set(threading.enumerate())
    insert(harness := Harness(TORCH, CONFIG, background=None))
    settle(harness)
    started = set(threading.enumerate()) - before
    del harness
    gc.collect()
    for thread in started:
        thread.join(30)
    assert [thread.is_alive() for thread in started] == [False, False]


def test_a_copy_stream_follows_the_callers_stream_and_is_waited_for(monkeypatch):
    """On a stand-in for a device module, so it shows the order of the calls and nothing of hardware."""
    log = []

    @contextmanager
    def on(stream):
        log.append("enter")
        yield

    def stream(_):
        return SimpleNamespace(wait_event=log.append, synchronize=partial(log.append, "synchronize"))

    callers = SimpleNamespace(record_event=lambda: f"event of {threading.current_thread().name}")
    module = SimpleNamespace(Stream=stream, stream=on, current_stream=lambda _: callers)
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    threads.Threads(torch.device("cuda")).submit("loads", partial(log.append, "copy")).result()
    assert log == [f"event of {threading.current_thread().name}", "enter", "copy", "synchronize"]


def test_a_deep_chain_needs_no_recursion():
    config = replace(CONFIG, page_size=1, size=1500, host_size=1500, write_policy="write_back")
    insert(harness := Harness(TORCH, config), tokens := list(range(1500)))
    for length in range(1499, 0, -1):
        harness.match_prefix(MatchPrefixParams(RadixKey(tokens[:length])))
    harness.evict(EvictParams(1500))
    assert len(harness.disk.pages) == len(load_back(harness, tokens)) == 1500


@pytest.mark.parametrize(
    ("field", "known"),
    [
        ("write_policy", "write_through, write_through_selective, write_back"),
        ("prefetch_policy", "best_effort, wait_complete, timeout"),
    ],
)
def test_an_unknown_policy_in_a_trace_lists_the_known_ones(kvconform, write_lines, field, known):
    config = {"size": 8, "page_size": 4, "host_size": 8, field: "eager"}
    header = {"format": "kvconform-trace/1", "component": "cache.tiered", "config": config}
    code, output = kvconform("replay", write_lines(header, {"op": "reset"}), "--backend", "reference")
    assert code == 2
    assert f"{field} must be one of {known}, not 'eager'" in output


@BOTH
def test_parts_that_do_not_fit_are_refused(backend):
    store = backend.create(StoreConfig())
    with pytest.raises(IllegalCallError, match="model="):
        backend.create(CONFIG, store=store)
    with pytest.raises(IllegalCallError, match="`storage`"):
        backend.create(replace(CONFIG, storage=False), store=store, model="model")
    shared = {"size": 64, "page_size": 4, "dtype": "float16"}
    pools = {
        "layer_num 3, and the config 2": (CONFIG, MhaConfig(**shared, layer_num=3, head_num=1, head_dim=8)),
        "qk_rope_head_dim 4, and the config 8": (
            replace(CONFIG, kv_lora_rank=16),
            MlaConfig(**shared, layer_num=2, kv_lora_rank=16, qk_rope_head_dim=4),
        ),
        "without a kvcache": (CONFIG, None),
    }
    for words, (config, pool) in pools.items():
        allocator = backend.create(config.allocator(), kvcache=pool and backend.create(pool))
        with pytest.raises(IllegalCallError, match=words):
            backend.create(config, token_to_kv_pool_allocator=allocator)
