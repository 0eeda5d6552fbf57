"""Backends by name."""

import pkgutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any, Literal

import torch

from kvconform.adapters.sglang.backend import sglang_backend
from kvconform.contract import Backend, BackendUnavailableError
from kvconform.optimized.backend import assemble, torch_backend, triton_backend
from kvconform.optimized.kernels import portable
from kvconform.optimized.kernels.portable import compressor
from kvconform.optimized.npu.backend import npu_backend, open_npu
from kvconform.reference.backend import REFERENCE

_ASCEND: dict[str, Callable[[torch.device], Backend]] = {"npu": npu_backend, "npu-fia": partial(npu_backend, fia=True)}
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


def with_kernels(
    name: str,
    device: torch.device,
    *,
    mode: Literal["hardware", "interpreted", "emulated"] = "hardware",
    **kernels: Callable[..., Any],
) -> Backend:
    """The optimized classes over plain PyTorch kernels, of which these are replaced.

    The names are the fields of `Kernels`, and those of `CompressorKernels` after `compressor_`.
    """
    chosen = vars(portable.KERNELS) | {f"compressor_{key}": each for key, each in vars(compressor.KERNELS).items()}
    if unknown := kernels.keys() - chosen.keys():
        raise ValueError(f"unknown kernel {min(unknown)!r}; there are {', '.join(chosen)}")
    chosen |= kernels
    planners = replace(compressor.KERNELS, **{key: chosen.pop(f"compressor_{key}") for key in vars(compressor.KERNELS)})
    return assemble(name, replace(portable.KERNELS, **chosen), device, mode, compressor_kernels=planners)


def load_backend(name: str, device: str | None = None) -> Backend:
    """Gives a built-in or registered backend, or the one at `module:attribute`. Raises BackendUnavailableError.

    The attribute is a Backend, or a function from a `torch.device` to one. Without `device`, that is a GPU (for
    the Ascend backends, an NPU; for SGLang, any accelerator) if there is one and the CPU if not.
    The reference is always on the CPU.
    """
    others = {} if name in _BUILT_IN else registered()
    if name not in _BUILT_IN and name not in others and ":" not in name:
        raise BackendUnavailableError(f"unknown backend; use {', '.join([*NAMES, *others])} or module:attribute")
    try:
        # The module comes first: importing it may be what registers the device with torch.
        found = _BUILT_IN.get(name) or (others[name].load() if name in others else pkgutil.resolve_name(name))
        chosen = _default_device(name) if device is None else _open_device(device)
        backend = found(chosen) if callable(found) else found
    except BackendUnavailableError:
        raise
    except Exception as error:
        raise BackendUnavailableError(f"{type(error).__name__}: {error}") from error
    if not isinstance(backend, Backend):
        raise BackendUnavailableError(f"it gives a {type(backend).__name__}, not a Backend")
    if device is not None and not callable(found) and not _is_on(backend.device, chosen):
        raise BackendUnavailableError(f"it is built for {backend.device}, not {device}")
    return backend


def _is_on(device: torch.device, wanted: torch.device) -> bool:
    return device.type == wanted.type and wanted.index in (None, device.index or 0)


def _default_device(backend_name: str) -> torch.device:
    if backend_name == "sglang" and torch.accelerator.is_available():
        return _open_device(str(torch.accelerator.current_accelerator()))
    if backend_name not in _ASCEND:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        open_npu()
    except BackendUnavailableError:
        return torch.device("cpu")
    return _open_device("npu")


def _open_device(name: str) -> torch.device:
    try:
        if name.partition(":")[0] == "npu":
            open_npu()
        torch.zeros(1, device=name).cpu()
    except Exception as error:  # Each device type has its own way to fail.
        cause = str(error).partition("\n")[0]
        raise BackendUnavailableError(f"device {name} cannot be used here: {cause}") from error
    return torch.device(name)
