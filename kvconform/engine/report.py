"""A failure in words, and the trace that reproduces it."""

import os
import re
import reprlib
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec

from kvconform.contract.profiles import says_nothing
from kvconform.engine.runner import Run
from kvconform.engine.tensors import TensorRecord
from kvconform.engine.trace import write_trace

FAILURES_FOLDER = Path("kvconform-failures")
_TRACE_LINES = re.compile(r"^trace +(.+\.jsonl) \((\d{1,9}) steps?\)\nreplay +.*$", re.MULTILINE)
_FOLDERS = re.compile(r"(?:(?<![\w./<*)\]~-])(?<!:(?=//))|(?<=file://))(?:/[^\s/'\"`:;,()<>\[\]]+)+/(?=[^\s/])")
"""The start of an absolute path, up to its last name."""


class SavedTrace(NamedTuple):
    path: Path
    steps: int


class Described(Protocol):
    """A backend, or what a worker process said of one."""

    @property
    def name(self) -> str: ...
    @property
    def mode(self) -> str: ...
    @property
    def device(self) -> object: ...


def describe_backend(backend: Described) -> str:
    return f"{backend.name} ({backend.mode}, {backend.device})"


def describe_failure(run: Run, subject: str, backend: Described, shrunk_from: int | None = None) -> list[str]:
    assert run.failure is not None
    rule, found, call = run.failure.rule, run.failure.difference, run.calls[-1]
    if run.failure.in_reference:
        sides = "the reference differs from what is recorded (due is the record, seen the reference)"
    else:
        sides = describe_backend(backend)
    step = f"{len(run.calls)}" if shrunk_from is None else f"{len(run.calls)} (shrunk from {shrunk_from} steps)"
    return [
        f"rule     {rule.id}: {rule.text}",
        f"case     {subject}",
        f"backend  {sides}",
        f"config   {run.scenario.component.name}({_fields(run.scenario.config)})",
        f"step     {step}: {call.operation.op}({_fields(call.operation)})",
        f"where    {found.where}",
        f"due      {found.due}",
        f"seen     {found.seen}",
    ]


def save_failure(run: Run, folder: Path, name: str, backend: Described, options: Sequence[str]) -> list[str]:
    """Writes the trace, and gives the lines that say how to replay it with these command-line options."""
    assert run.failure is not None
    path = folder.absolute() / (re.sub(r"[^\w.-]+", "-", name).strip("-.")[-200:] + ".jsonl")
    found = run.failure.difference
    found = replace(found, where=without_paths(found.where), seen=without_paths(found.seen))
    about = without_paths(f"{describe_backend(backend)} breaks {run.failure.rule.id}")
    try:
        write_trace(path, replace(run, failure=replace(run.failure, difference=found)), "kvconform reference", about)
    except OSError as error:
        return [f"trace    not written: {error}"]
    return [
        f"trace    {path} ({len(run.calls)} step{'s' * (len(run.calls) != 1)})",
        f"replay   {shlex.join([*_program(), 'replay', str(path), *options])}",
    ]


def saved_trace(message: str) -> SavedTrace | None:
    """Finds the trace that the lines of `save_failure` name."""
    found = _TRACE_LINES.search(message)
    return SavedTrace(Path(found[1]), int(found[2])) if found else None


def with_trace_at(message: str, path: Path) -> str:
    """Rewrites the lines of `save_failure` for a trace that has moved, and for `kvconform` on any machine."""

    def moved(found: re.Match[str]) -> str:
        trace, replay = found[0].split("\n")
        options = replay.partition(shlex.quote(found[1]))[2]
        return f"{trace.replace(found[1], str(path))}\nreplay   kvconform replay {shlex.quote(str(path))}{options}"

    return _TRACE_LINES.sub(moved, message)


def without_paths(text: str) -> str:
    """Cuts each absolute path down to its last name, so that a text which is sent tells nothing of this machine."""
    if "/" not in text:
        return text
    for folder in (str(Path.cwd()), sys.prefix, os.environ.get("HOME", "")):
        if " " in folder:  # Only a known folder can be told from the words that follow it.
            text = text.replace(folder, folder.replace(" ", "_"))
    return _FOLDERS.sub(".../", text)


def _program() -> list[str]:
    """A venv that is not activated has no `kvconform` on the PATH."""
    found = shutil.which("kvconform")
    if found and Path(found).parent == Path(sys.executable).parent:
        return ["kvconform"]
    return [sys.executable, "-m", "kvconform"]


def _fields(record: msgspec.Struct) -> str:
    return ", ".join(
        f"{field.name}={_brief(value)}"
        for field in msgspec.structs.fields(record)
        if (value := getattr(record, field.name)) != field.default and not says_nothing(field.name, value)
    )


def _brief(value: Any) -> str:
    if isinstance(value, TensorRecord):
        strides = "" if value.strides is None else f" strides {value.strides}"
        return f"<{value.dtype} {value.shape}{strides}>"
    if isinstance(value, msgspec.Struct):
        return f"({_fields(value)})"
    if isinstance(value, list):
        rest = [f"... {len(value)} in all"] * (len(value) > 8)
        return f"[{', '.join([*map(_brief, value[:8]), *rest])}]"
    return reprlib.repr(value)
