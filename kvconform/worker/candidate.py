"""The worker's side: the one place where a candidate is imported and run."""

import faulthandler
import os
import pickle
import platform
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec
import torch

from kvconform.conformance.catalog import COMPONENTS
from kvconform.contract import BackendUnavailableError
from kvconform.devices import device_label
from kvconform.engine.errors import BadInputError, UnsupportedError
from kvconform.engine.runner import Failure, run
from kvconform.engine.scenario import Call, Scenario
from kvconform.engine.values import is_exact
from kvconform.reference.backend import REFERENCE
from kvconform.worker.choice import Choice
from kvconform.worker.standby import stand_by

_PACKAGES = ("torch", "numpy", "triton", "triton-ascend", "torch_npu", "sglang")


class Facts(msgspec.Struct, frozen=True):
    """What a backend says of itself, and what it runs on."""

    name: str
    mode: str
    device: str
    device_name: str
    profile: str
    components: list[str]
    implementations: dict[str, str]
    warnings: list[str]
    versions: dict[str, str]


@dataclass(frozen=True)
class Outcome:
    steps: int
    inexact_steps: int
    launches: dict[str, int]
    rules: set[str]
    failure: Failure | None
    device_works: bool = True
    device_counts: dict[str, int] = field(default_factory=dict)


class Candidate:
    def __init__(self, choice: Choice, journal: Path) -> None:
        self._backend, self._journal = choice.load(), journal
        self.forkable = self._backend.forkable
        if not self._device_works():
            raise BackendUnavailableError(f"device {self._backend.device} does not answer")

    def facts(self) -> Facts:
        backend, versions = self._backend, {"python": platform.python_version()}
        for package in _PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        name_of = getattr(torch.get_device_module(backend.device), "get_device_name", lambda _: platform.machine())
        return Facts(
            *(backend.name, backend.mode, device_label(backend.device), name_of(backend.device), backend.profile),
            *(list(backend.factories), dict(backend.implementations), list(backend.warnings), versions),
        )

    def attempt(self, fields: dict[str, Any]) -> Outcome:
        """`fields` are a scenario's, with the component given by name."""
        scenario = Scenario(COMPONENTS[fields.pop("component")], **fields)
        if reason := scenario.unsupported(self._backend):
            raise UnsupportedError(reason)
        launched_before = Counter(self._backend.launches())
        with self._journal.open("wb", buffering=0) as journal:

            def witness(call: Call, steps_played: int) -> None:
                journal.write(pickle.dumps((call, steps_played)))

            done = run(scenario, REFERENCE, self._backend, witness)
        return Outcome(
            len(done.calls),
            sum(not is_exact(call.returns) for call in done.calls),
            dict(Counter(self._backend.launches()) - launched_before),
            done.rules,
            done.failure,
            done.failure is None or self._device_works(),
            dict(done.device_counts),
        )

    def _device_works(self) -> bool:
        """After some faults, every later call of a process on that device fails."""
        try:
            return int(torch.ones(2, device=self._backend.device).sum()) == 2
        except RuntimeError:
            return False


def read_journal(path: Path) -> Iterator[tuple[Call, int]]:
    with path.open("rb") as journal, suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(journal)


def serve(connection: Connection, choice: Choice, journal: Path, log: Path) -> None:
    """Says that it has started, then sends the facts, then an outcome or an error for each scenario."""
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    faulthandler.enable(output, all_threads=False)
    connection.send(None)
    try:
        candidate = Candidate(choice, journal)
    except BackendUnavailableError as error:
        connection.send(error)
        return
    connection.send(candidate.facts())
    if candidate.forkable:
        faulthandler.disable()
        stand_by(connection)
        faulthandler.enable(output, all_threads=False)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            request = connection.recv_bytes()
            try:
                connection.send(candidate.attempt(pickle.loads(request)))
            except (BadInputError, UnsupportedError) as error:
                connection.send(error)
            except Exception:
                connection.send(RuntimeError(f"in the worker:\n{traceback.format_exc()}"))
