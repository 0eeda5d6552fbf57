"""Finds the class behind each component, and makes a backend of them."""

import inspect
import pkgutil
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kvconform.adapters import sglang as families
from kvconform.adapters.sglang.caches import core_notes, policies
from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.limits import PADDING_SLOTS, kv_dtypes
from kvconform.adapters.sglang.part import Part
from kvconform.adapters.sglang.releases import check_age, with_allocator, with_found_options
from kvconform.adapters.sglang.signatures import misfits
from kvconform.contract import Backend, BackendUnavailableError, RadixConfig

_ASCEND_CLASS = "SGLang's Ascend class"
_STAND_INS = "stand-ins ran in place of the vendor's kernels (torch_npu and sgl_kernel_npu), which were not tested"


def sglang_backend(device: torch.device) -> Backend:
    return backend_of(Installation(device))


def backend_of(sglang: Installation) -> Backend:
    check_age(sglang.version)
    device, present, absent = sglang.device, {}, {}
    for component, part in parts().items():
        if not sglang.has(name := part.name_in(sglang)):
            absent[component] = f"none: {part.obstacle(sglang) or f'there is no {name}'}"
        elif obstacle := part.obstacle(sglang):
            absent[component] = f"none: {obstacle}"
        else:
            present[component] = part
    if not present:
        raise BackendUnavailableError(f"SGLang {sglang.version} has none of the classes that the adapter knows")
    stock = Backend(
        name="sglang",
        factories={
            component: partial(part.build, sglang, sglang.find(part.name_in(sglang)))
            for component, part in present.items()
        },
        device=device,
        mode="interpreted" if sglang.interpreted else "hardware",
        dtypes=kv_dtypes(sglang),
        padding_slots=PADDING_SLOTS,
        warnings=[*_platform_warnings(sglang), *[_STAND_INS] * sglang.simulated],
        other_code="SGLang",
        eviction_policies=policies(sglang),
        implementations=absent,
        adopt=partial(_adopt, sglang),
        forkable=device.type == "cpu" or sglang.simulated,
    )
    declared = {name: value for part in present.values() for name, value in part.declares(sglang).items()}
    backend = with_found_options(sglang, replace(stock, **declared))
    unobserved = [name for part in present.values() for name in part.unobserved(sglang)]
    notes = [f"this SGLang has no {name}, so that is not compared" for name in unobserved]
    if RadixConfig.component in present:
        notes += core_notes(backend)
    backend = replace(backend, unobserved=unobserved, notes=[*backend.notes, *notes])
    for component, part in present.items():
        backend = _adopt(sglang, backend, component, *_choose(sglang, part))
    return replace(backend, implementations=dict(sorted(backend.implementations.items())))


def parts() -> dict[str, Part]:
    modules = (pkgutil.resolve_name(each.name) for each in pkgutil.walk_packages(families.__path__, f"{__package__}."))
    return dict(sorted(item for module in modules for item in getattr(module, "PARTS", {}).items()))


def _choose(sglang: Installation, part: Part) -> tuple[Any, str]:
    """The class that a server would use, and where it comes from."""
    stock = sglang.find(part.name_in(sglang))
    if part.hook and (cls := sglang.handed_over(part.hook)) not in (None, stock):
        return cls, f"from the platform {type(sglang.platform).__name__}"
    if part.ascend and sglang.device.type == "npu":
        return sglang.find(part.ascend), _ASCEND_CLASS
    return stock, "stock" if _name(stock).startswith("sglang.") else "put in by a plug-in"


def _adopt(sglang: Installation, backend: Backend, component: str, cls: Any, origin: str = "from --impl") -> Backend:
    """`backend`, with `cls` behind this component. It is built as SGLang builds its own class."""
    if (part := parts().get(component)) is None:
        raise ValueError(f"SGLang has no class for {component}")
    if patched := _patched_members(sglang, cls):
        origin += f", but a plug-in patches {', '.join(patched)}"
    described = f"{_name(cls)} ({'; '.join(filter(None, [origin, part.caveat(sglang)]))})"
    backend = replace(
        backend,
        factories={**backend.factories, component: partial(part.build, sglang, cls)},
        implementations={**backend.implementations, component: described},
        left_out={*backend.left_out, *((component, operation) for operation in part.lacking(sglang))},
    )
    if origin != "stock":
        backend = replace(backend, index_dtype=None)  # A port has no way to declare its width to SGLang.
        if origin != _ASCEND_CLASS:
            backend = replace(backend, own_classes={*backend.own_classes, component})
        if not part.obstacle(sglang) and sglang.has(name := part.name_in(sglang)):
            backend = replace(backend, warnings=[*backend.warnings, *misfits(cls, sglang.find(name))])
    return replace(backend, profile=with_allocator(backend.profile, cls)) if part.hook == "paged" else backend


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
