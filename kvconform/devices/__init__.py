"""Opens the device that `--device` names: one of torch's, or a simulated accelerator. docs/devices.md is the manual."""

import importlib
from contextlib import suppress

import torch

from kvconform.contract import BackendUnavailableError
from kvconform.devices.counts import Counts, counting
from kvconform.devices.simulated import SIMULATED, Simulation, close_simulation, simulation, vendor_kernel

__all__ = [
    "Counts",
    "close_simulation",
    "counting",
    "default_device",
    "device_label",
    "open_device",
    "simulation",
    "vendor_kernel",
]


def open_device(name: str) -> torch.device:
    """Gives the torch device of this name, once it has answered. Raises BackendUnavailableError.

    `sim-cuda` and `sim-npu` start a simulation, which lasts until `close_simulation` or the end of the process.
    """
    name = name.strip().lower()
    try:
        kind, colon, index = name.partition(":")
        if kind.startswith("sim"):
            if kind not in SIMULATED:
                raise ValueError(f"the simulated devices are {' and '.join(SIMULATED)}")
            Simulation.start(kind)
            kind = SIMULATED[kind]
        if kind == "npu":
            _open_npu()
        device = torch.device(kind + colon + index)
        torch.zeros(1, device=device).cpu()
    except Exception as error:  # Each device type has its own way to fail.
        cause = str(error).partition("\n")[0]
        raise BackendUnavailableError(f"device {name} cannot be used here: {cause}") from error
    return device


def default_device() -> torch.device:
    """Gives torch's accelerator if the machine has one, and the CPU if not."""
    with suppress(BackendUnavailableError):
        _open_npu()  # torch does that itself on import, unless TORCH_DEVICE_BACKEND_AUTOLOAD=0 is set.
    if torch.accelerator.is_available():
        return open_device(str(torch.accelerator.current_accelerator()))
    return torch.device("cpu")


def device_label(device: torch.device) -> str:
    """Names a device as `--device` would. Code under test sees `cuda` where this gives `sim-cuda`."""
    return f"sim-{device}" if simulation(device) else str(device)


def _open_npu() -> None:
    """Imports torch_npu, which registers the device with torch."""
    try:
        available = importlib.import_module("torch_npu").npu.is_available()
    except Exception as error:  # It installs without Ascend's runtime, and then fails in more than one way.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise BackendUnavailableError(f"there is no NPU here: torch_npu does not load ({cause})") from error
    if not available:
        raise BackendUnavailableError("there is no NPU here: torch_npu finds no device")
