"""The Ascend classes as backends: on an NPU with torch_npu's operators, on a CPU with stand-ins for them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kvconform.contract import Backend
from kvconform.optimized.caches.radix import RadixCache
from kvconform.optimized.kernels import npu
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


def npu_backend(device: torch.device, operators: npu.Operators, fia: bool = False) -> Backend:
    """The FIA form changes the MHA pool alone, so that backend has no other component."""
    factories = {"pool.mha": partial(AscendMhaPool, operators=operators, device=device, fia=fia)}
    if not fia:
        kernels = npu.kernels(operators)
        factories |= {name: partial(cls, kernels=kernels, device=device) for name, cls in _ON_KERNELS.items()}
    return Backend(
        name="npu-fia" if fia else "npu",
        factories=factories,
        device=device,
        mode="hardware",
        index_dtype=torch.int32,
        strided_indices=True,
        checks_calls=True,
        profile="sglang-0.5.19-ascend",
        follows_options=True,
        never_waits=NEVER_WAITS,
    )
