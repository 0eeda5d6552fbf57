"""A trace file that holds a snapshot and the latest steps, within a size bound."""

from collections.abc import Callable
from pathlib import Path

from kvconform.engine.jsonl import MAX_LINES, write_whole


class Tape:
    """Each step is written at once, so the file outlasts a crash.

    Halfway to the bound it takes a second snapshot. At the bound that one becomes the header, and the steps
    before it go. So at least the latest half is always there.
    """

    def __init__(self, path: Path, max_bytes: int, snapshot: Callable[[], bytes | None]) -> None:
        """`snapshot` gives a header line for the present state, or None if there can be none just now."""
        self._path, self._max_bytes, self._snapshot = path, max_bytes, snapshot
        self._next: tuple[bytes, int] | None = None
        """The second snapshot, and the offset of its first step."""
        self._header_size = self._size = self._lines = 0
        self._following = False
        """The file holds every call since its snapshot."""
        self._rewrite(snapshot(), b"")

    def begin(self, line: bytes) -> None:
        """Writes a step that has no result yet."""
        half_full = 2 * self._size > self._max_bytes + self._header_size or 2 * self._lines > MAX_LINES
        if not self._following:
            if header := self._snapshot():
                self._file.close()
                self._rewrite(header, b"")
        elif half_full and self._next is None and (header := self._snapshot()):
            self._next = header, self._size
        self._put(line)

    def end(self, line: bytes) -> None:
        """Replaces that step."""
        if self._put(line):
            self._size, self._lines = self._size + len(line), self._lines + 1

    def _fits(self, line: bytes) -> bool:
        return self._size + len(line) <= self._max_bytes and self._lines < MAX_LINES

    def _put(self, line: bytes) -> bool:
        if self._following and not self._fits(line) and self._next is not None:
            header, offset = self._next
            self._file.seek(offset)
            steps = self._file.read()[: self._size - offset]
            if len(header) + len(steps) <= self._max_bytes:
                self._file.close()
                self._rewrite(header, steps)
        # A step with no room ends this trace. The next snapshot starts a new one.
        self._following = self._following and self._fits(line)
        self._file.seek(self._size)
        self._file.write(line if self._following else b"")
        self._file.truncate()
        return self._following

    def _rewrite(self, header: bytes | None, steps: bytes) -> None:
        content = (header or b"") + steps
        write_whole(self._path, content)
        self._file = self._path.open("r+b", buffering=0)
        self._following, self._next = header is not None, None
        self._header_size, self._size, self._lines = len(header or b""), len(content), content.count(b"\n")
