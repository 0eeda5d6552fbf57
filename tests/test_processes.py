"""No process or temporary folder outlasts a run, and the time limit is on progress."""

import ctypes
import importlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.components import TOKEN
from kvconform.contract import BackendUnavailableError, TokenConfig
from kvconform.engine.scenario import Call, Scenario
from kvconform.reference.allocators.token import TokenAllocator
from kvconform.reference.backend import REFERENCE
from kvconform.worker import process
from kvconform.worker.choice import Choice
from kvconform.worker.descendants import descendants
from kvconform.worker.worker import Worker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="processes are listed from /proc")

SLOW, CRASH, HANG = 2, 3, 4
LIMIT = 2
HEADER = {"format": "kvconform-trace/1", "component": "allocator.token", "config": {"size": 8}}


def start_children():
    """Starts a fork and a process in a session of its own, and writes their ids and the caller's to a file."""
    if not (fork := os.fork()):
        time.sleep(600)
        os._exit(0)
    apart = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path("part").write_text(f"{os.getpid()} {fork} {apart.pid}")
    Path("part").rename("pids")


class Unruly(TokenAllocator):
    def alloc(self, need_size):
        if need_size in (CRASH, HANG):
            tempfile.mkdtemp()
            start_children()
            os.kill(os.getpid(), signal.SIGSEGV) if need_size == CRASH else ctypes.PyDLL(None).sleep(600)
        time.sleep(LIMIT / 8 * (need_size == SLOW))
        return super().alloc(need_size)


def unruly(device):
    return REFERENCE.with_class("allocator.token", Unruly)


class Stuck(Unruly):
    def alloc(self, need_size):
        return super().alloc(HANG)


def hangs(device):
    return REFERENCE.with_class("allocator.token", Stuck)


def forkable(device):
    return replace(unruly(device), forkable=True)


def _import_slowly(names):
    for name in names:
        time.sleep(LIMIT / 8)
        with suppress(ImportError):
            importlib.import_module(name)


def slow_to_load(device):
    _import_slowly(f"a_part_of_the_port_{number}" for number in range(12))
    return unruly(device)


def never_loads(device):
    _import_slowly(itertools.repeat("a_part_of_the_port"))


def worker_of(name, seconds):
    return closing(Worker(Choice(f"{__name__}:{name}", "cpu"), seconds))


def allocs(*sizes):
    return Scenario(TOKEN, TokenConfig(size=64), [Call(op.Alloc(size)) for size in sizes])


def alive(pids):
    def runs(pid):
        with suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"

    return [pid for pid in pids if runs(pid)]


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["unruly", "forkable"])
def test_a_crash_shows_though_children_hold_the_connection_and_they_end_too(name):
    with worker_of(name, 120) as worker:
        outcome, made = worker.attempt(allocs(1, CRASH))
        assert (outcome.failure.difference.seen, len(made.calls)) == ("a crash: signal 11 (Segmentation fault)", 2)
        assert eventually(lambda: not alive(Path("pids").read_text().split()))


@pytest.mark.parametrize(
    ("words", "number", "code"),
    [
        (["run", "-k", "allocator.token/story/"], signal.SIGTERM, 2),
        (["replay", "input.jsonl"], signal.SIGTERM, 130),
        (["replay", "input.jsonl"], signal.SIGKILL, -9),
    ],
)
def test_a_signal_to_a_command_leaves_no_process_and_no_folder(write_lines, tmp_path_factory, words, number, code):
    write_lines(HEADER, {"op": "alloc", "args": {"need_size": 1}, "returns": [1]})
    temporary = tmp_path_factory.mktemp("t")
    environment = os.environ | {"TMPDIR": str(temporary), "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "kvconform", *words, "--backend", f"{__name__}:hangs"]
    with subprocess.Popen(command, env=environment, start_new_session=True) as child:
        try:
            assert eventually(lambda: Path("pids").exists() or child.poll() is not None)
            started = descendants(child.pid)
            assert set(map(int, Path("pids").read_text().split())) < set(started)
        finally:
            os.killpg(child.pid, number)
    assert child.returncode == code
    assert eventually(lambda: not alive(started))
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize(("handler", "code"), [(signal.SIG_DFL, 130), (signal.SIG_IGN, 0)])
def test_a_hangup_interrupts_a_command_unless_it_is_ignored(kvconform, monkeypatch, handler, code):
    monkeypatch.setattr("kvconform.commands.backends.main", lambda _: signal.raise_signal(signal.SIGHUP) or 0)
    earlier = signal.signal(signal.SIGHUP, handler)
    try:
        assert kvconform("backends") == (code, "kvconform: interrupted\n" if code else "")
    finally:
        assert signal.signal(signal.SIGHUP, earlier) == handler


def test_a_load_and_a_scenario_may_outlast_the_limit_while_they_make_progress():
    with worker_of("slow_to_load", LIMIT) as worker:
        outcome, _ = worker.attempt(allocs(*[SLOW] * 12))
        assert (outcome.failure, outcome.steps) == (None, 12)
        outcome, made = worker.attempt(allocs(1, HANG))
        assert (outcome.failure.rule.id, len(made.calls)) == ("call.in-time", 2)
        assert alive(Path("pids").read_text().split()) == []


def test_a_load_that_tries_one_import_for_ever_is_a_hang():
    with pytest.raises(BackendUnavailableError, match=r"a hang, .* in _import_slowly"):
        worker_of("never_loads", LIMIT / 2)


def test_time_without_a_free_core_does_not_count_but_a_hang_still_ends(monkeypatch):
    with worker_of("unruly", 120) as worker:
        monkeypatch.setattr(process, "seconds_without_a_core", lambda pid: {pid: time.monotonic()})
        worker.seconds = LIMIT / 12
        assert worker.attempt(allocs(SLOW))[0].failure is None
        assert worker.attempt(allocs(HANG))[0].failure.rule.id == "call.in-time"


def test_a_command_whose_reader_has_left_ends_with_no_traceback(write_lines):
    reader, writer = os.pipe()
    os.close(reader)
    recording = write_lines(HEADER, {"op": "alloc", "args": {"need_size": 2}, "returns": [1, 2]})
    command = [sys.executable, "-m", "kvconform", "audit", recording]
    with os.fdopen(writer, "wb") as closed:
        ended = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, text=True)
    assert (ended.returncode, ended.stderr) == (141, "")
