"""The index of a folder that `kvconform export` wrote. docs/traces.md has the format."""

import hashlib
from pathlib import Path

import msgspec

from kvconform.engine.errors import BadInputError
from kvconform.engine.jsonl import parse, read_text

FORMAT = "kvconform-export/1"
NAME = "index.json"


class _Version(msgspec.Struct):
    format: str


class Index(_Version):
    kvconform: str
    profile: str
    seed: int
    cases: dict[str, dict[str, str]]
    """For each case, the path of each of its traces within the folder, and that file's digest."""
    left_out: dict[str, str]
    """Each required case that a trace cannot express, and why."""


def read_index(path: Path) -> Index:
    text = read_text(path)
    if (version := parse(None, text, _Version).format) != FORMAT:
        raise BadInputError(f"unknown format {version!r}; this release reads {FORMAT}")
    if not (index := parse(None, text, Index)).cases or not all(index.cases.values()):
        raise BadInputError("the index has no case, or a case with no trace")
    return index


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
