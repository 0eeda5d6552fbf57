"""Keeps a loaded backend in reserve, so that a crash costs a fork and not another import."""

import os
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

from kvconform.worker.descendants import adopt_orphans, descendants, kill_descendants, wait_for

_NO_DEVICES = ("/dev/null", "/dev/pts", "/dev/tty", "/dev/urandom", "/dev/shm")
_DYING_SECONDS = 1


class Ended(NamedTuple):
    """A fork has died, and the next one is ready."""

    code: int


def stand_by(connection: Connection) -> None:
    """Returns in a fork. The process itself stays behind, reports the fork's end and makes another.

    Threads and open devices do not survive a fork, so a process that has any goes on as it is.
    """
    if threading.active_count() > 1 or _holds_a_device():
        return
    adopt_orphans()
    started_by_the_load = descendants(os.getpid())
    while fork := os.fork():
        code = _wait_for(fork)
        kill_descendants(spared=started_by_the_load)
        try:
            connection.send(Ended(code))
        except OSError:
            os._exit(0)
    torch.set_num_threads(1)  # OpenMP's workers stayed behind.


def _wait_for(fork: int) -> int:
    def abort(*_: object) -> None:
        os.kill(fork, signal.SIGABRT)  # It hangs, and is to write down where.
        time.sleep(_DYING_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGABRT, abort)
    try:
        return wait_for(fork)
    finally:
        signal.signal(signal.SIGABRT, signal.SIG_DFL)


def _holds_a_device() -> bool:
    folder = Path("/proc/self/fd")
    if not folder.is_dir():
        return True
    for entry in folder.iterdir():
        with suppress(OSError):
            if (target := str(entry.readlink())).startswith("/dev/") and not target.startswith(_NO_DEVICES):
                return True
    return False
