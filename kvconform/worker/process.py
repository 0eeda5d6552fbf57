"""A child process that answers requests within a time limit."""

import multiprocessing
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvconform.contract import rules
from kvconform.engine.errors import BrokenRuleError, Difference
from kvconform.worker.standby import Ended

# A fork server imports torch once, so a new worker starts in well under a second. It never opens a device.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch"])
_LAST_FRAME = re.compile(r'most recent call first\):\n  File "(?:.*/)?(.*)", line (\d+) in (.*)')
_GRACE_SECONDS = 5


class Process:
    def __init__(self, target: Callable[..., None], *arguments: Any, log: Path) -> None:
        """`target` gets a connection, the arguments and `log`, and first sends a message that it has started."""
        log.write_bytes(b"")
        self._log = log.open(errors="replace")
        self._connection, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=target, args=(theirs, *arguments, log))
        self._process.start()
        theirs.close()
        self.answer(None)

    def ask(self, request: bytes, seconds: float) -> Any:
        with suppress(OSError):  # If it is dead, waiting for the answer tells how.
            self._connection.send_bytes(request)
        return self.answer(seconds)

    def answer(self, seconds: float | None) -> Any:
        """Raises an answer that is an exception. If the process dies or is late, ends it and raises BrokenRuleError."""
        try:
            if not self._connection.poll(seconds):
                os.kill(self._process.pid or 0, signal.SIGABRT)  # It then writes down where it stands.
                where, _ = self._post_mortem()
                raise BrokenRuleError(rules.IN_TIME, Difference(where, f"an end within {seconds:g} s", "a hang"))
            reply = self._connection.recv()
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
        self._connection.close()
        self._process.join(_GRACE_SECONDS / 5)
        self._process.kill()
        self._log.close()

    def _post_mortem(self) -> tuple[str, str]:
        self._process.join(_GRACE_SECONDS)
        code, output = self._process.exitcode or 0, self._log.read()
        self.close()
        return _last_words(code, output)


def _last_words(code: int, output: str) -> tuple[str, str]:
    sys.stderr.write(re.split(r"^Fatal Python error", output, flags=re.MULTILINE)[0])
    frame = _LAST_FRAME.search(output)
    where = "{}:{}, in {}".format(*frame.groups()) if frame else "the worker process"
    return where, f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"


def _crash(where: str, how: str) -> BrokenRuleError:
    return BrokenRuleError(rules.NO_CRASH, Difference(where, "a live process", f"a crash: {how}"))
