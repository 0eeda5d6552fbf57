"""What the taps have noted since the last check, and the one copy that brings their tensors to the host."""

import sys
import time
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import PurePath
from types import FrameType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvconform.contract.rules import Rule
from kvconform.watch.findings import Finding, Folder, Moment

Array = NDArray[Any]
_MOST_LINES, _MOST_FRAMES, _LONGEST_ID = 5, 16, 256
_PLUMBING = ("kvconform.watch.", "kvconform.live.", "sglang.srt.plugins.", "contextlib")


class Reading:
    """A tensor as it was when a tap saw it. `values` is there by the time that the journal is played."""

    __slots__ = ("values",)
    values: Array


class Journal:
    def __init__(self, folder: Folder, device: torch.device) -> None:
        self.folder, self.status, self.device = folder, folder.status, device
        self.step = 1
        self.is_quiet = True
        """Since the rows were last read, no call has changed a page, a row or a lock."""
        self._entries: list[Callable[[], None]] = []
        self._copies: list[tuple[Reading, Tensor]] = []
        self._streams: set[Any] = set()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def read(self, tensor: Tensor) -> Reading:
        """Copies the tensor, as its owner may overwrite it. It does not wait for the device."""
        reading = Reading()
        if tensor.is_cpu:
            reading.values = tensor.numpy().astype(np.int64).reshape(-1)
        else:
            self._copies.append((reading, tensor.reshape(-1).to(torch.int64, copy=True)))
            self._streams.add(self._stream())
        return reading

    def read_now(self, tensor: Tensor) -> Array:
        """Waits for the device. It is for naming the pages of a finding."""
        values: Array = tensor.cpu().numpy().astype(np.int64).reshape(-1)
        return values

    def later(self, apply: Callable[..., None], *arguments: Any, is_a_change: bool = True) -> None:
        self.is_quiet &= not is_a_change
        self._entries.append(partial(apply, *arguments))

    def play(self) -> None:
        entries, copies, self._entries, self._copies = self._entries, self._copies, [], []
        if copies:
            for other in self._streams - {stream := self._stream()}:
                stream.wait_stream(other)
            self._streams.clear()
            values, start = self.read_now(torch.cat([tensor for _, tensor in copies])), 0
            for reading, tensor in copies:
                reading.values, start = values[start : start + len(tensor)].copy(), start + len(tensor)
        for entry in entries:
            entry()

    def _stream(self) -> Any:
        return torch.get_device_module(self.device).current_stream(self.device)

    def moment(self, of_a_request: bool = True) -> Moment:
        """Describes the call that is being tapped. Its request is the nearest caller's argument `req`."""
        places: list[tuple[str, int, str]] = []
        request = None
        frame: FrameType | None = sys._getframe(1)
        for _ in range(_MOST_FRAMES):
            if frame is None or (len(places) == _MOST_LINES and (request is not None or not of_a_request)):
                break
            code = frame.f_code
            if len(places) < _MOST_LINES and not frame.f_globals.get("__name__", "").startswith(_PLUMBING):
                places.append((code.co_filename, frame.f_lineno, code.co_name))
            if of_a_request and request is None and "req" in code.co_varnames[: code.co_argcount]:
                request = id_of(frame.f_locals.get("req"))
            frame = frame.f_back
        return Moment(self.step, _lines(*places), request)

    def report(self, rule: Rule, request: str | None, message: str, trace: bytes | None = None, **more: Any) -> None:
        finding = Finding(rule=rule.id, request=request, step=self.step, time=time.time(), message=message, **more)
        self.folder.add(finding, trace)


def id_of(req: Any) -> str | None:
    rid = getattr(req, "rid", None)
    return None if rid is None else str(rid)[:_LONGEST_ID].encode(errors="backslashreplace").decode()


@lru_cache(maxsize=1024)
def _lines(*places: tuple[str, int, str]) -> tuple[str, ...]:
    """A file of SGLang's has its path in the package, and any other its name alone."""
    return tuple(
        f"{'sglang/srt/' + file.rpartition('/sglang/srt/')[2] if '/sglang/srt/' in file else PurePath(file).name}"
        f":{line} in {function}"
        for file, line, function in places
    )


def ranges(starts: Array, ends: Array) -> Array:
    """Joins `arange(start, end)` of each pair."""
    counts = ends - starts
    joined: Array = np.repeat(ends - counts.cumsum(), counts)
    return joined + np.arange(len(joined))
