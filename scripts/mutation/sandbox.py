"""A worker: it has a copy of the project, and forks a child for each mutant that it writes there."""

import contextlib
import itertools
import os
import pickle
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from coverage import Coverage

BACKENDS = ("torch", "portable", "npu", "npu-fia", "triton")
"""`portable` is the torch backend with the kernels that it has on devices other than the CPU."""
STARTS_PROCESSES = "conformance/kit/processes.py"
_MEMORY_BYTES = 10 << 30
_STAMPS = itertools.count(1, 2)


class Test(NamedTuple):
    backend: str
    case: str
    seconds: float
    """CPU time."""
    lines: dict[str, set[str]]
    """For each file, the text of the lines that it runs."""


def start(snapshot: Path) -> None:
    """Imports all that a case needs, but nothing of optimized/."""
    copy = Path(tempfile.mkdtemp(dir=snapshot.parent), "project")
    shutil.copytree(snapshot, copy, symlinks=True)
    os.chdir(copy)
    sys.path.insert(0, str(copy))
    sys.dont_write_bytecode = False
    import triton.runtime.interpreter  # noqa: F401

    import kvconform.reference.backend  # noqa: F401

    _cases()
    assert "kvconform.optimized" not in sys.modules


@cache
def _cases() -> dict[str, Any]:
    from kvconform.conformance.catalog import all_cases

    return {case.id: case for case in all_cases() if case.level != "deep" or "/cast/" in case.id}


def pairs() -> list[tuple[str, str]]:
    """Backends and cases. All backends share the host logic, so past the smoke level only `torch` runs that."""
    return [
        (backend, case.id)
        for backend in BACKENDS
        for case in _cases().values()
        if backend == "torch" or case.level == "smoke" or case.id.startswith(("allocator.", "pool.", "compressor."))
    ]


@cache
def _backend(name: str) -> Any:
    import torch

    from kvconform.backends import load_backend, with_kernels

    return with_kernels(name, torch.device("cpu")) if name == "portable" else load_backend(name, "cpu")


def _broken_rule(backend: str, case: str) -> str | None:
    from kvconform.engine.errors import UnsupportedError
    from kvconform.engine.plan import plan
    from kvconform.engine.runner import run
    from kvconform.reference.backend import REFERENCE
    from kvconform.worker.facts import facts_of

    candidate = _backend(backend)
    if case.partition("/")[0] in candidate.factories:
        with contextlib.suppress(UnsupportedError):
            for scenario in plan(_cases()[case], 0, facts_of(candidate).target()).scenarios:
                if not scenario.unsupported(candidate) and (failure := run(scenario, REFERENCE, candidate).failure):
                    return failure.rule.id
    return None


def _in_child(work: Callable[[Callable[[Any], None]], None]) -> tuple[list[Any], int]:
    """Gives what the child noted, and its exit code. No process that it started outlives it."""
    with tempfile.TemporaryFile(buffering=0) as notes:
        if not (child := os.fork()):
            try:
                os.setpgid(0, 0)
                resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                work(lambda note: pickle.dump(note, notes))
                os._exit(0)
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
        notes.seek(0)
        noted = []
        with contextlib.suppress(EOFError):
            while True:
                noted.append(pickle.load(notes))
    return noted, code


def survey(batch: list[tuple[str, str]]) -> list[Test]:
    """Runs each case on the code as it is. All must pass."""

    def work(note: Callable[[Any], None]) -> None:
        text = cache(lambda path: Path(path).read_text().splitlines())
        for name in BACKENDS:
            _backend(name)
        coverage = Coverage(data_file=None, config_file=False, include=["*/optimized/*", f"*/{STARTS_PROCESSES}"])
        for backend, case in batch:
            if case.partition("/")[0] not in _backend(backend).factories:
                note(Test(backend, case, 0, {}))
                continue
            with coverage.collect():
                started = time.process_time()
                assert _broken_rule(backend, case) is None
                seconds = time.process_time() - started
            data = coverage.get_data()
            lines = {
                os.path.relpath(path): {sys.intern(text(path)[line - 1].strip()) for line in numbers}
                for path in data.measured_files()
                if (numbers := data.lines(path))
            }
            note(Test(backend, case, seconds, lines))
            data.erase()

    tests, code = _in_child(work)
    if code:
        raise RuntimeError("case {1} does not pass on {0} with no mutant".format(*batch[len(tests)]))
    return tests


def killer(file: str, source: str, tests: list[tuple[str, str, float]]) -> str | None:
    """Says how the first test that fails does so."""

    def work(note: Callable[[Any], None]) -> None:
        for backend, case, seconds in tests:
            signal.setitimer(signal.ITIMER_PROF, 5 + 5 * seconds)
            signal.alarm(int(60 + 30 * seconds))
            note(f"{backend} does not load")
            _backend(backend)
            note(f"{case} on {backend}")
            if rule := _broken_rule(backend, case):
                note(f"{case} on {backend}: {rule}")
                os._exit(2)

    path = Path(file)
    original = path.read_text()
    _write(path, source)
    try:
        notes, code = _in_child(work)
    finally:
        _write(path, original)
    if code < 0:
        return f"{notes[-1]}: {'call.in-time' if -code in (signal.SIGPROF, signal.SIGALRM) else 'call.no-crash'}"
    return str(notes[-1]) if code else None


def _write(path: Path, source: str) -> None:
    """Python's bytecode cache goes by size and time, so each version gets a time of its own."""
    path.write_text(source)
    os.utime(path, (stamp := next(_STAMPS), stamp))
