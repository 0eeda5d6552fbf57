"""A job is one timed call: how to set it up on a backend, how to undo it, and what it must give."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvconform.contract import Backend
from kvconform.contract.configs import Config
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.values import Data, Indices, Value, difference
from kvconform.reference.backend import REFERENCE


class WrongResultError(Exception):
    """A call that gives a wrong result has no time worth knowing."""


@dataclass(frozen=True)
class Trial:
    """A job that is set up on one backend."""

    call: Callable[[], Any]
    observe: Callable[[Any], Any] = lambda result: result
    """From the call's result to all that is compared: tensors and plain values, in lists and dicts."""
    restore: Callable[[], object] | None = None
    """Undoes the call, or what it left in the caches. None if it leaves the next round as much work as it found."""
    rotates: bool = False
    """It takes from one end of a queue and frees to the other, so each round gives other slots."""
    num_bytes: int = 0
    """What a plain copy of the same data would move."""
    by_indexing: Callable[[], object] | None = None
    """The same work by plain PyTorch indexing of the pool's buffers."""


@dataclass(frozen=True)
class Job:
    id: str
    """`component/name`. Saved baselines are keyed on it."""
    work: str
    """In words, with `{}` for the size."""
    size: int
    """A count of tokens, requests or keys. The work grows with it."""
    make: Callable[[Backend, int], Trial]

    def __str__(self) -> str:
        return self.work.format(f"{self.size:,}")

    def resized(self, size: int) -> "Job":
        return replace(self, size=size)

    def on(self, backend: Backend) -> Trial:
        """Raises UnsupportedError if the backend lacks something. The trial is ready for its first call."""
        return self.make(backend, self.size)

    def due(self, backend: Backend) -> list[Value]:
        """What two rounds give on the reference, by the backend's rules. The second shows the restore."""
        model = self.on(replace(REFERENCE, profile=backend.profile))
        return [_round(model), _round(model)] if model.rotates else [_round(model)] * 2

    def checked(self, backend: Backend, due: list[Value]) -> Trial:
        """A trial that has given these results."""
        trial = self.on(backend)
        for number, value in enumerate(due, 1):
            if found := difference(value, _round(trial)):
                where = f"{self.id} on {backend.name}, round {number}, {found.where or 'the result'}"
                raise WrongResultError(f"{where}: due {found.due}, seen {found.seen}")
        return trial


def create(backend: Backend, config: Config, *operations: str, **parts: Any) -> Any:
    require(backend, config, *operations)
    return backend.create(config, **parts)


def require(backend: Backend, config: Config, *operations: str) -> None:
    """`operations` are the trace operations that the job needs, if a backend might leave them out."""
    if reason := backend.unsupported(config):
        raise UnsupportedError(reason)
    for operation in operations:
        if (config.component, operation) in backend.left_out:
            raise UnsupportedError(f"backend {backend.name} leaves out {operation} of {config.component}")


def _round(trial: Trial) -> Value:
    value = _as_value(trial.observe(trial.call()))
    if trial.restore:
        trial.restore()
    return value


def _as_value(found: Any) -> Value:
    """Copies, since the next round may change a tensor. The conformance cases check the width of indices."""
    if isinstance(found, Tensor):
        if found.dtype in (torch.int32, torch.int64):
            return Indices(found.to("cpu", torch.int64, copy=True))
        return Data(found.to("cpu", copy=True))
    if isinstance(found, dict):
        return {key: _as_value(part) for key, part in found.items()}
    if isinstance(found, list | tuple) and not all(isinstance(part, int | str) for part in found):
        return {f"part {at}": _as_value(part) for at, part in enumerate(found)}
    return list(found) if isinstance(found, tuple) else found
