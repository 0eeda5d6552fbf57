"""A backend as the command line names it."""

import argparse
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvconform.backends import load_backend
from kvconform.conformance.catalog import COMPONENTS
from kvconform.contract import Backend, BackendUnavailableError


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
            for impl in self.impls:
                component, _, path = impl.partition("=")
                if component not in COMPONENTS or not path:
                    raise ValueError(f"--impl {impl} is not COMPONENT=module:Class with one of {', '.join(COMPONENTS)}")
                backend = backend.with_class(component, pkgutil.resolve_name(path))
            return replace(backend, profile=self.profile or backend.profile)
        except Exception as error:  # An import can raise anything.
            raise BackendUnavailableError(f"{type(error).__name__}: {error}") from error


def choices(options: argparse.Namespace, default: Sequence[str]) -> list[Choice]:
    names = dict.fromkeys(options.backend or (["sglang"] if options.impl else default))
    return [Choice(name, options.device, options.profile, tuple(options.impl)) for name in names]
