"""A child process that answers requests, and that is ended when it makes no progress."""

import multiprocessing
import os
import re
import selectors
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.util import get_temp_dir
from pathlib import Path
from typing import Any

from kvconform.contract import rules
from kvconform.engine.errors import BrokenRuleError, Difference
from kvconform.worker.descendants import seconds_without_a_core
from kvconform.worker.keeper import keep
from kvconform.worker.standby import Ended

# A fork server imports torch once, so a new worker starts in well under a second. It never opens a device.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch"])
_LAST_FRAME = re.compile(r'most recent call first\):\n  File "(?:.*/)?(.*)", line (\d+) in (.*)')
_GRACE_SECONDS = 5
_LOOKS_PER_LIMIT = 20
_MAX_SLOWDOWN = 10
"""However busy the machine is, a hang ends after this many time limits."""


class Process:
    """A worker under its keeper. It makes progress as long as its journal grows."""

    def __init__(self, target: Callable[..., None], journal: Path) -> None:
        """`target` gets a connection, `journal` and the path of a log, and first sends its process id.

        The journal's folder goes with the process: the keeper removes it.
        """
        self._journal, log = journal, journal.with_name("log")
        log.write_bytes(b"")
        self._log = log.open(errors="replace")
        self._pid: int | None = None
        (self._connection, connection), (self._lifeline, lifeline) = _CONTEXT.Pipe(), _CONTEXT.Pipe()
        get_temp_dir()  # The keeper inherits its name only if it exists by now.
        work = partial(target, journal=journal, log=log)
        self._keeper = _CONTEXT.Process(target=keep, args=(lifeline, connection, work, journal.parent))
        with connection, lifeline:
            self._keeper.start()
        assert self._keeper.pid is not None
        self._keeper_pid = self._keeper.pid
        self._selector = selectors.PollSelector()
        for source in (self._connection, self._lifeline):
            self._selector.register(source, selectors.EVENT_READ)

    def ask(self, request: bytes, seconds: float, extra_seconds: float) -> Any:
        with suppress(OSError):  # If it is dead, waiting for the answer tells how.
            self._connection.send_bytes(request)
        return self.answer(seconds, extra_seconds)

    def answer(self, seconds: float, extra_seconds: float = 0) -> Any:
        """Raises an answer that is an exception, and BrokenRuleError if the process dies or hangs.

        It hangs if its journal does not grow for `seconds`, and the `extra_seconds` that the suite's own work may take.
        """
        try:
            self._pid = self._pid or int(self._receive())
            if not self._wait(seconds + extra_seconds):
                os.kill(self._pid, signal.SIGABRT)  # It then writes down where it stands.
                where, _ = self._post_mortem()
                raise BrokenRuleError(rules.IN_TIME, Difference(where, f"an end within {seconds:g} s", "a hang"))
            reply = self._receive()
        except (EOFError, OSError):
            raise _crash(*self._post_mortem()) from None
        if isinstance(reply, Ended):
            raise _crash(*_last_words(reply.code, self._log.read()))
        sys.stderr.write(self._log.read())
        if isinstance(reply, Exception):
            raise reply
        return reply

    def is_alive(self) -> bool:
        return not self._connection.closed

    def close(self) -> None:
        with self._log, self._lifeline:
            if self.is_alive():
                self._connection.close()
                self._lifeline.poll(_GRACE_SECONDS / 5)  # A worker that is idle now ends by itself.
            # `join` would ask the fork server about the keeper's end, and a signal to the run may have ended that.
            with suppress(EOFError, OSError):
                self._lifeline.send(None)
                while self._lifeline.poll(_GRACE_SECONDS):
                    self._lifeline.recv()
        with suppress(OSError):  # Something may have stopped or killed the keeper.
            os.killpg(self._keeper_pid, signal.SIGKILL)

    def _receive(self) -> Any:
        """A worker's forks hold its connection open, so its end may show on the lifeline alone."""
        if all(key.fileobj is self._lifeline for key, _ in self._selector.select()):
            raise EOFError
        return self._connection.recv()

    def _wait(self, seconds: float) -> bool:
        """Says whether the worker answered or ended in time. Time in which it found no free core does not count."""
        interval, size = seconds / _LOOKS_PER_LIMIT, None
        while not self._selector.select(interval):
            earlier_size, size = size, self._journal_size()
            waits = seconds_without_a_core(self._keeper_pid)
            if size != earlier_size:
                idle, earlier_waits = 0.0, waits
                continue
            idle += interval
            starved = max((wait - earlier_waits.get(pid, 0) for pid, wait in waits.items()), default=0)
            if idle - starved >= seconds or idle >= seconds * _MAX_SLOWDOWN:
                return False
        return True

    def _journal_size(self) -> int:
        try:
            return self._journal.stat().st_size
        except FileNotFoundError:
            return 0

    def _post_mortem(self) -> tuple[str, str]:
        code = -int(signal.SIGKILL)
        with suppress(EOFError, OSError):
            if self._lifeline.poll(_GRACE_SECONDS):
                code = self._lifeline.recv()
        self._connection.close()
        return _last_words(code, self._log.read())


def _last_words(code: int, output: str) -> tuple[str, str]:
    sys.stderr.write(re.split(r"^Fatal Python error", output, flags=re.MULTILINE)[0])
    frame = _LAST_FRAME.search(output)
    where = "{}:{}, in {}".format(*frame.groups()) if frame else "the worker process"
    return where, f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"


def _crash(where: str, how: str) -> BrokenRuleError:
    return BrokenRuleError(rules.NO_CRASH, Difference(where, "a live process", f"a crash: {how}"))
