"""Text files, plain or gzipped: read within fixed limits, and written whole."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from kvconform.engine.errors import BadInputError

T = TypeVar("T")

MAX_BYTES = 1 << 28
MAX_LINES = 1 << 20


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, each with its number."""
    number, room = None, MAX_BYTES
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8", errors="surrogateescape") as file:
            number = 1
            while line := file.readline(room + 1):
                room -= len(line.encode())  # A byte that is not UTF-8 raises here, where its line is known.
                if room < 0 or number > MAX_LINES:
                    raise BadInputError(f"past the limit of {MAX_BYTES >> 20} MiB or {MAX_LINES} lines", number)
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


def parse(number: int | None, text: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise BadInputError(str(error), number) from error
    except RecursionError as error:
        raise BadInputError("the JSON is nested too deeply", number) from error
