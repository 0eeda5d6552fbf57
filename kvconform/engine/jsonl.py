"""Text files, plain or gzipped: read within fixed limits, and written whole."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO, TypeVar

import msgspec

from kvconform.engine.errors import BadInputError

T = TypeVar("T")

MAX_BYTES = 1 << 28
MAX_LINES = 1 << 20
MAX_VALUES_IN_A_LINE = 1 << 25
SPARE_LISTS, BYTES_PER_LIST = 1 << 20, 8
"""A list or an object takes 60 bytes of memory or more, however short its text is. No real file is denser than this."""

_PIECE = 1 << 20
_OTHER_FORMATS = {
    r"\{$|\{.*[\[{,]$": "the line ends inside an object, as in JSON that is pretty-printed over several lines",
    r"\[": "this is a JSON array",
    r"[^{]*[,;\t]": "this is a table, as in a CSV file",
}


class _Reader:
    """Takes a line in pieces, so that one past a limit is refused before the rest of it is read."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._bytes = self._lists = 0

    def line(self, number: int) -> str:
        pieces, values = [], 0
        while piece := self._file.readline(_PIECE):
            self._bytes += len(piece.encode())  # A byte that is not UTF-8 raises here, where its line is known.
            self._lists += piece.count("[") + piece.count("{")
            values += piece.count(",")
            if self._bytes > MAX_BYTES or number > MAX_LINES:
                raise BadInputError(f"past the limit of {MAX_BYTES >> 20} MiB or {MAX_LINES} lines", number)
            if self._lists > SPARE_LISTS + self._bytes // BYTES_PER_LIST:
                limit = f"{SPARE_LISTS} lists and objects, and one more for each {BYTES_PER_LIST} bytes of text"
                raise BadInputError(f"past the limit of {limit}", number)
            if values > MAX_VALUES_IN_A_LINE:
                raise BadInputError(f"past the limit of {MAX_VALUES_IN_A_LINE} values in a line", number)
            pieces.append(piece)
            if piece.endswith("\n"):
                break
        return "".join(pieces)


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, each with its number."""
    number = None
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8", errors="surrogateescape") as file:
            number, reader = 1, _Reader(file)
            while line := reader.line(number):
                if text := line.removeprefix("\ufeff").strip():  # Files that were joined have a mark each.
                    yield number, text
                number += 1
    except UnicodeError as error:
        raise BadInputError("not UTF-8 text (the name of a gzipped file must end in .gz)", number) from error
    except EOFError as error:
        raise BadInputError("the file is truncated", number) from error
    except (OSError, zlib.error) as error:
        raise BadInputError(f"cannot be read: {getattr(error, 'strerror', None) or error}", number) from error


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise BadInputError(f"past the limit of {MAX_BYTES >> 20} MiB")
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInputError("not UTF-8 text") from error
    except OSError as error:
        raise BadInputError(f"cannot be read: {error.strerror}") from error


def write_whole(path: Path, data: bytes) -> None:
    """The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.part")
    unfinished.write_bytes(data)
    unfinished.replace(path)


def other_format(line: str) -> str | None:
    """Says what a line that did not parse looks like, if that is a format which people take for JSON Lines."""
    return next((name for pattern, name in _OTHER_FORMATS.items() if re.match(pattern, line)), None)


def parse(number: int | None, text: str, kind: type[T]) -> T:
    """If `kind` has a `file_format`, that sentence follows the cause of an error."""
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        if not (due := getattr(kind, "file_format", None)):
            raise BadInputError(str(error), number) from error
        raise BadInputError(f"{other_format(text) or error}. {due}", number) from error
    except RecursionError as error:
        raise BadInputError("the JSON is nested too deeply", number) from error
