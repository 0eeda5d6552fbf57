"""Sends the Triton kernels that are launched on a simulated device to Triton's interpreter, whoever wrote them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import GridExecutor, InterpretedFunction
from triton.runtime.jit import JITFunction

_ONE_LAUNCH = threading.Lock()
"""The interpreter keeps its state in globals, so it runs one launch at a time."""


@contextmanager
def interpreting(as_kernel: Callable[[Callable[..., Any], str], Callable[..., Any]]) -> Iterator[None]:
    """`as_kernel` makes a kernel of the simulated device from a function and a name."""
    execute = GridExecutor.__call__

    def launch(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if not warmup:
            with _ONE_LAUNCH, np.errstate(all="ignore"):  # Overflow and NaN are results here, as on a GPU.
                as_kernel(_interpreted(function)[grid], function.__name__)(*args, **kwargs)

    def launch_interpreted(executor: Any, *args: Any, **kwargs: Any) -> None:
        """With TRITON_INTERPRET set, a kernel never was a JITFunction."""
        as_kernel(partial(execute, executor), executor.fn.__name__)(*args, **kwargs)

    members: dict[str, Any] = {
        "run": launch,
        "__call__": lambda function, *args, **kwargs: _interpreted(function)(*args, **kwargs),
        "__get__": lambda function, owner, _=None: function if owner is None else partial(function, owner),  # x.sum()
    }
    with (
        patch.multiple(JITFunction, create=True, **members),
        patch.object(GridExecutor, "__call__", launch_interpreted),
        patch.object(Autotuner, "_bench", lambda *_, **__: [0.0]),  # Nothing is timed, so the first config wins.
    ):
        yield


def _interpreted(function: Any) -> Any:
    if "interpreted" not in vars(function):
        function.interpreted = InterpretedFunction(function.fn, do_not_specialize=function.do_not_specialize)
    return function.interpreted
