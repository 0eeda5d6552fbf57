"""Backends by name."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

import torch

from kvconform.adapters.sglang.backend import sglang_backend
from kvconform.contract import Backend, BackendUnavailableError
from kvconform.contract.backend import Mode, check_known, is_a_ports
from kvconform.devices import default_device, open_device, simulation
from kvconform.devices.ascend_operators import StandIns
from kvconform.optimized.ascend_backend import npu_backend
from kvconform.optimized.backend import assemble, torch_backend, triton_backend
from kvconform.optimized.kernels import portable
from kvconform.optimized.kernels.portable import compressor, speculative
from kvconform.reference.backend import REFERENCE


def _ascend_backend(device: torch.device, fia: bool = False) -> Backend:
    """On the CPU and on a simulated NPU, stand-ins take the place of torch_npu's operators."""
    if device.type not in ("npu", "cpu"):
        raise BackendUnavailableError(f"the Ascend classes run on npu, or emulated on cpu, but not on {device}")
    operators: Any = StandIns() if device.type == "cpu" else importlib.import_module("torch_npu")
    backend = npu_backend(device, operators, fia)
    if device.type == "cpu" or simulation(device):
        return replace(backend, mode="emulated", launches=operators.calls.copy)
    return backend


_ASCEND: dict[str, Callable[[torch.device], Backend]] = {
    "npu": _ascend_backend,
    "npu-fia": partial(_ascend_backend, fia=True),
}
_BUILT_IN: dict[str, Callable[[torch.device], Backend]] = {
    "reference": lambda device: REFERENCE,
    "torch": torch_backend,
    "triton": triton_backend,
    **_ASCEND,
    "sglang": sglang_backend,
}
NAMES = tuple(_BUILT_IN)
OPTIMIZED = tuple(name for name in NAMES if name not in ("reference", "sglang"))


def registered() -> dict[str, metadata.EntryPoint]:
    """The backends of other packages. A built-in name cannot be taken."""
    return {each.name: each for each in metadata.entry_points(group="kvconform.backends") if each.name not in NAMES}


def with_kernels(name: str, device: torch.device, *, mode: Mode = "hardware", **kernels: Callable[..., Any]) -> Backend:
    """The optimized classes over plain PyTorch kernels, of which these are replaced.

    The names are the fields of `Kernels`, those of `CompressorKernels` after `compressor_`, and those of
    `SpeculativeKernels` after `speculative_`.
    """
    groups: dict[str, Any] = {
        "": portable.KERNELS,
        "compressor_": compressor.KERNELS,
        "speculative_": speculative.KERNELS,
    }
    chosen = {prefix + key: each for prefix, group in groups.items() for key, each in vars(group).items()}
    check_known("kernel", kernels, chosen)
    calls = {key: 0 for key, kernel in kernels.items() if kernel is not None and is_a_ports(kernel)}
    chosen |= kernels | {key: _counted(kernels[key], key, calls) for key in calls}
    main, planners, drafts = (
        replace(group, **{key: chosen[prefix + key] for key in vars(group)}) for prefix, group in groups.items()
    )
    backend = assemble(name, main, device, mode, compressor_kernels=planners, speculative_kernels=drafts)
    return replace(backend.without_promises(), own_kernels=calls)


def _counted(kernel: Callable[..., Any], name: str, calls: dict[str, int]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        calls[name] += 1
        return kernel(*args, **kwargs)

    return call


def load_backend(name: str, device: str | None = None) -> Backend:
    """Gives a built-in or registered backend, or the one at `module:attribute`. Raises BackendUnavailableError.

    The attribute is a Backend, or a function from a `torch.device` to one. Without `device`, that is torch's
    accelerator if there is one, and the CPU if not. The Ascend backends are emulated on the CPU beside any other
    accelerator, and the reference is always on the CPU. A backend on `sim-cuda` or `sim-npu` is emulated.
    """
    others = {} if name in _BUILT_IN else registered()
    if name not in _BUILT_IN and name not in others and ":" not in name:
        raise BackendUnavailableError(f"unknown backend; use {', '.join([*NAMES, *others])} or module:attribute")
    try:
        if device is not None and device.strip().lower().startswith("sim"):
            open_device(device)  # The module may look for its device, or make tensors there, as it is imported.
        # A real device comes after the module: importing that may be what registers the device with torch.
        found = _BUILT_IN.get(name) or (others[name].load() if name in others else pkgutil.resolve_name(name))
        chosen = _default_device(name) if device is None else open_device(device)
        backend = found(chosen) if callable(found) else found
    except BackendUnavailableError:
        raise
    except Exception as error:
        raise BackendUnavailableError(f"{type(error).__name__}: {error}") from error
    if not isinstance(backend, Backend):
        raise BackendUnavailableError(f"it gives a {type(backend).__name__}, not a Backend")
    if device is not None and not callable(found) and not _is_on(backend.device, chosen):
        raise BackendUnavailableError(f"it is built for {backend.device}, not {device}")
    return replace(backend, mode="emulated") if simulation(backend.device) else backend


def _is_on(device: torch.device, wanted: torch.device) -> bool:
    return device.type == wanted.type and wanted.index in (None, device.index or 0)


def _default_device(backend_name: str) -> torch.device:
    device = default_device()
    return torch.device("cpu") if backend_name in _ASCEND and device.type != "npu" else device
