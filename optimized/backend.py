"""The optimized classes over one set of kernels, as a backend."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, Literal

import torch

from kvconform.contract import Backend, BackendUnavailableError
from kvconform.contract.backend import StockOnly
from kvconform.contract.configs import ALL_DTYPE_NAMES, DTYPE_NAMES
from kvconform.optimized.kernels import Kernels, cpu, portable
from kvconform.optimized.kernels.compressor import CompressorKernels
from kvconform.optimized.kernels.portable import compressor as portable_compressor
from kvconform.optimized.kernels.portable import speculative as portable_speculative
from kvconform.optimized.kernels.speculative import SpeculativeKernels
from kvconform.optimized.promises import NEVER_WAITS


def classes_in(folder: str) -> dict[str, type[Any]]:
    """Each module that implements components names their classes in `CLASSES`."""
    package = import_module(f"kvconform.optimized.{folder}")
    modules = [import_module(f"{package.__name__}.{each.name}") for each in pkgutil.iter_modules(package.__path__)]
    return {name: cls for module in (package, *modules) for name, cls in getattr(module, "CLASSES", {}).items()}


_FOLDERS = ("allocators", "pools", "compressor", "caches", "lifecycle", "tiers")
_CLASSES: dict[str, Callable[..., Any]] = {name: cls for folder in _FOLDERS for name, cls in classes_in(folder).items()}


def assemble(
    name: str,
    kernels: Kernels,
    device: torch.device,
    mode: Literal["hardware", "interpreted", "emulated"],
    launches: Callable[[], Mapping[str, int]] = dict,
    compressor_kernels: CompressorKernels = portable_compressor.KERNELS,
    speculative_kernels: SpeculativeKernels = portable_speculative.KERNELS,
) -> Backend:
    """Builds a backend whose optimized classes all use these kernels on this device."""
    portable_step = {portable_compressor.KERNELS.write, portable_compressor.KERNELS.compress}
    step_waits = portable_step & {compressor_kernels.write, compressor_kernels.compress}
    groups = {"compressor": compressor_kernels, "speculative": speculative_kernels}
    return Backend(
        name=name,
        factories={
            key: partial(cls, kernels=groups.get(key.partition(".")[0], kernels), device=device)
            for key, cls in _CLASSES.items()
        },
        device=device,
        mode=mode,
        keeps_padding_slot=True,
        strided_indices=True,
        checks_calls=True,
        follows_options=True,
        never_waits=NEVER_WAITS | ({"compressor.step": ()} if step_waits else {}),
        watched_kernels=True,
        launches=launches,
    )


def _with_all_formats(backend: Backend) -> Backend:
    """Declares what kvconform's own kernels take besides the defaults. Ascend, for one, has no fnuz tensors."""
    dtypes = ALL_DTYPE_NAMES if backend.device.type in ("cpu", "cuda") else DTYPE_NAMES
    return replace(backend, dtypes=StockOnly(dtypes), padding_slots=StockOnly((0, -1)))


def torch_backend(device: torch.device) -> Backend:
    kernels = cpu.KERNELS if device.type == "cpu" else portable.KERNELS
    return _with_all_formats(assemble("torch", kernels, device, "hardware"))


def triton_backend(device: torch.device) -> Backend:
    try:
        from kvconform.optimized.kernels import triton
        from kvconform.optimized.kernels.triton import compressor, jit, speculative
    except ImportError as error:
        raise BackendUnavailableError(f"{error}; install kvconform with the extra [triton]") from error
    if obstacle := jit.obstacle(device):
        raise BackendUnavailableError(f"the installed Triton cannot launch a kernel on {device}: {obstacle}")
    mode: Literal["hardware", "interpreted"] = "interpreted" if device.type == "cpu" else "hardware"
    groups = compressor.KERNELS, speculative.KERNELS
    return _with_all_formats(assemble("triton", triton.KERNELS, device, mode, jit.launches, *groups))
