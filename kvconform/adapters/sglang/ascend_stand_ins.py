"""Puts stand-ins in the place of the vendor's packages that SGLang imports on Ascend, for a simulated NPU only."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

from kvconform.adapters.sglang import ascend_kernels as kernels
from kvconform.devices import simulation
from kvconform.devices.memory import put
from kvconform.engine.errors import UnsupportedError

_PACKAGES = ("acl", "custom_ops", "sgl_kernel_npu", "torch_npu", "torchair")
_SOC_910B = 220
"""torch_npu's number for an Ascend 910B1."""
_ARCHITECTURE_910B = 2201
"""CANN's number for that chip's architecture. It is the only fact that SGLang asks of `acl`."""


def install() -> None:
    """Call it before SGLang is imported. The stand-ins hide the real packages, which need a chip."""
    torch_npu = sys.modules["torch_npu"]
    if "__path__" in vars(torch_npu):
        return
    scatter = partial(_scatter, torch_npu.npu_scatter_nd_update_)
    reshape_and_cache = partial(_reshape_and_cache, torch_npu._npu_reshape_and_cache)
    vars(torch_npu).update(npu_scatter_nd_update_=scatter, _npu_reshape_and_cache=reshape_and_cache, __path__=[])
    vars(torch_npu.npu).update(
        __path__=[],
        _lazy_call=lambda function: function(),
        config=SimpleNamespace(),
        set_compile_mode=lambda jit_compile: None,
    )
    sys.modules["torch_npu.npu"] = torch_npu.npu
    to_device, to_host = (partial(kernels.transfer_kv, direction=each) for each in kernels.TransferDirection)
    modules: dict[str, dict[str, Any]] = {
        "acl": {"rt": SimpleNamespace(get_device_info=lambda device, attribute: (_ARCHITECTURE_910B, 0))},
        "torchair": {"get_npu_backend": lambda compiler_config: "eager"},
        "torchair.configs.compiler_config": {"CompilerConfig": SimpleNamespace},
        "torch_npu.dynamo.trace_rule": {"torch_non_c_binding_in_graph_functions_npu": {}},
        "torch_npu.npu._backends": {"get_soc_version": lambda: _SOC_910B},
        # SGLang 0.5.19 imports these two modules, and 1.0.1 the two after them.
        "sgl_kernel_npu.mem_cache.allocator": {"alloc_extend_kernel": kernels.AllocExtendKernel()},
        "sgl_kernel_npu.kvcacheio": {
            "TransferDirection": kernels.TransferDirection,
            "transfer_kv_dim_exchange": kernels.transfer_kv,
        },
        "sgl_kernel_npu.operators.mem_cache": {
            "alloc_extend_indices": kernels.alloc_extend_indices,
            "reshape_and_cache": reshape_and_cache,
            "scatter_nd_update_": lambda target, indices, updates, impl="auto": scatter(target, indices, updates),
            "transfer_kv_all_layer_kv_split_lf_pf": to_host,
            "transfer_kv_per_layer_kv_split_pf_lf": to_device,
        },
        "sgl_kernel_npu.operators.mem_cache.memfabric.host_memory": {
            "register_acl_host_memory": lambda block: put(block, "pinned")
        },
    }
    sys.meta_path.insert(0, _Packages(modules))


def _scatter(operator: Callable[..., Tensor], target: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """CANN's `aclnnScatterNdUpdate` returns at once for an empty batch, although its page does not say so."""
    return operator(target, indices, updates) if indices.numel() or updates.numel() else target


def _reshape_and_cache(
    operator: Callable[..., None],
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_indices: Tensor,
) -> None:
    """torch_npu makes each input of this operator contiguous, in `ParamSetter::Input`."""
    if not slot_indices.numel():
        raise UnsupportedError("the vendor does not say what `_npu_reshape_and_cache` does with an empty batch")
    operator(key.contiguous(), value.contiguous(), key_cache, value_cache, slot_indices.contiguous())


class _Packages(MetaPathFinder, Loader):
    """Makes every module of the vendor's packages. SGLang imports many kernels that its memory layer never calls."""

    def __init__(self, modules: dict[str, dict[str, Any]]) -> None:
        self._modules, self._simulation = modules, simulation()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        stands_in = simulation() is self._simulation and name.partition(".")[0] in _PACKAGES
        return ModuleSpec(name, self, is_package=True) if stands_in else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._modules.get(module.__name__, {}), __getattr__=partial(_absent, module.__name__))


def _absent(module: str, name: str) -> Callable[..., None]:
    """Gives a kernel that can be imported, and makes any case that calls it unsupported."""
    if name.startswith("_"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    def refuse(*_: object, **__: object) -> None:
        raise UnsupportedError(f"the simulated NPU has no stand-in for {module}.{name}")

    return refuse
