"""Triton functions that are compiled for tensors on an accelerator and interpreted for tensors on the CPU.

`triton.jit` makes that choice from TRITON_INTERPRET, once, on import. Choosing at each launch needs nothing
set, whoever imported Triton first.
"""

import inspect
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

_INTERPRETER = threading.Lock()
"""The interpreter keeps its state in globals, so it runs one launch at a time."""


class Compiled(NamedTuple):
    """A kernel that Triton has compiled and loaded, which `kernel[grid](*given, *rest)` launches again.

    That skips Triton's search for the variant, which takes most of a launch's time on the host. So the caller must see
    to it that `device` is the current one, that the grid has three axes, and that `given` needs the same variant.
    """

    kernel: Any
    rest: tuple[Any, ...]
    device: int
    current_device: Callable[[], int]


class Function(JITFunction):  # type: ignore[misc]
    def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
        super().__init__(fn, **options)
        self._interpreted = InterpretedFunction(fn, **options)
        self.launches = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs a call from another Triton function. Only the interpreter gets here, as the compiler inlines it."""
        return self._interpreted.rewrite()(*args, **kwargs)

    def launch(self, grid: tuple[int, ...], *args: Any, **constants: Any) -> Any:
        """Launches on the device of the first argument, which must be a tensor. Gives the compiled kernel, if any."""
        self.launches += 1
        if args[0].is_cpu:
            with _INTERPRETER, np.errstate(all="ignore"):  # Overflow and NaN are results here, as on a GPU.
                return self._interpreted[grid](*args, **constants)
        with torch.get_device_module(args[0].device.type).device(args[0].device):
            return self[grid](*args, **constants)

    def launch_and_keep(
        self, grid: tuple[int, ...], given: tuple[Any, ...], rest: tuple[Any, ...], constants: dict[str, int]
    ) -> Compiled | None:
        """Launches with the arguments `given` and then `rest`, and gives the means to do so again with others given.

        It gives None except on NVIDIA's GPUs. Other targets specialize on more, as AMD's does on a storage's size.
        """
        compiled = self.launch(grid, *given, *rest, **constants)
        if not isinstance(compiled, CompiledKernel) or compiled.metadata.target.backend != "cuda":
            return None
        # From Triton 3.3 on, the signature has the constants too, and the launcher takes them.
        rest += tuple(constants[name] for name in compiled.src.signature if name in constants)
        return Compiled(compiled, rest, given[0].get_device(), driver.active.get_current_device)


LAUNCHABLE: list[Function] = []


def launches() -> dict[str, int]:
    return {function.__name__.removesuffix("_kernel"): function.launches for function in LAUNCHABLE}


def kernel(*specialized: str) -> Callable[[Callable[..., None]], Function]:
    """Marks a launchable kernel, which Triton may specialize on the arguments named here and on no others.

    Triton compiles anew when an integer becomes 1 or a multiple of 16, or a pointer's alignment changes. Lengths, and
    slices of index tensors, do that all the time.
    """

    def decorate(fn: Callable[..., None]) -> Function:
        runtime_args = [name for name in inspect.signature(fn).parameters if name.islower()]
        LAUNCHABLE.append(Function(fn, do_not_specialize=[arg for arg in runtime_args if arg not in specialized]))
        return LAUNCHABLE[-1]

    return decorate


def blocks(count: int, block: int) -> int:
    return (count + block - 1) // block


@Function
def _write_one(target: tl.tensor) -> None:
    tl.store(target, 1)


@cache
def obstacle(device: torch.device) -> str | None:
    """Says why the installed Triton cannot run on this device. Vendors ship builds of their own, so it tries."""
    try:
        _write_one.launch((1,), target := torch.zeros(1, dtype=torch.int32, device=device))
        return None if target.item() == 1 else "a kernel that writes 1 left 0"
    except Exception as error:  # Each of Triton's drivers has its own way to fail.
        return f"{type(error).__name__}: {error}".partition("\n")[0]
