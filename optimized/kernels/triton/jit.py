"""Triton functions that are compiled for tensors on a GPU and interpreted for tensors on the CPU.

`triton.jit` makes that choice from TRITON_INTERPRET, once, on import. Choosing at each launch needs nothing
set, whoever imported Triton first.
"""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

_INTERPRETER = threading.Lock()
"""The interpreter keeps its state in globals, so it runs one launch at a time."""


class Function(JITFunction):  # type: ignore[misc]
    def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
        super().__init__(fn, **options)
        self._interpreted = InterpretedFunction(fn, **options)
        self.launches = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A call from another function. Only the interpreter gets here; the compiler inlines the source."""
        return self._interpreted.rewrite()(*args, **kwargs)

    def launch(self, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        """The first argument is a tensor, and its device decides."""
        self.launches += 1
        if args[0].is_cuda:
            with torch.cuda.device(args[0].device):
                self[grid](*args, **constants)
        else:
            with _INTERPRETER, np.errstate(all="ignore"):  # Overflow and NaN are results here, as on a GPU.
                self._interpreted[grid](*args, **constants)


LAUNCHABLE: list[Function] = []


def launches() -> dict[str, int]:
    return {function.__name__.removesuffix("_kernel"): function.launches for function in LAUNCHABLE}


def kernel(*specialized: str) -> Callable[[Callable[..., None]], Function]:
    """Triton compiles anew when an integer becomes 1 or a multiple of 16, or a pointer's alignment changes.

    Lengths, and slices of index tensors, do that all the time. So only the arguments named here may.
    """

    def decorate(fn: Callable[..., None]) -> Function:
        runtime_args = [name for name in inspect.signature(fn).parameters if name.islower()]
        LAUNCHABLE.append(Function(fn, do_not_specialize=[arg for arg in runtime_args if arg not in specialized]))
        return LAUNCHABLE[-1]

    return decorate


def blocks(count: int, block: int) -> int:
    return (count + block - 1) // block
