"""A backend as the command line names it."""

import argparse
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvconform.backends import NAMES, load_backend
from kvconform.conformance.catalog import COMPONENTS
from kvconform.contract import Backend, BackendUnavailableError
from kvconform.contract.backend import check_known
from kvconform.optimized.promises import NEVER_WAITS


@dataclass(frozen=True)
class Choice:
    name: str
    device: str | None = None
    profile: str | None = None
    impls: tuple[str, ...] = ()
    """Each is `component=module:Class`."""

    def options(self) -> list[str]:
        given = [("--backend", self.name), ("--device", self.device), ("--profile", self.profile)]
        given += [("--impl", each) for each in self.impls]
        return [word for flag, value in given if value for word in (flag, value)]

    def load(self) -> Backend:
        backend = load_backend(self.name, self.device)
        try:
            if self.impls and self.name in NAMES:
                backend = backend.without_promises()
            for impl in self.impls:
                component, _, path = impl.partition("=")
                if component not in COMPONENTS or not path:
                    raise ValueError(f"--impl {impl} is not COMPONENT=module:Class with one of {', '.join(COMPONENTS)}")
                backend = backend.with_class(component, pkgutil.resolve_name(path))
            _check_names(backend)
            return replace(backend, profile=self.profile or backend.profile)
        except Exception as error:  # An import can raise anything.
            raise BackendUnavailableError(f"{type(error).__name__}: {error}") from error


def _check_names(backend: Backend) -> None:
    """Raises ValueError for an unknown component or operation. `Backend` checks its other fields itself."""
    if odd := [each for each in backend.left_out if not (isinstance(each, tuple) and len(each) == 2)]:
        raise ValueError(f"each entry of left_out must be a tuple of a component and an operation, not {odd[0]!r}")
    check_known("component", backend.factories, COMPONENTS)
    listed = [("left_out", component, [operation]) for component, operation in backend.left_out]
    for component, operations in backend.never_waits.items():
        if isinstance(operations, str):
            raise ValueError(f"never_waits must have a tuple of operations for {component}, not {operations!r}")
        inherited = NEVER_WAITS.get(component, ())
        listed.append(("never_waits", component, [name for name in operations if name not in inherited]))
    for field, component, names in listed:
        check_known("component", [component], COMPONENTS, f" in {field}")
        # One list may serve several pools, say, and so name more operations than each of them has.
        family = [each for name, each in COMPONENTS.items() if name.split(".")[0] == component.split(".")[0]]
        unknown = [name for name in names if not any(name in each.operations for each in family)]
        check_known("operation", unknown, COMPONENTS[component].operations, f" of {component} in {field}")


def choices(options: argparse.Namespace, default: Sequence[str]) -> list[Choice]:
    names = dict.fromkeys(options.backend or (["sglang"] if options.impl else default))
    return [Choice(name, options.device, options.profile, tuple(options.impl)) for name in names]
