"""A simulated accelerator: the CPU's memory behind an ordinary `cuda` or `npu` device, in every thread of a process."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any, ClassVar, TypeVar, cast
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.backend_registration import rename_privateuse1_backend

from kvconform.devices import runtime
from kvconform.devices.ascend_operators import StandIns
from kvconform.devices.counts import OPEN, note
from kvconform.devices.memory import put, simulated_place, tensors_in
from kvconform.devices.modes import Chip, Surface

F = TypeVar("F", bound=Callable[..., Any])

SIMULATED = {"sim-cuda": "cuda", "sim-npu": "npu"}
"""The device type that each simulated device has in torch."""
_MODELS = {"sim-cuda": "simulated CUDA GPU", "sim-npu": "simulated Ascend910B"}


class Simulation:
    current: ClassVar["Simulation | None"] = None

    def __init__(self, name: str) -> None:
        self.name, self.device_type = name, SIMULATED[name]
        self._undo = ExitStack()

    @classmethod
    def start(cls, name: str) -> None:
        """Simulates this device in the calling thread and in those that start later. A process has one at a time."""
        if cls.current is not None and cls.current.name == name:
            return
        close_simulation()
        started = cls(name)
        with started._undo as undo:
            started._install()
            started._undo = undo.pop_all()
        cls.current = started

    def _install(self) -> None:
        if find_spec("triton"):
            from kvconform.devices.interpreter import interpreting

            self._undo.enter_context(interpreting(vendor_kernel))
        module = torch.cuda if self.device_type == "cuda" else self._install_npu()
        device = torch.device(self.device_type)
        self._replace(module, runtime.device_members(device, _MODELS[self.name]))
        self._replace(torch.accelerator, runtime.accelerator_members(device))
        start = threading.Thread.start

        def start_simulated(thread: threading.Thread) -> None:
            vars(thread)["run"] = self._modes()(thread.run)  # PyTorch keeps its modes for each thread.
            start(thread)

        self._replace(threading.Thread, {"start": start_simulated})
        self._undo.enter_context(self._modes())

    def _install_npu(self) -> ModuleType:
        """Puts a stand-in in the place of torch_npu, and adds to tensors what that package adds."""
        module, stand_ins, torch_npu = _npu_module(), StandIns(), module_from_spec(ModuleSpec("torch_npu", None))
        operators = {name: vendor_kernel(getattr(stand_ins, name)) for name in StandIns.OPERATORS}
        vars(torch_npu).update(operators, npu=module, calls=stand_ins.calls)
        real = sys.modules.get("torch_npu")
        sys.modules["torch_npu"] = torch_npu
        self._undo.callback(lambda: sys.modules.update(torch_npu=real) if real else sys.modules.pop("torch_npu"))

        def to_npu(tensor: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
            return tensor.to("npu" if device is None else device, non_blocking=non_blocking)

        self._replace(Tensor, {"npu": to_npu, "is_npu": property(lambda tensor: tensor.device.type == "npu")})
        return module

    def _replace(self, owner: object, members: Mapping[str, Any]) -> None:
        self._undo.enter_context(patch.multiple(owner, create=True, **members))

    @contextmanager
    def _modes(self) -> Iterator[None]:
        chip = Chip(self.name, self.device_type)
        with chip, Surface(chip):
            OPEN.by_simulation = True
            try:
                yield
            finally:
                OPEN.by_simulation = False


def simulation(device: torch.device | None = None) -> Simulation | None:
    """Gives the simulation in progress, if there is one. With `device`, gives it only if that device is simulated."""
    current = Simulation.current
    return current if current is not None and (device is None or device.type == current.device_type) else None


def close_simulation() -> None:
    """Ends the simulation, if there is one. Call it in the thread that opened the device."""
    if (current := Simulation.current) is not None:
        Simulation.current = None
        current._undo.close()


@contextmanager
def _outside() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        OPEN.by_simulation = False
        try:
            yield
        finally:
            OPEN.by_simulation = True


def on_host() -> Any:
    """Gives a block that runs outside the simulation, at the CPU's full speed. Every tensor is a CPU tensor there."""
    return _outside() if OPEN.by_simulation else nullcontext()


def vendor_kernel(function: F, name: str | None = None) -> F:
    """Makes one kernel of the simulated device from a function on CPU tensors.

    The kernel refuses pageable host memory, counts as one launch, and puts the tensors that it makes on the device.
    """
    name = name or function.__name__

    @wraps(function)
    def launch(*args: Any, **kwargs: Any) -> Any:
        if not OPEN.by_simulation:
            return function(*args, **kwargs)
        with _outside():
            for key, value in (*enumerate(args), *kwargs.items()):
                if any(each.numel() and simulated_place(each) == "pageable" for each in tensors_in([value])):
                    raise ValueError(f"kernel {name} cannot reach argument {key}, which is in pageable host memory")
            note("launches", name)
            result = function(*args, **kwargs)
            for each in tensors_in([result]):
                if simulated_place(each) == "pageable":
                    put(each, "device")
        return result

    return cast(F, launch)


@cache
def _npu_module() -> ModuleType:
    """Gives `torch.npu`. A process can name torch's spare device type only once, so it outlasts a simulation."""
    if not hasattr(torch, "npu"):
        module = module_from_spec(ModuleSpec("torch.npu", None))
        vars(module).update(is_available=lambda: False, device_count=lambda: 0)
        vars(module).update(_is_in_bad_fork=lambda: False, manual_seed_all=lambda seed: None)  # For `manual_seed`.
        rename_privateuse1_backend("npu")
        torch._register_device_module("npu", module)  # type: ignore[no-untyped-call]
    return cast(ModuleType, vars(torch)["npu"])
