"""Finds a port's methods that cannot take a call that SGLang's own class takes. The cases do not make every call."""

import inspect
from collections.abc import Iterator
from typing import Any


def misfits(port: Any, stock: Any) -> Iterator[str]:
    if not (isinstance(port, type) and isinstance(stock, type)):
        return
    for name, theirs in inspect.getmembers(port, inspect.isfunction):
        original = getattr(stock, name, None)
        if name.startswith("_") or theirs is original or not inspect.isfunction(original):
            continue
        parameters = inspect.signature(original).parameters.values()
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        in_order = [each for each in named if each.kind is each.POSITIONAL_OR_KEYWORD and each.default is each.empty]
        try:
            inspect.signature(theirs).bind(*in_order, **{each.name: each for each in named if each not in in_order})
        except TypeError as error:
            if len(named) == len(parameters):  # With *args, SGLang's own says nothing about its calls.
                yield f"{port.__name__}.{name} does not have the signature of {stock.__name__}.{name}: {error}"
