"""Finds the PyTorch calls that make the host wait for a device, also where the CPU stands in for one."""

import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_READ_VALUES = {
    *("item", "tolist", "numpy", "cpu", "equal", "allclose", "is_nonzero"),
    *("__array__", "__bool__", "__contains__", "__float__", "__index__", "__int__"),
}
_SIZED_BY_VALUES = {"argwhere", "bincount", "masked_select", "nonzero", "unique", "unique_consecutive"}
_TAKE_SIZES = {"arange", "empty", "ones", "zeros"}
_IS_CPU = Tensor.is_cpu.__get__  # type: ignore[attr-defined]
_PLUMBING = (str(Path(torch.__file__).parent), __file__)


class Waits(TorchFunctionMode):
    """While it is entered, it notes each call that needs a device tensor's values on the host.

    On the CPU, a device tensor is one that is marked, is made with `device=` this very object, or is computed from
    such a one. So a wait can be missed, but a read of a host copy is never taken for one. Such a tensor's `is_cpu`
    is false, so code that has a shortcut for the CPU takes the path that it would take on a device.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.seen: list[tuple[str, traceback.FrameSummary]] = []
        """The name of each such call, and where it was made."""
        self._device = device
        self._marked: WeakSet[torch.UntypedStorage] = WeakSet()

    def mark(self, *tensors: Tensor) -> None:
        self._marked.update(tensor.untyped_storage() for tensor in tensors)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        if name == "__get__":
            return False if func == _IS_CPU and self._on_device(args[0]) else result
        if any(map(self._on_device, _tensors(_needed_on_host(name, args, kwargs)))):
            frames = (each for each in reversed(traceback.extract_stack()) if not each.filename.startswith(_PLUMBING))
            self.seen.append((name, next(frames)))
            return result
        inputs = list(_tensors((args, tuple(kwargs.values()))))
        sources = inputs[:1] if name in ("to", "copy_") else inputs  # These two may cross from one side to the other.
        if any(map(self._on_device, sources)) if inputs else kwargs.get("device") is self._device:
            self.mark(*_tensors(result))
        return result

    def _on_device(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._marked if self._device.type == "cpu" else tensor.device.type != "cpu"


def _needed_on_host(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in _READ_VALUES or name in _SIZED_BY_VALUES or name in _TAKE_SIZES:
        return args
    if name == "where" and len(args) + len(kwargs) == 1:
        return args
    if name == "repeat_interleave" and kwargs.get("output_size") is None:
        return kwargs.get("repeats", args[:2][-1])
    if name == "to" and not kwargs.get("non_blocking"):
        return args[0] if any(isinstance(each, str) and each == "cpu" for each in (*args, *kwargs.values())) else ()
    if name in ("__getitem__", "__setitem__"):
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        needed: list[Any] = [(part.start, part.stop) for part in parts if isinstance(part, slice)]
        needed += [part for part in parts if isinstance(part, Tensor) and part.dim() == 0]
        if name == "__getitem__" or isinstance(args[2], Tensor):  # One number under a mask is a `masked_fill_`.
            needed += [part for part in parts if isinstance(part, Tensor) and part.dtype == torch.bool]
        return needed
    return ()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list) and not (isinstance(value, list) and value and type(value[0]) is int):
        for each in value:
            yield from _tensors(each)
