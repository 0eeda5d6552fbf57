"""For cases that need processes of their own. They are forked from a server that has imported torch once."""

import multiprocessing
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from kvconform.devices import open_device


@dataclass(frozen=True)
class Ended:
    """In place of the result of a process that gave none."""

    exit_code: int | None
    """None if it was still running at the time limit."""


def run_apart(calls: Sequence[Callable[[], Any]], seconds: float, device: str = "cpu") -> list[Any]:
    """Makes the calls side by side, each in a new process that first opens `device`. None outlives this call."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "kvconform.conformance.catalog"])
    started = []
    try:
        for call in calls:
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_answer, args=(cloudpickle.dumps(call), device, theirs), daemon=True)
            process.start()
            started.append((process, ours))
            theirs.close()
        return [_result(process, connection, seconds) for process, connection in started]
    finally:
        for process, connection in started:
            process.kill()
            process.join()
            connection.close()


def _answer(call: bytes, device: str, connection: Connection) -> None:
    open_device(device)
    connection.send(pickle.loads(call)())


def _result(process: Any, connection: Connection, seconds: float) -> Any:
    try:
        return connection.recv() if connection.poll(seconds) else Ended(None)
    except EOFError:
        process.join(seconds)
        return Ended(process.exitcode)
