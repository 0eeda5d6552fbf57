"""The wrapper that stands in for a live allocator."""

import inspect
import logging
import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
from torch import Tensor

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.components import PAGED, SWA, TOKEN
from kvconform.contract.profiles import DEFAULT_PROFILE, options_of
from kvconform.engine.component import Operation
from kvconform.engine.jsonl import MAX_BYTES
from kvconform.engine.trace import TraceStep, header_of
from kvconform.recording import state
from kvconform.recording.tape import Tape

A = TypeVar("A")

_COMPONENTS = {component.name: component for component in (TOKEN, PAGED, SWA)}
_ONE_FULL_SEGMENT = "free_full_segment"
_NO_RESULT = "no result: the process ended in this call"


def record(
    allocator: A, path: str | os.PathLike[str], *, max_bytes: int = 64 << 20, profile: str = DEFAULT_PROFILE
) -> A:
    """Gives a wrapper to use in place of a token, paged or SWA allocator. Its calls go to the trace at `path`.

    The file never grows past `max_bytes`: it holds a snapshot and the latest calls. Call it outside a free group.
    """
    return cast(A, _Wrapper(allocator, _Recorder(allocator, Path(path), max_bytes, profile)))


class _Recorder:
    def __init__(self, allocator: Any, path: Path, max_bytes: int, profile: str) -> None:
        self._allocator, self._profile, self._config = allocator, profile, state.config_of(allocator)
        options_of(profile)
        if path.suffix.lower() == ".gz":
            raise ValueError(f"{path} is written step by step, so it cannot be gzipped")
        if not (least := 2 * state.largest_snapshot(self._config)) <= max_bytes <= MAX_BYTES:
            raise ValueError(f"max_bytes must be from {least}, twice this allocator's snapshot, to {MAX_BYTES}")
        self.operations = _COMPONENTS[self._config.component].operations
        self._sizes = [name for name in ("full_", "swa_", "") if hasattr(allocator, f"{name}available_size")]
        self._in_group = False
        self._late: list[TraceStep] = []
        """Frees on the full pool inside a window allocator, whose pages still have their window pages."""
        self._tape: Tape | None = Tape(path, max_bytes, self._header)

    def call(self, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._tape is None:
            return method(*args, **kwargs)
        given = inspect.signature(method).bind(*args, **kwargs)
        if name.endswith("segments"):  # They may come from a generator.
            key = next(iter(given.arguments))
            given.arguments[key] = list(given.arguments[key])
        step = self._step(name, [*given.args, *given.kwargs.values()])
        kind = self.operations[step.op]
        if not issubclass(kind, op.FreeSwa):
            self._write_late()
        self._write(Tape.begin, step)
        try:
            result = method(*given.args, **given.kwargs)
        except Exception as error:
            step.seen = repr(error)
            self._write(Tape.end, step)
            raise
        self._in_group = kind is op.GroupBegin or (self._in_group and kind not in (op.GroupEnd, op.Clear))
        step.seen, step.returns = None, _plain(result) if kind.returns else msgspec.UNSET
        step.state = {
            f"{side}available_size": int(getattr(self._allocator, f"{side}available_size")())
            for side in (() if self._late else self._sizes)
        }
        self._write(Tape.end, step)
        self._write_late_if_legal()
        return result

    def call_on_full_pool(self, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """SGLang's tree frees a node's full pages this way, and then their window pages.

        The contract has only the other order, which gives the same free lists. So the step is written after those.
        """
        if self._tape is not None:
            self._late.append(self._step(name.replace("free", "free_full"), [*args, *kwargs.values()]))
        result = method(*args, **kwargs)
        self._write_late_if_legal()
        return result

    def _step(self, name: str, values: list[Any]) -> TraceStep:
        if name == _ONE_FULL_SEGMENT and "free_full" not in self.operations:  # One pool has no other side to keep.
            name = op.FreeSegment.op
        elif name == _ONE_FULL_SEGMENT:
            name, values = op.FreeFullSegments.op, [[values]]
        return TraceStep(name, _arguments(self.operations[name], values), seen=_NO_RESULT)

    def _write_late_if_legal(self) -> None:
        given: list[Any] = [step.args for step in self._late]
        pieces = [msgspec.to_builtins(piece) for args in given for piece in args.get("segments", [args])]
        slots = [slot for piece in pieces for slot in piece["indices"]]
        if not slots or not self._allocator.full_to_swa_index_mapping[slots].any():
            self._write_late()

    def _write_late(self) -> None:
        """A snapshot would have their effect already, so none is taken while they are written."""
        for step in self._late:
            step.seen = None
            self._write(Tape.begin, step)
            self._write(Tape.end, step)
        self._late.clear()

    def _write(self, how: Callable[[Tape, bytes], None], step: TraceStep) -> None:
        try:
            if self._tape is not None:
                how(self._tape, msgspec.json.encode(step) + b"\n")
        except OSError as error:  # A full disk must not stop the server.
            logging.getLogger("kvconform").error("the recording has stopped: %s", error)
            self._tape = None

    def _header(self) -> bytes | None:
        if self._in_group or self._late:
            return None
        start = state.snapshot(self._allocator)
        is_new = state.is_new(start, self._config)
        if not is_new and start.unreachable(self._config):
            return None
        source = f"{type(self._allocator).__module__}.{type(self._allocator).__qualname__}"
        header = header_of(
            self._config, source, "the latest calls on a live allocator", None if is_new else start, self._profile
        )
        return msgspec.json.encode(header) + b"\n"


def _arguments(kind: type[Operation], values: list[Any]) -> dict[str, Any]:
    """A trace leaves out the host copies of the lengths, and the token count."""
    if issubclass(kind, op.AllocExtend):
        values = [values[at] for at in (0, 2, 4, 6) if at < len(values)]
    elif kind is op.AllocDecode:
        values = [values[0], state.last_slots(values[0], values[2], values[-1])]
    elif issubclass(kind, op.FreeSegments):
        values = [[op.Piece(indices.tolist(), int(start_pos)) for indices, start_pos in values[0]]]
    return dict(zip(kind.__struct_fields__, map(_plain, values), strict=False))


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.reshape(-1).tolist() if value.dim() else value.item()
    return value if value is None or isinstance(value, list) else int(value)


class _Wrapper:
    """Passes everything on, `isinstance` and `__dict__` too. The allocator's calls to itself go around it."""

    __slots__ = ("_kvconform_allocator", "_kvconform_call", "_kvconform_names", "_kvconform_recorder")

    def __init__(self, allocator: Any, recorder: _Recorder, is_full_pool: bool = False) -> None:
        names = ("free", "free_segment") if is_full_pool else (*recorder.operations, _ONE_FULL_SEGMENT)
        call = recorder.call_on_full_pool if is_full_pool else recorder.call
        for name, value in zip(_Wrapper.__slots__, (allocator, call, names, recorder), strict=True):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._kvconform_allocator)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._kvconform_allocator, name, value)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._kvconform_allocator, name)
        if name == "full_attn_allocator":
            return _Wrapper(found, self._kvconform_recorder, is_full_pool=True)
        if name not in self._kvconform_names:
            return found
        return wraps(found)(lambda *args, **kwargs: self._kvconform_call(name, found, args, kwargs))
