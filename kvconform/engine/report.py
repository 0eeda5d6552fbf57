"""A failure in words, and the trace that reproduces it."""

import re
import reprlib
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import msgspec

from kvconform.engine.runner import Run
from kvconform.engine.tensors import TensorRecord
from kvconform.engine.trace import write_trace

FAILURES_FOLDER = Path("kvconform-failures")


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
    try:
        write_trace(path, run, "kvconform reference", f"{describe_backend(backend)} breaks {run.failure.rule.id}")
    except OSError as error:
        return [f"trace    not written: {error}"]
    return [
        f"trace    {path} ({len(run.calls)} step{'s' * (len(run.calls) != 1)})",
        f"replay   {shlex.join([*_program(), 'replay', str(path), *options])}",
    ]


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
        if (value := getattr(record, field.name)) != field.default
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
