"""The files of a watch, and the words in which a finding is shown. docs/live.md has the format."""

import logging
import os
import tempfile
from collections import Counter
from pathlib import Path

import msgspec

from kvconform import __version__
from kvconform.engine.jsonl import write_whole

FORMAT = "kvconform-watch/1"
STATUS_FILE, FINDING_FILES = "watch.json", "finding-*.json"
MOST_OF_A_CAUSE, MOST_CAUSES = 8, 64
"""A bug that hits every request must not fill the disk. Findings past these limits are only counted."""
MOST_PAGES = 16
LOG = logging.getLogger("kvconform")


class Moment(msgspec.Struct, frozen=True, gc=False):
    """One call: its step, the lines that made it with the innermost first, and the request that it was made for."""

    step: int
    lines: tuple[str, ...]
    request: str | None = None


class Finding(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    rule: str
    request: str | None
    step: int
    time: float
    message: str
    pages: list[int] = []
    took: Moment | None = None
    lost: Moment | None = None
    trace: str | None = None
    """The name of a trace file in the same folder."""

    def lines(self) -> list[str]:
        lines = [f"{self.rule}: {_request(self.request)}, step {self.step}: {printable(self.message)}"]
        for verb, moment in (("taken", self.took), ("lost", self.lost)):
            if moment is not None:
                whose = f" by {_request(moment.request)}" if moment.request not in (None, self.request) else ""
                lines += [f"  {verb} in step {moment.step}{whose}, at"]
                lines += [f"    {printable(line)}" for line in moment.lines]
        return lines


class Status(msgspec.Struct, kw_only=True):
    """What one process watches, and how much it has checked."""

    format: str = FORMAT
    kvconform: str = __version__
    about: str
    steps: int = 0
    rows: int = 0
    pages: int = 0
    locks: int = 0
    compared_calls: int = 0
    beam_steps: int = 0
    """The steps in which a beam search ran. Its rows are not followed, so these steps cannot show a leak of pages."""
    findings: int = 0
    stopped: str | None = None
    """Why the watch ended before its server did."""


class Folder:
    """The folder of one process. It is new, so neither another rank nor a restart overwrites a finding."""

    def __init__(self, parent: Path, name: str, about: str) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        self.path = Path(tempfile.mkdtemp(prefix=f"{name}-{os.getpid()}-", dir=parent.resolve()))
        self.path.chmod(parent.stat().st_mode)
        self.status = Status(about=about)
        self._causes: Counter[object] = Counter()
        self._saved, self._can_write = msgspec.json.encode(self.status), True
        write_whole(self.path / STATUS_FILE, self._saved)

    def add(self, finding: Finding, trace: bytes | None) -> None:
        self.status.findings += 1
        cause = finding.rule, *(moment and moment.lines for moment in (finding.took, finding.lost))
        is_new_rule = self._causes[finding.rule] == 0
        has_room = cause in self._causes or len(self._causes) < MOST_CAUSES or is_new_rule
        if not has_room or self._causes[cause] == MOST_OF_A_CAUSE:
            return
        self._causes.update([cause, finding.rule])
        name = f"finding-{self.status.findings:06}"
        if trace is not None:
            finding.trace = f"{name}.jsonl"
            self._write(finding.trace, trace)
        self._write(f"{name}.json", msgspec.json.format(msgspec.json.encode(finding)))
        self.save()
        LOG.error("kvconform: %s", "\n".join(finding.lines()))

    def save(self) -> None:
        if (status := msgspec.json.encode(self.status)) != self._saved:
            self._write(STATUS_FILE, status)
            self._saved = status

    def _write(self, name: str, data: bytes) -> None:
        try:
            write_whole(self.path / name, data)
        except OSError as error:  # A full disk must not stop the server, and the log still gets the findings.
            if self._can_write:
                LOG.error("kvconform: the watch cannot write to %s: %s", self.path, error)
            self._can_write = False


def printable(text: str) -> str:
    """A client chooses its request's id. So no character of it may start a line or steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _request(name: str | None) -> str:
    return "no known request" if name is None else f"request {printable(name)}"
