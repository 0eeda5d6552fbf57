"""Lets an observer see the calls on one object, with no change to the object's identity, type or results.

The method is wrapped in the class that defines it, because SGLang picks fast paths by comparing types and methods.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import wraps
from typing import Any

Observer = Callable[..., Callable[[Any], None] | None]
"""It gets a call's arguments before the call. It may give a function, which then gets the result."""

_TAPS = "_kvconform_taps"
_WRAPPED: set[tuple[type, str]] = set()


@dataclass
class Group:
    """Taps of which only the outermost call is observed, such as those of an allocator and the pools in it."""

    is_busy: bool = False


class Taps:
    """The taps of one watch. An observer's error never reaches the caller: it ends all taps, and goes to `on_error`."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self.is_on = True

    def add(self, target: Any, observers: dict[str, Observer], group: Group | None = None) -> None:
        """A name that the target lacks is passed over."""
        for name, observer in observers.items():
            if owner := next((cls for cls in target.__class__.__mro__ if name in vars(cls)), None):
                vars(target).setdefault(_TAPS, {})[owner, name] = self, observer, group
                if (owner, name) not in _WRAPPED:
                    _WRAPPED.add((owner, name))
                    setattr(owner, name, _tapped(vars(owner)[name], (owner, name)))

    def guarded(self, observer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return observer(*args, **kwargs) if self.is_on else None
        except Exception as error:
            self.is_on = False
            self._on_error(error)
            return None


def _tapped(method: Callable[..., Any], key: tuple[type, str]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        taps, observer, group = getattr(self, _TAPS, {}).get(key, (None, None, None))
        if taps is None or (group is not None and group.is_busy):
            return method(self, *args, **kwargs)
        if key[1].endswith("segments"):  # They may come from a generator, which the observer must not use up.
            args, kwargs = tuple(map(_kept, args)), {name: _kept(value) for name, value in kwargs.items()}
        after, group = taps.guarded(observer, *args, **kwargs), group or Group()
        group.is_busy = True
        try:
            result = method(self, *args, **kwargs)
        finally:
            group.is_busy = False
        if after is not None:
            taps.guarded(after, result)
        return result

    return call


def _kept(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value
