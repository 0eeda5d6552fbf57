"""Makes a call unsupported, with the reason, where SGLang's own class cannot take it on this device."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kvconform.adapters.sglang.installation import Installation
from kvconform.contract.backend import StockOnly
from kvconform.contract.configs import DTYPE_NAMES
from kvconform.engine.errors import UnsupportedError

_ASCEND_WITH_FP8 = ("Ascend950", "Ascend910_95")
_IS_FNUZ = "sglang.kernels.ops.quantization.fp8_kernel:is_fp8_fnuz"
_FNUZ = "float8_e4m3fnuz"

PADDING_SLOTS = (0,)
"""SGLang's pools do not skip slot -1. Their PyTorch writes take it for the last slot, 0.5.19's MLA kernel writes
before the buffer, and the CUDA store asserts that no slot is negative."""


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


def uses_fnuz(sglang: Installation) -> bool:
    """Says whether SGLang's fp8 on this device is e4m3fnuz, as on an MI300."""
    return bool(sglang.on_rocm and sglang.has(_IS_FNUZ) and sglang.find(_IS_FNUZ)())


def kv_dtypes(sglang: Installation) -> tuple[str, ...]:
    """Gives the dtypes of SGLang's pools. No server builds one in e5m2fnuz.

    The stock pools also take e4m3fnuz on a CPU. A port's pool owes it only on a GPU whose fp8 it is.
    """
    if uses_fnuz(sglang):
        return (*DTYPE_NAMES, _FNUZ)
    return StockOnly((*DTYPE_NAMES, _FNUZ)) if sglang.device.type == "cpu" else DTYPE_NAMES


def packed_obstacle(sglang: Installation, fp8_dtype: str) -> str | None:
    """Why SGLang cannot write index keys or packed pages in this format, if so. The device decides their format."""
    if fp8_dtype != _FNUZ:
        return fp8_obstacle(sglang)
    return None if uses_fnuz(sglang) else f"SGLang writes index keys and packed pages in {_FNUZ} only on gfx942"


def fp8_obstacle(sglang: Installation) -> str | None:
    """Why SGLang cannot compute with e4m3fn and e5m2 on this device, if so."""
    if sglang.device.type == "npu":
        chip = torch.get_device_module(sglang.device).get_device_name()
        if not any(name in chip for name in _ASCEND_WITH_FP8):
            return f"the {chip} has no fp8 cast, and its write operators do not take the uint8 that SGLang passes"
    if uses_fnuz(sglang):
        return f"on this GPU SGLang's fp8 is {_FNUZ}, which has other bytes than e4m3fn and e5m2"
    return None


def limit_fp8(sglang: Installation, pool: Any, methods: Iterable[str]) -> None:
    """Refuses these calls if the device lacks e4m3fn and e5m2, and the pool or an argument has one of them."""

    def obstacle(*arguments: Any, **keywords: Any) -> str | None:
        dtypes = (getattr(each, "dtype", each) for each in tree_leaves((pool, arguments, keywords)))
        return reason if any(each is torch.float8_e4m3fn or each is torch.float8_e5m2 for each in dtypes) else None

    if reason := fp8_obstacle(sglang):
        limit(pool, methods, obstacle)
