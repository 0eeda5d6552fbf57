"""Makes a call unsupported, with the reason, where SGLang's own class cannot take it on this device."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kvconform.adapters.sglang.installation import Installation
from kvconform.engine.errors import UnsupportedError

_ASCEND_WITH_FP8 = ("Ascend950", "Ascend910_95")


def is_sglangs(subject: Any, method: str) -> bool:
    """Whether SGLang's own code is behind this method. A port's method need not have SGLang's limits."""
    names = getattr(getattr(type(subject), method, None), "__globals__", {})
    return bool(names.get("__name__", "").startswith("sglang."))


def limit(subject: Any, methods: Iterable[str], obstacle: Callable[..., str | None]) -> None:
    """`obstacle` gets the arguments of each call of these methods, and says why SGLang cannot take them, if so."""

    def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if reason := obstacle(*arguments, **keywords):
                raise UnsupportedError(reason)
            return method(*arguments, **keywords)

        return call

    for name in methods:
        if is_sglangs(subject, name):
            setattr(subject, name, guarded(getattr(subject, name)))


def refuse(subject: Any, methods: Iterable[str], reason: str | None) -> None:
    """If there is a reason, every call of these methods is unsupported."""
    if reason:
        limit(subject, methods, lambda *_, **__: reason)


def fp8_obstacle(sglang: Installation) -> str | None:
    """Why SGLang cannot compute with the contract's two fp8 formats on this device, if so."""
    if sglang.device.type == "npu":
        chip = torch.get_device_module(sglang.device).get_device_name()
        if not any(name in chip for name in _ASCEND_WITH_FP8):
            return f"the {chip} has no fp8 cast, and its write operators do not take the uint8 that SGLang passes"
    if sglang.on_rocm and sglang.find("sglang.kernels.ops.quantization.fp8_kernel:is_fp8_fnuz")():
        return "on this GPU SGLang's fp8 is float8_e4m3fnuz, which has other bytes than the contract's formats"
    return None


def limit_fp8(sglang: Installation, pool: Any, methods: Iterable[str]) -> None:
    """Refuses these calls if the device lacks fp8, and the pool or an argument has it."""

    def obstacle(*arguments: Any, **keywords: Any) -> str | None:
        dtypes = (getattr(each, "dtype", each) for each in tree_leaves((pool, arguments, keywords)))
        return reason if any(each is torch.float8_e4m3fn or each is torch.float8_e5m2 for each in dtypes) else None

    if reason := fp8_obstacle(sglang):
        limit(pool, methods, obstacle)
