"""The parent of a worker process. It runs no code of the backend, so it can always clean up after that code."""

import multiprocessing
import os
import shutil
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.util import get_temp_dir
from pathlib import Path

from kvconform.worker.descendants import adopt_orphans, kill_descendants, wait_for

_DYING_SECONDS = 2


def keep(lifeline: Connection, connection: Connection, target: Callable[[Connection], None], folder: Path) -> None:
    """Runs `target(connection)` in a fork, and sends that fork's exit code over `lifeline` when it ends.

    The run sends a message when it is done with the worker, and the lifeline closes if the run is killed. Either way,
    the keeper then ends the worker and all that it started, and removes `folder`.
    """
    os.setsid()  # A signal to the run's whole process group must leave the keeper to do that.
    adopt_orphans()
    if not (worker := os.fork()):
        lifeline.close()
        target(connection)
        return
    connection.close()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    reaper = threading.Thread(target=_reap, args=(worker, lifeline), daemon=True)
    reaper.start()
    lifeline.poll(None)
    kill_descendants()
    reaper.join(_DYING_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    if (run := multiprocessing.parent_process()) and not run.is_alive():
        shutil.rmtree(get_temp_dir(), ignore_errors=True)  # It holds the socket of the run's fork server.
    os.killpg(0, signal.SIGKILL)  # Without /proc, this is what ends the worker.


def _reap(worker: int, lifeline: Connection) -> None:
    code = wait_for(worker)
    kill_descendants()
    with suppress(OSError):
        lifeline.send(code)
    with suppress(ChildProcessError):
        while True:
            os.wait()
