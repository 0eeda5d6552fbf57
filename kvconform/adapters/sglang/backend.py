"""Finds the class behind each component, and makes a backend of them."""

import inspect
import pkgutil
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kvconform.adapters import sglang as families
from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part
from kvconform.adapters.sglang.releases import nearest_profile, profile_of, version_warnings
from kvconform.adapters.sglang.signatures import misfits
from kvconform.contract import Backend, BackendUnavailableError

_ASCEND_CLASS = "SGLang's Ascend class"
_STAND_INS = "stand-ins ran in place of the vendor's kernels (torch_npu and sgl_kernel_npu), which were not tested"


def sglang_backend(device: torch.device) -> Backend:
    sglang = Installation(device)
    backend = Backend(
        name="sglang",
        factories={},
        device=device,
        mode="interpreted" if sglang.interpreted else "hardware",
        profile=nearest_profile(sglang.version),
        warnings=[*version_warnings(sglang.version), *_platform_warnings(sglang), *[_STAND_INS] * sglang.simulated],
        other_code="SGLang",
        adopt=partial(_adopt, sglang),
        forkable=device.type == "cpu" or sglang.simulated,
    )
    for component, part in _parts().items():
        if obstacle := part.obstacle(sglang) or (None if sglang.has(part.stock) else f"there is no {part.stock}"):
            backend = replace(backend, implementations={**backend.implementations, component: f"none: {obstacle}"})
        else:
            backend = _adopt(sglang, backend, component, *_choose(sglang, part))
    if not backend.factories:
        raise BackendUnavailableError(f"SGLang {sglang.version} has none of the classes that the adapter knows")
    return backend


def _parts() -> dict[str, Part]:
    modules = (pkgutil.resolve_name(each.name) for each in pkgutil.walk_packages(families.__path__, f"{__package__}."))
    return dict(sorted(item for module in modules for item in getattr(module, "PARTS", {}).items()))


def _choose(sglang: Installation, part: Part) -> tuple[Any, str]:
    """The class that a server would use, and where it comes from."""
    stock = sglang.find(part.stock)
    if part.hook and (cls := sglang.handed_over(part.hook)) not in (None, stock):
        return cls, f"from the platform {type(sglang.platform).__name__}"
    if part.ascend and sglang.device.type == "npu":
        return sglang.find(part.ascend), _ASCEND_CLASS
    return stock, "stock" if _name(stock).startswith("sglang.") else "put in by a plug-in"


def _adopt(sglang: Installation, backend: Backend, component: str, cls: Any, origin: str = "from --impl") -> Backend:
    """`backend`, with `cls` behind this component. It is built as SGLang builds its own class."""
    if (part := _parts().get(component)) is None:
        raise ValueError(f"SGLang has no class for {component}")
    if patched := _patched_members(sglang, cls):
        origin += f", but a plug-in patches {', '.join(patched)}"
    described = f"{_name(cls)} ({'; '.join(filter(None, [origin, part.caveat]))})"
    backend = replace(
        backend,
        factories={**backend.factories, component: partial(part.build, sglang, cls)},
        implementations={**backend.implementations, component: described},
        left_out={*backend.left_out, *((component, operation) for operation in part.left_out(sglang))},
    )
    if origin != "stock":
        backend = replace(backend, index_dtype=None)  # A port has no way to declare its width to SGLang.
        if origin != _ASCEND_CLASS:
            backend = replace(backend, own_classes={*backend.own_classes, component})
        if not part.obstacle(sglang) and sglang.has(part.stock):
            backend = replace(backend, warnings=[*backend.warnings, *misfits(cls, sglang.find(part.stock))])
    return replace(backend, profile=profile_of(sglang.version, cls)) if part.hook == "paged" else backend


def _name(tested: Any) -> str:
    """Of a class, a function or a module."""
    return tested.__name__ if inspect.ismodule(tested) else f"{tested.__module__}.{tested.__qualname__}"


def _patched_members(sglang: Installation, cls: Any) -> list[str]:
    members = []
    for target in sglang.hooked:
        owner, _, member = target.rpartition(".")
        if pkgutil.resolve_name(owner) in getattr(cls, "__mro__", [cls]) or (
            not isinstance(cls, type) and pkgutil.resolve_name(target) is cls
        ):
            members.append(member)
    return members


def _platform_warnings(sglang: Installation) -> list[str]:
    platform, device = sglang.platform, sglang.device
    if platform is not None and platform.is_out_of_tree() and platform.device_type != device.type:
        name, wanted = type(platform).__name__, platform.device_type
        return [f"the platform {name} is for {wanted}, and this run is on {device}: pass --device {wanted}"]
    return []
