"""Finds what the modules of a package declare, so that a new component needs no entry in a central list."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType


def modules_of(package: str, ending: str = "") -> Iterator[ModuleType]:
    """Imports the modules under a package whose names have this ending, in the order of their names."""
    for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
        if module.name.endswith(ending):
            yield import_module(module.name)
