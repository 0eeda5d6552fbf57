"""A stand-in for a GPU's driver, under which Triton specializes, compiles and launches as it does on a GPU.

A kernel is not loaded, and the launcher that would hand it to the driver is replaced. So nothing runs, and the
tensors are on the meta device, where a pool of any size takes no memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver

from kvconform.contract import Backend
from kvconform.optimized.backend import assemble
from kvconform.optimized.kernels import triton

META = torch.device("meta")
_BEFORE_THE_ARGUMENTS = 9
"""A launcher first gets the grid's three axes, a stream, the function, two kinds of metadata and two hooks."""


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]


@contextmanager
def absent_gpu(launches: list[Launch] | None = None) -> Iterator[Backend]:
    """Gives the backend triton on an sm_90 that is not there. Each launch is added to `launches`, if that is given."""

    def launcher(kernel: Any, *given: Any) -> None:
        if launches is not None:
            launches.append(Launch(kernel, given[:3], given[_BEFORE_THE_ARGUMENTS:]))

    stand_in = SimpleNamespace(
        get_current_device=lambda: -1,  # That is the number of the meta device, and of no real one.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    with (
        patch.object(type(driver), "active", property(lambda _: stand_in), create=True),
        patch.multiple(CompiledKernel, create=True, _init_handles=lambda kernel: None, run=launcher),
        patch.object(torch, "get_device_module", lambda device_type: SimpleNamespace(device=nullcontext)),
    ):
        yield assemble("triton", triton.KERNELS, META, "emulated")
