"""Watches the kernels that run in Triton's interpreter, whoever wrote them.

Left alone, the interpreter reads any address, runs instances in one order and compiles nothing. So it would hide
three kinds of fault that a GPU shows only now and then.
"""

import inspect
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvconform.contract import rules
from kvconform.engine.errors import BrokenRuleError, Difference
from kvconform.engine.tensors import span

MAX_SNAPSHOT_BYTES = 1 << 24


class Variant(NamedTuple):
    """What Triton's cache of compiled kernels is keyed on."""

    types: tuple[object, ...]
    constants: tuple[str, ...]
    alignments: tuple[tuple[bool, bool], ...]
    """Whether an integer is 1, and whether it or an address is a multiple of 16."""


class Launches:
    """Each launch runs its instances last to first. A kernel's first with each form of grid also runs forward."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.variants: dict[str, set[Variant]] = defaultdict(set)
        self.ran_both_ways: set[tuple[str, tuple[bool, ...]]] = set()
        """Each is a kernel, and whether each axis of its grid had several instances."""

    def most_constants(self) -> dict[str, int]:
        """For each kernel, the most sets of constants that it had with one choice of argument types."""
        return {
            name: max(Counter(types for types, _ in {each[:2] for each in variants}).values())
            for name, variants in self.variants.items()
        }

    @contextmanager
    def watching(self) -> Iterator[None]:
        """In this thread, a launch then raises BrokenRuleError in place of a stray access."""
        if interpreter := sys.modules.get("triton.runtime.interpreter"):
            _hook(interpreter)
        outer, _NOW.watcher = _NOW.watcher, self
        try:
            yield
        finally:
            _NOW.watcher = outer

    def launch(self, function: Any, grid: Any, run: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        name = function.fn.__name__
        arguments = dict(zip(function.arg_names, args, strict=False)) | kwargs
        tensors = {key: value for key, value in arguments.items() if isinstance(value, Tensor)}
        self.counts[name] += 1
        self.variants[name].add(_variant(function, arguments))

        launch = _Launch(name, tensors)
        form = tuple(size > 1 for size in (grid(arguments) if callable(grid) else grid))
        size = sum(each.untyped_storage().nbytes() for each in tensors.values())
        if not any(form) or (name, form) in self.ran_both_ways or size > MAX_SNAPSHOT_BYTES:
            launch.run(partial(run, *args, **kwargs), backward=True)
            return
        self.ran_both_ways.add((name, form))
        memory = {key: torch.empty(0, dtype=torch.uint8).set_(each.untyped_storage()) for key, each in tensors.items()}
        before = {key: each.clone() for key, each in memory.items()}
        launch.run(partial(run, *args, **kwargs), backward=True)
        backward = {key: each.clone() for key, each in memory.items()}
        for key, each in memory.items():
            each.copy_(before[key])
        launch.run(partial(run, *args, **kwargs), backward=False)
        for key, each in memory.items():
            if not torch.equal(each, backward[key]):
                at = int((each != backward[key]).nonzero()[0])
                where = f"{name}, byte {at} of the memory behind {key}"
                due, seen = f"{int(each[at]):#04x}, as first to last", f"{int(backward[key][at]):#04x} last to first"
                raise BrokenRuleError(rules.ANY_ORDER, Difference(where, due, seen))


def interpreter_has_run() -> bool:
    """Says whether any kernel has run in Triton's interpreter since the last call, watched or not.

    Each launch leaves its grid on the interpreter's builder, so this needs no hook.
    """
    builder = getattr(sys.modules.get("triton.runtime.interpreter"), "interpreter_builder", None)
    return builder is not None and vars(builder).pop("grid_dim", None) is not None


class _Launch:
    def __init__(self, name: str, tensors: dict[str, Tensor]) -> None:
        self._name = name
        self._bounds = {
            key: (each.data_ptr(), each.data_ptr() + span(list(each.shape), list(each.stride())) * each.itemsize)
            for key, each in tensors.items()
        }
        self._stray: BrokenRuleError | None = None
        self.backward = False

    def run(self, kernel: Callable[[], None], backward: bool) -> None:
        _NOW.launch, self.backward = self, backward
        try:
            kernel()
        except Exception:
            if self._stray is None:
                raise
            raise self._stray from None  # The interpreter wraps it in an error of its own.
        finally:
            _NOW.launch = None

    def check(self, access: str, pointers: Any, mask: Any) -> None:
        """The lanes of one access must all lie in one argument, from its first element to its last."""
        addresses = pointers.data[mask.data.astype(bool, copy=False)]
        if not addresses.size:
            return
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        low, high = int(addresses.min()), int(addresses.max()) + size
        if any(start <= low and high <= stop for start, stop in self._bounds.values()):
            return
        key, (start, stop) = min(self._bounds.items(), key=lambda each: max(each[1][0] - low, low - each[1][1]))
        due, seen = f"bytes 0 to {stop - start - 1}", f"bytes {low - start} to {high - start - 1}"
        self._stray = BrokenRuleError(rules.IN_BOUNDS, Difference(f"{self._name}, a {access} near {key}", due, seen))
        raise self._stray


class _Now(threading.local):
    watcher: Launches | None = None
    launch: _Launch | None = None


_NOW = _Now()


def _variant(function: Any, arguments: dict[str, Any]) -> Variant:
    constants, exempt = _parameters(function)
    at_run_time = {name: value for name, value in arguments.items() if name not in constants}
    numbers = [
        value.data_ptr() if isinstance(value, Tensor) else value
        for name, value in at_run_time.items()
        if name not in exempt and isinstance(value, Tensor | int)
    ]
    return Variant(
        tuple(getattr(value, "dtype", type(value)) for value in at_run_time.values()),
        tuple(repr(value) for name, value in arguments.items() if name in constants),
        tuple((number == 1, number % 16 == 0) for number in numbers),
    )


@cache
def _parameters(function: Any) -> tuple[set[str], set[str]]:
    """Those that are constants, and those that the kernel exempts from specialization."""
    parameters = inspect.signature(function.fn).parameters
    exempt = function.rewriter.kwargs.get("do_not_specialize") or ()
    return (
        {name for name, parameter in parameters.items() if "constexpr" in str(parameter.annotation)},
        {name for number, name in enumerate(parameters) if name in exempt or number in exempt},
    )


@cache
def _hook(interpreter: Any) -> None:
    """Triton has no hook for any of this. Outside `watching`, these wrappers change nothing."""
    builder, with_grid = interpreter.interpreter_builder, interpreter.InterpretedFunction.__getitem__
    load, store, enter = builder.create_masked_load, builder.create_masked_store, builder.set_grid_idx

    def watched_launch(function: Any, grid: Any) -> Any:
        run = with_grid(function, grid)
        return run if _NOW.watcher is None else partial(_NOW.watcher.launch, function, grid, run)

    def checked_load(pointers: Any, mask: Any, *rest: Any) -> Any:
        if _NOW.launch is not None:
            _NOW.launch.check("load", pointers, mask)
        return load(pointers, mask, *rest)

    def checked_store(pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        if _NOW.launch is not None:
            _NOW.launch.check("store", pointers, mask)
        return store(pointers, values, mask, *rest)

    def enter_instance(*index: int) -> None:
        if _NOW.launch is not None and _NOW.launch.backward:
            index = tuple(size - 1 - at for size, at in zip(builder.grid_dim, index, strict=True))
        enter(*index)

    interpreter.InterpretedFunction.__getitem__ = watched_launch
    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
    builder.set_grid_idx = enter_instance


def quicken_interpreter() -> None:
    """Saves Triton's interpreter its search of `triton.language` for builtins at each launch and each nested call."""
    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        _remember_builtins(interpreter)


@cache
def _remember_builtins(interpreter: Any) -> None:
    if not (hasattr(interpreter, "_patch_builtin") and hasattr(interpreter, "_patch_attr")):
        return
    is_builtin = interpreter.tl.core.is_builtin
    names = cache(lambda owner: [name for name, _ in inspect.getmembers(owner, is_builtin)])

    def patch_builtins(owner: Any, *rest: Any) -> None:
        for name in names(owner):
            if is_builtin(member := getattr(owner, name)):  # Inside a launch, it has been replaced already.
                interpreter._patch_attr(owner, name, member, *rest)

    interpreter._patch_builtin = patch_builtins
