"""The Ascend classes as backends: on an NPU with torch_npu's operators, on a CPU with stand-ins for them."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch

from kvconform.contract import Backend, BackendUnavailableError
from kvconform.optimized.caches.radix import RadixCache
from kvconform.optimized.kernels import npu
from kvconform.optimized.kernels.npu.stand_ins import StandIns
from kvconform.optimized.lifecycle import Lifecycle
from kvconform.optimized.mla_indexed.pool import MlaIndexedPool
from kvconform.optimized.npu.allocators import AscendPagedAllocator, AscendSwaAllocator
from kvconform.optimized.npu.pools import AscendMhaPool, AscendMlaPool
from kvconform.optimized.pools.host import HostPool
from kvconform.optimized.pools.req_to_token import ReqToTokenPool
from kvconform.optimized.pools.swa import SwaPool
from kvconform.optimized.promises import NEVER_WAITS

_ON_KERNELS: dict[str, Callable[..., Any]] = {
    "allocator.paged": AscendPagedAllocator,
    "allocator.swa": AscendSwaAllocator,
    "pool.req_to_token": ReqToTokenPool,
    "pool.mla": AscendMlaPool,
    "pool.mla_indexed": MlaIndexedPool,
    "pool.swa": SwaPool,
    "pool.host_mha": HostPool,
    "pool.host_mla": HostPool,
    "cache.radix": RadixCache,
    "lifecycle": Lifecycle,
}
"""A compound component gets its parts from the backend, and so has Ascend's slots and layouts."""


def open_npu() -> npu.Operators:
    """Imports torch_npu, which registers the device with torch. Raises BackendUnavailableError if there is no NPU."""
    try:
        torch_npu = importlib.import_module("torch_npu")
        available = torch_npu.npu.is_available()
    except Exception as error:  # It installs without Ascend's runtime, and then fails in more than one way.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise BackendUnavailableError(f"there is no NPU here: torch_npu does not load ({cause})") from error
    if not available:
        raise BackendUnavailableError("there is no NPU here: torch_npu finds no device")
    return cast(npu.Operators, torch_npu)


def npu_backend(device: torch.device, fia: bool = False) -> Backend:
    """The FIA form changes the MHA pool alone, so that backend has no other component."""
    if device.type not in ("npu", "cpu"):
        raise BackendUnavailableError(f"the Ascend classes run on npu, or emulated on cpu, but not on {device}")
    stand_ins = StandIns() if device.type == "cpu" else None
    operators = stand_ins or open_npu()
    factories = {"pool.mha": partial(AscendMhaPool, operators=operators, device=device, fia=fia)}
    if not fia:
        kernels = npu.kernels(operators)
        factories |= {name: partial(cls, kernels=kernels, device=device) for name, cls in _ON_KERNELS.items()}
    return Backend(
        name="npu-fia" if fia else "npu",
        factories=factories,
        device=device,
        mode="emulated" if stand_ins else "hardware",
        index_dtype=torch.int32,
        strided_indices=True,
        checks_calls=True,
        profile="sglang-0.5.19-ascend",
        follows_options=True,
        never_waits=NEVER_WAITS,
        launches=stand_ins.calls.copy if stand_ins else dict,
    )
