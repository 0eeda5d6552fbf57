"""The two PyTorch modes that make CPU memory behave as an accelerator's. Each thread has a pair of its own.

`Surface` sees Python's calls: it takes `device=` and `pin_memory=` away before PyTorch can object, and answers
questions such as `is_cuda`. `Chip` sees the aten operators behind them: it refuses, counts, and places results.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device

from kvconform.devices.counts import INDEXING, OPEN, Mode, describe, limit_on, note, note_operator
from kvconform.devices.memory import Place, on_device, put, simulated_place, tensors_in

_FACTORIES = default_device._device_constructors()
_FROM_DATA = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, Tensor.new_tensor: 1}
"""Each of these makes a tensor of the argument at this position. It does so on the host, and then uploads it."""


class Chip(Mode):
    def __init__(self, name: str, device_type: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.name, self.device = name, torch.device(device_type, 0)
        self.asked: Place | None = None
        """Where the Python call in progress has asked for its result."""
        self.arguments: Sequence[Any] = ()
        """Those of that call. A tensor that PyTorch makes for its own use lies where they do."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, describe(func)
        if operator.is_view:
            return func(*args, **kwargs)
        operands = tensors_in((*args, *kwargs.values()))
        on_host = [each for each in operands if not on_device(each)]
        if self.asked is not None and (not operands or operator.name.startswith("new_") or "_like" in operator.name):
            works = self.asked == "device"
        elif not operands:
            works = any(map(on_device, tensors_in(self.arguments)))
        elif (works := len(on_host) < len(operands)) and on_host:
            self._check_host_operands(operator.name, args, kwargs, on_host)
        if not works:
            return func(*args, **kwargs)

        limit = limit_on(self.device.type, operator, args, kwargs)
        if limit is not None and limit.effect == "refused":
            raise RuntimeError(f"{self.name} refuses `{operator.name}`: {limit.text} ({limit.source})")
        if OPEN.counts:
            note_operator(self.device.type, operator, args, kwargs)
        result = func(*args, **kwargs)
        if operator.name != "copy_":
            for each in tensors_in([result]):
                put(each, "device")
        return result

    def _check_host_operands(self, name: str, args: Any, kwargs: Any, on_host: list[Tensor]) -> None:
        """Beside device tensors, PyTorch takes a copy's other side, the indices of `x[indices]`, and scalars."""
        if name == "copy_":
            return
        written = tensors_in([*args[: name.endswith("_")], kwargs.get("out")])
        indices = tensors_in(args[1]) if name in INDEXING and on_device(args[0]) else []
        for operand in on_host:
            is_scalar = operand.dim() == 0 and name != "stack" and not any(operand is each for each in written)
            if not is_scalar and not any(operand is each for each in indices):
                found = f"`{name}` got tensors on {self.device} and on cpu"
                raise RuntimeError(f"{self.name} expected all tensors to be on the same device, but {found}")


class Surface(TorchFunctionMode):
    def __init__(self, chip: Chip) -> None:
        super().__init__()
        self._chip, self._device = chip, chip.device
        tensor: Any = Tensor
        self._of_any_tensor: dict[Any, Callable[..., Any]] = {
            tensor.to: self._to,
            tensor.type_as: self._to,
            tensor.cuda: lambda x, device=None, non_blocking=False, **rest: self._to(
                x, "cuda" if device is None else device, non_blocking=non_blocking, **rest
            ),
            tensor.pin_memory: self._pin,
            tensor.is_pinned: lambda x, device=None: simulated_place(x) == "pinned",
        }
        self._of_device_tensor: dict[Any, Callable[..., Any]] = {
            tensor.device.__get__: lambda x: self._device,
            tensor.is_cpu.__get__: lambda x: False,
            tensor.is_cuda.__get__: lambda x: self._device.type == "cuda",
            tensor.get_device: lambda x: 0,
            tensor.cpu: lambda x, **rest: self._to(x, "cpu", **rest),
            tensor.tolist: lambda x: self._to(x, "cpu").tolist(),
            tensor.numpy: self._numpy,
            tensor.__array__: lambda x, *_, **__: self._numpy(x),
            tensor.__repr__: lambda x, **_: f"{repr(self._to(x, 'cpu'))[:-1]}, device='{self._device}')",
            tensor.record_stream: lambda x, stream: None,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._of_device_tensor and on_device(args[0]):
            return self._of_device_tensor[func](*args, **kwargs)
        if func in self._of_any_tensor:
            return self._of_any_tensor[func](*args, **kwargs)
        if kwargs.get("device") is None and default_device.CURRENT_DEVICE is not None and func in _FACTORIES:
            kwargs = kwargs | {"device": default_device.CURRENT_DEVICE}  # It is inside `with torch.device(...)`.
        place = None if func is torch.device else self._place_of(kwargs.get("device"))
        if kwargs.get("pin_memory"):
            if place == "device":
                raise RuntimeError("Only dense CPU tensors can be pinned")
            place, kwargs = "pinned", kwargs | {"pin_memory": False}
        if place is not None:
            kwargs = kwargs | {"device": "cpu"}
        if func in _FROM_DATA and len(args) > _FROM_DATA[func]:
            return self._from_data(func, args, kwargs, place)
        self._chip.asked, self._chip.arguments = place, args
        try:
            result = func(*args, **kwargs)
        finally:
            self._chip.asked, self._chip.arguments = None, ()
        return put(result, place) if place == "pinned" else result

    def _place_of(self, device: Any) -> Place | None:
        """Gives None for no device, and for one that is neither the host nor the simulated one."""
        if device is None:
            return None
        device = torch.device(self._device.type, device) if isinstance(device, int) else torch.device(device)
        if device.type != self._device.type:
            return "pageable" if device.type == "cpu" else None
        if device.index:
            raise RuntimeError(f"invalid device ordinal: {self._chip.name} has one device, and no {device}")
        return "device"

    def _from_data(self, func: Any, args: Any, kwargs: Any, place: Place | None) -> Tensor:
        data = args[_FROM_DATA[func]]
        model = args[0] if isinstance(args[0], Tensor) else None
        if place is None and kwargs.get("device") is None and model is not None and on_device(model):
            place = "device"
        if not isinstance(data, Tensor) and any(map(on_device, tensors_in([data]))):
            note("waits", "a tensor made from a list of device tensors")
        made: Tensor = func(*args, **kwargs)
        if not isinstance(data, Tensor):
            put(made, "pinned" if place == "pinned" else "pageable")
        return made if place is None else self._to(made, self._device if place == "device" else "cpu")

    def _to(self, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        if args and isinstance(args[0], Tensor):
            args = (self._device if on_device(args[0]) else args[0].device, args[0].dtype, *args[1:])
        elif args and isinstance(args[0], int):
            args = (torch.device(self._device.type, args[0]), *args[1:])
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = torch.device(self._device.type, kwargs["device"])
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        options: dict[str, Any] = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
        place = self._place_of(device)
        if place is None or (place == "device") == on_device(tensor):
            if device is not None:
                options["device"] = tensor.device if place else device
            return tensor.to(non_blocking=non_blocking, copy=copy, **options)
        if place == "pageable" and non_blocking:
            place = "pinned"  # PyTorch pins the result of such a copy.
        return put(torch.empty_like(tensor, device="cpu", **options), place).copy_(tensor, non_blocking)

    def _pin(self, tensor: Tensor, device: Any = None) -> Tensor:
        if on_device(tensor):
            raise RuntimeError(f"cannot pin a tensor on {self._device}: only dense CPU tensors can be pinned")
        return tensor if simulated_place(tensor) == "pinned" else put(tensor.clone(), "pinned")

    def _numpy(self, tensor: Tensor, *, force: bool = False) -> Any:
        if not force:
            raise TypeError(f"can't convert {self._device} device type tensor to numpy. Use Tensor.cpu() first.")
        return self._to(tensor, "cpu").numpy(force=True)
