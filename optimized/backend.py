"""The optimized classes over one set of kernels, as a backend."""

import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal

import torch

from kvconform import optimized
from kvconform.contract import Backend, BackendUnavailableError
from kvconform.optimized.kernels import Kernels, cpu, portable
from kvconform.optimized.kernels.compressor import CompressorKernels
from kvconform.optimized.kernels.portable import compressor as portable_compressor
from kvconform.optimized.promises import NEVER_WAITS

_CLASSES = {
    component: cls
    for family in pkgutil.iter_modules(optimized.__path__, "kvconform.optimized.")
    if family.ispkg
    for component, cls in getattr(pkgutil.resolve_name(family.name), "CLASSES", {}).items()
}
"""Each subpackage that has components names their classes in `CLASSES`."""


def assemble(
    name: str,
    kernels: Kernels,
    device: torch.device,
    mode: Literal["hardware", "interpreted", "emulated"],
    launches: Callable[[], Mapping[str, int]] = dict,
    compressor_kernels: CompressorKernels = portable_compressor.KERNELS,
) -> Backend:
    """Builds a backend whose optimized classes all use these kernels on this device."""
    portable_step = {portable_compressor.KERNELS.write, portable_compressor.KERNELS.compress}
    step_waits = portable_step & {compressor_kernels.write, compressor_kernels.compress}
    return Backend(
        name=name,
        factories={
            key: partial(cls, kernels=compressor_kernels if key.startswith("compressor.") else kernels, device=device)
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


def torch_backend(device: torch.device) -> Backend:
    return assemble("torch", cpu.KERNELS if device.type == "cpu" else portable.KERNELS, device, "hardware")


def triton_backend(device: torch.device) -> Backend:
    try:
        from kvconform.optimized.kernels import triton
        from kvconform.optimized.kernels.triton import compressor, jit
    except ImportError as error:
        raise BackendUnavailableError(f"{error}; install kvconform with the extra [triton]") from error
    if obstacle := jit.obstacle(device):
        raise BackendUnavailableError(f"the installed Triton cannot launch a kernel on {device}: {obstacle}")
    mode: Literal["hardware", "interpreted"] = "interpreted" if device.type == "cpu" else "hardware"
    return assemble("triton", triton.KERNELS, device, mode, jit.launches, compressor.KERNELS)
