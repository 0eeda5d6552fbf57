"""A fault is a few hooks around the methods or kernels of one component of a correct backend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import msgspec
import torch

from kvconform.backends import load_backend
from kvconform.contract import Backend


@dataclass(frozen=True)
class Call:
    """A call that a hook has intercepted. `call()` makes it as it was, and `call(a, b)` with other first arguments."""

    subject: Any
    """The component. None for a kernel."""
    real: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.real(*args, *self.args[len(args) :], **self.kwargs | kwargs)

    def __getitem__(self, at: int) -> Any:
        return self.args[at]


Hook = Callable[[Call], Any]


@dataclass(frozen=True)
class Fault:
    name: str
    text: str
    component: str
    hooks: Mapping[str, Hook]
    """By method. `a__b` is method `b` of part `a`, `kernel__b` is a kernel, and `new` is the constructor."""
    rule: str | None = None
    """If set, only a failure of this rule counts as a catch."""
    base: str = "torch"
    """A fault on `reference` is run in the reference's place, for a rule that only the reference owes."""
    device: str = "cpu"
    """A fault that only an accelerator shows is tried on a simulated one."""
    alone: bool = False
    """It is run without the reference, whose comparison would find it before the invariant does."""
    near: str = "/"
    """Cases with this in their id are tried first, which only saves time."""
    stands_in_for: str | None = None
    """The kind of fault, if that has nothing to break here or needs hardware to show."""
    needs_hardware: bool = False
    """The kind that it stands in for does."""

    def __call__(self, device: torch.device) -> Backend:
        correct = load_backend(self.base, str(device))
        factory = partial(self._build, correct.factories[self.component])
        return replace(correct, name=self.name, factories={**correct.factories, self.component: factory})

    def _build(self, factory: Any, config: Any, **parts: Any) -> Any:
        hooks = dict(self.hooks)
        for key in [key for key in hooks if key.startswith("kernel__")]:
            kernels, name = parts.get("kernels", factory.keywords["kernels"]), key.removeprefix("kernel__")
            parts["kernels"] = replace(kernels, **{name: _hooked(None, getattr(kernels, name), hooks.pop(key))})
        subject = hooks.pop("new", Call.__call__)(Call(None, factory, (config,), parts))
        for key, hook in hooks.items():
            *path, name = key.split("__")
            owner = reduce(getattr, path, subject)
            setattr(owner, name, _hooked(subject, getattr(owner, name), hook))
        return subject


def _hooked(subject: Any, real: Callable[..., Any], hook: Hook) -> Callable[..., Any]:
    return lambda *args, **kwargs: hook(Call(subject, real, args, kwargs))


def kind(name: str, component: str, text: str, /, **hooks: Hook) -> Fault:
    return Fault(name, text, component, hooks)


def against(rule: str, component: str, text: str, /, **hooks: Hook) -> Fault:
    return Fault(rule, text, component, hooks, rule)


def alone(rule: str, component: str, text: str, /, **hooks: Hook) -> Fault:
    return Fault(rule, text, component, hooks, rule, alone=True)


def near(part_of_id: str, fault: Fault) -> Fault:
    return replace(fault, near=part_of_id)


def skipped(call: Call) -> None:
    """The call does nothing."""


def gives(change: Callable[[Any], Any]) -> Hook:
    """The call gives `change(result)`, unless it refuses."""
    return lambda call: None if (result := call()) is None else change(result)


def then(more: Callable[[Call, Any], object]) -> Hook:
    """After the call, unless it raises, `more(call, result)` runs."""

    def hook(call: Call) -> Any:
        more(call, result := call())
        return result

    return hook


def first(more: Callable[[Call], object]) -> Hook:
    def hook(call: Call) -> Any:
        more(call)
        return call()

    return hook


def keeps(tensor: Callable[[Call], torch.Tensor]) -> Hook:
    """The call leaves this tensor as it was."""

    def hook(call: Call) -> Any:
        old = tensor(call).clone()
        result = call()
        tensor(call).copy_(old)
        return result

    return hook


def configured(**fields: Any) -> Hook:
    """For `new`: the component is built as if its config had these values."""
    return lambda call: call(msgspec.structs.replace(call[0], **fields))
