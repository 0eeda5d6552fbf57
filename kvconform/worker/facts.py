"""What a backend says of itself, in a form that leaves the worker process and that a report stores."""

import platform
from contextlib import suppress
from dataclasses import replace
from importlib import metadata

import msgspec
import torch

from kvconform.contract import Backend
from kvconform.contract.caches.configs import EVICTION_POLICIES
from kvconform.contract.configs import DTYPE_NAMES
from kvconform.devices import device_label
from kvconform.reference.backend import REFERENCE

_PACKAGES = ("torch", "numpy", "triton", "triton-ascend", "torch_npu", "sglang")


class Limits(msgspec.Struct, frozen=True, omit_defaults=True):
    """The fields of `Backend` that generated cases are fitted to."""

    dtypes: tuple[str, ...] = DTYPE_NAMES
    page_sizes: tuple[int, ...] | None = None
    left_out: tuple[tuple[str, str], ...] = ()
    namespaces: bool = True
    eagle_keys: bool = True
    need_sort: bool = True
    eviction_policies: tuple[str, ...] = EVICTION_POLICIES
    checks_calls: bool = True
    follows_options: bool = True


class Facts(msgspec.Struct, frozen=True):
    """What a backend says of itself, and what it runs on."""

    name: str
    mode: str
    device: str
    device_name: str
    profile: str
    components: list[str]
    implementations: dict[str, str]
    warnings: list[str]
    versions: dict[str, str]
    limits: Limits = Limits()

    def target(self) -> Backend:
        """The reference with this backend's name, mode, profile and limits. Cases are planned on it."""
        fields = msgspec.structs.asdict(self.limits) | {"mode": self.mode}
        return replace(REFERENCE, name=self.name, profile=self.profile, **fields)


def facts_of(backend: Backend) -> Facts:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    name_of = getattr(torch.get_device_module(backend.device), "get_device_name", lambda _: platform.machine())
    limits = Limits(
        tuple(backend.dtypes),
        None if backend.page_sizes is None else tuple(sorted(backend.page_sizes)),
        tuple(sorted(backend.left_out)),
        *(backend.namespaces, backend.eagle_keys, backend.need_sort, tuple(backend.eviction_policies)),
        *(backend.checks_calls, backend.follows_options),
    )
    return Facts(
        *(backend.name, backend.mode, device_label(backend.device), name_of(backend.device), backend.profile),
        *(list(backend.factories), dict(backend.implementations), list(backend.warnings), versions, limits),
    )
