"""What a backend says of itself, in a form that leaves the worker process and that a report stores."""

import platform
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from typing import Any

import msgspec

from kvconform.contract import Backend
from kvconform.contract.caches.configs import EVICTION_POLICIES
from kvconform.contract.configs import DTYPE_NAMES
from kvconform.contract.pools.scaled import KV_FORMATS
from kvconform.devices import device_label
from kvconform.devices.simulated import SIMULATED
from kvconform.reference.backend import REFERENCE
from kvconform.worker.origin import Port, device_name, driver_of, port_of

_PACKAGES = ("torch", "numpy", "triton", "triton-ascend", "torch_npu", "sglang")


class Limits(msgspec.Struct, frozen=True, omit_defaults=True):
    """The fields of `Backend` that decide what its cases compare."""

    dtypes: tuple[str, ...] = DTYPE_NAMES
    page_sizes: tuple[int, ...] | None = None
    left_out: tuple[tuple[str, str], ...] = ()
    namespaces: bool = True
    eagle_keys: bool = True
    need_sort: bool = True
    eviction_policies: tuple[str, ...] = EVICTION_POLICIES
    checks_calls: bool = True
    follows_options: bool = True
    keeps_padding_slot: bool = True
    follows_later_options: bool = False
    padding_slots: tuple[int, ...] = (0,)
    kv_formats: tuple[str, ...] = KV_FORMATS


class Facts(msgspec.Struct, frozen=True, omit_defaults=True):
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
    driver: str = ""
    port: Port | None = None
    """A report of the first release has none, and no record of what each case compared."""
    sglang_release: str = ""
    notes: list[str] = []

    def is_simulated(self) -> bool:
        return self.device.startswith(tuple(SIMULATED))

    def as_interpreted(self) -> "Facts":
        """The facts once a kernel has run in Triton's interpreter. On a simulated device all do, and it is emulated."""
        return self if self.is_simulated() else msgspec.structs.replace(self, mode="interpreted")

    def target(self) -> Backend:
        """The reference with this backend's name, profile and limits. Cases are planned on it.

        A slow mode makes some cases smaller. It does so only for kvconform's own code, whose host logic `torch` runs
        at full size. So the target of a port, or of SGLang, has the mode `hardware` however that runs.
        """
        is_ours = self.port is not None and self.port == Port(self.port.version)
        fields: dict[str, Any] = msgspec.structs.asdict(self.limits) | {"mode": self.mode if is_ours else "hardware"}
        return replace(REFERENCE, name=self.name, profile=self.profile, **fields)


def facts_of(backend: Backend, given_as: str = "") -> Facts:
    """`given_as` is the backend's name on the command line."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    limits = Limits(
        tuple(backend.dtypes),
        None if backend.page_sizes is None else tuple(sorted(backend.page_sizes)),
        tuple(sorted(backend.left_out)),
        *(backend.namespaces, backend.eagle_keys, backend.need_sort, tuple(backend.eviction_policies)),
        *(backend.checks_calls, backend.follows_options, backend.keeps_padding_slot, backend.follows_later_options),
        padding_slots=tuple(sorted(set(backend.padding_slots), reverse=True)),
        kv_formats=tuple(backend.kv_formats),
    )
    return Facts(
        *(backend.name, backend.mode, device_label(backend.device), device_name(backend.device), backend.profile),
        *(list(backend.factories), dict(backend.implementations), list(backend.warnings), versions, limits),
        driver=backend.driver or driver_of(backend.device),
        port=port_of(backend, given_as),
        sglang_release=backend.sglang_release,
        notes=list(backend.notes),
    )
