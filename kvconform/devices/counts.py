"""Counts what a thread asks of an accelerator, real or simulated: waits, launches and uploads."""

import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kvconform.devices import ascend_910b
from kvconform.devices.memory import is_pinned, on_device, tensors_in

Kind = Literal["waits", "launches", "uploads"]

INDEXING = frozenset({"index", "index_put", "index_put_", "_index_put_impl_"})
"""The operators behind `x[indices]`. They take `(tensor, indices, ...)`, and upload indices that are on the host."""
_NO_WORK = frozenset({"_unsafe_view", "is_pinned", "is_same_size", "record_stream", "resize_", "set_"})
_PLUMBING = ("torch.", "triton.", "contextlib.", "kvconform.devices.")


class Request(NamedTuple):
    """One wait, launch or upload, with the code that asked for it."""

    what: str
    module: str
    where: str
    """The file, line and function."""


@dataclass
class Counts:
    waits: list[Request] = field(default_factory=list)
    """The calls that hold the host until the device has caught up."""
    launches: list[Request] = field(default_factory=list)
    """The kernels: Triton's, a vendor's, and each PyTorch operator that is neither a view nor an allocation."""
    uploads: list[Request] = field(default_factory=list)
    """The copies from the host to the device."""


class _Open(threading.local):
    counts: tuple[Counts, ...] = ()
    by_simulation = False
    """A simulation reports this thread's operators, so `counting` need not watch them."""


OPEN = _Open()


@contextmanager
def counting(device: torch.device) -> Iterator[Counts]:
    """Counts what this thread asks of `device` inside the block.

    On a real device it sees PyTorch's operators only, and so misses `synchronize` and the launches of Triton.
    """
    outer, counts = OPEN.counts, Counts()
    OPEN.counts = (*outer, counts)
    try:
        with nullcontext() if OPEN.by_simulation or outer else _Meter(device.type):
            yield counts
    finally:
        OPEN.counts = outer


def note(kind: Kind, what: str) -> None:
    if OPEN.counts:
        frame = sys._getframe(1)
        while (module := f"{frame.f_globals.get('__name__')}.").startswith(_PLUMBING) and frame.f_back:
            frame = frame.f_back
        where = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}, in {frame.f_code.co_name}"
        for counts in OPEN.counts:
            getattr(counts, kind).append(Request(what, module[:-1], where))


class Operator(NamedTuple):
    """What PyTorch's registry says of an aten operator."""

    name: str
    is_view: bool
    launches: bool
    needs_values: bool
    """Its result, or the size of its result, depends on values that the host must read."""


@cache
def describe(overload: Any) -> Operator:
    name = overload.overloadpacket.__name__
    is_view = overload.is_view or torch.Tag.inplace_view in overload.tags
    needs_values = not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(overload.tags)
    launches = not (is_view or "empty" in name or name in _NO_WORK or name == "_local_scalar_dense")
    return Operator(name, is_view, launches, needs_values)


def _is_transfer(operator: Operator, args: Sequence[Any]) -> bool:
    return operator.name == "copy_" and on_device(args[0]) != on_device(args[1])


def limit_on(
    device_type: str, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> ascend_910b.Limit | None:
    """Gives what the chip lacks for this call, if anything."""
    if device_type != "npu":
        return None
    return ascend_910b.limit_of(operator.name, args, kwargs, transfer=_is_transfer(operator, args))


def note_operator(device_type: str, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Counts an operator that has an operand or a result on the device."""
    if _is_transfer(operator, args):
        upload, non_blocking = on_device(args[0]), args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
        _note_copy(device_type, args[upload], upload, non_blocking)
    elif operator.launches:
        note("launches", operator.name)
    if operator.name in INDEXING:
        _note_indexing(device_type, args[1], *args[2:3])
    elif operator.needs_values and kwargs.get("output_size") is None:
        note("waits", f"`{operator.name.replace('_local_scalar_dense', 'item')}` of a device tensor")
    limit = limit_on(device_type, operator, args, kwargs)
    if limit is not None and limit.effect == "waits":
        note("waits", f"`{operator.name}`: {limit.text}")


def _note_copy(device_type: str, host: Tensor, upload: bool, non_blocking: bool = False) -> None:
    """CUDA stages an upload from pageable memory, and returns. torch_npu waits for its stream there.

    Pinned memory with gaps is copied through a pageable temporary.
    """
    if not host.numel():
        return
    direction = "to the device" if upload else "to the host"
    if upload:
        note("uploads", f"{host.nbytes} bytes")
    if not non_blocking:
        note("waits", f"a blocking copy {direction}")
    elif not (is_pinned(host) and _has_no_gaps(host)) and (device_type == "npu" or not upload):
        note("waits", f"a copy {direction} with host memory that is pageable or has gaps")


def _has_no_gaps(tensor: Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def _note_indexing(device_type: str, indices: Sequence[Tensor | None], *values: Tensor) -> None:
    given = tensors_in(indices)
    masks = [index for index in given if index.dtype in (torch.bool, torch.uint8)]
    if values and len(masks) == len(given) == 1 and values[0].numel() == 1 and not on_device(values[0]):
        values = ()  # PyTorch makes a `masked_fill_` of one number under a mask.
    elif any(map(on_device, masks)):
        note("waits", "indexing by a mask on the device")
    for operand in (*given, *values):
        if not on_device(operand):
            _note_copy(device_type, operand, upload=True)


class Mode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch would import its compiler, which takes seconds, to keep it out of this mode."""
        return False


class _Meter(Mode):
    def __init__(self, device_type: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device_type = device_type

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, describe(func)
        result = func(*args, **kwargs)
        if operator.name == "_to_copy" and (upload := on_device(result)) != on_device(args[0]):
            host = args[0] if upload else result
            _note_copy(self._device_type, host, upload, kwargs.get("non_blocking", False))
        elif any(map(on_device, tensors_in((*args, result)))):
            note_operator(self._device_type, operator, args, kwargs)
        return result
