"""SGLang's token, paged, SWA and Mamba allocators."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, hollow, real
from kvconform.contract import PagedConfig, SwaConfig, TokenConfig
from kvconform.contract.allocators import Segment
from kvconform.contract.allocators.mamba import MambaConfig
from kvconform.contract.configs import AllocatorConfig

SEGMENTS = ("free_segment", "free_segments")
_SWA = "mem_cache.allocator.swa:SWATokenToKVPoolAllocator"
_MAMBA = "mem_cache.allocator.mamba:MambaSlotAllocator"


def arguments(sglang: Installation, config: AllocatorConfig, kvcache: Any) -> dict[str, Any]:
    """The keywords that all of SGLang's allocators take."""
    dtype = getattr(kvcache, "dtype", torch.bfloat16)
    return {"dtype": dtype, "device": sglang.device.type, "kvcache": real(kvcache), "need_sort": config.need_sort}


def with_full_segments(allocator: Any) -> Any:
    """`free_full_segments` came with 0.5.20. Before, it is the allocator's own `free_segments` over `free_full`."""

    def free_full_segments(segments: Iterable[Segment]) -> None:
        full_side = SimpleNamespace(
            page_size=allocator.page_size, free_segment=lambda slots, start_pos: allocator.free_full(slots)
        )
        type(allocator).free_segments(full_side, segments)

    if not hasattr(allocator, "free_full_segments"):
        allocator.free_full_segments = free_full_segments
    return allocator


def window_left_out(sglang: Installation) -> list[str]:
    """The calls that the stock SWA allocator lacks. The HiSparse one hands them on to it."""
    stock = sglang.find(_SWA) if sglang.has(_SWA) else None
    lacking = [name for name in ("free_full", "clear_full_to_swa_mapping") if not hasattr(stock, name)]
    return lacking + ["free_full_segments"] * ("free_full" in lacking)


def token(sglang: Installation, cls: Any, config: TokenConfig, kvcache: Any = None) -> Any:
    return cls(config.size, **arguments(sglang, config, kvcache))


def paged(sglang: Installation, cls: Any, config: PagedConfig, kvcache: Any = None) -> Any:
    return cls(config.size, page_size=config.page_size, **arguments(sglang, config, kvcache))


def swa(sglang: Installation, cls: Any, config: SwaConfig, kvcache: Any = None) -> Any:
    kvcache = hollow(sglang.find("mem_cache.swa_memory_pool:SWAKVPool")) if kvcache is None else kvcache
    allocator = cls(config.size, config.size_swa, page_size=config.page_size, **arguments(sglang, config, kvcache))
    return with_full_segments(allocator)


def mamba(sglang: Installation, cls: Any, config: MambaConfig) -> Any:
    return cls(size=config.size, device=sglang.device.type)


def _unobserved(sglang: Installation) -> list[str]:
    return [name for name in ["schedulable_available_size"] if not hasattr(sglang.find(_MAMBA), name)]


PARTS = {
    MambaConfig.component: Part(_MAMBA, mamba, unobserved=_unobserved),
    TokenConfig.component: Part("mem_cache.allocator:TokenToKVPoolAllocator", token, members=SEGMENTS),
    PagedConfig.component: Part(
        "mem_cache.allocator:PagedTokenToKVPoolAllocator",
        paged,
        hook="paged",
        members=SEGMENTS,
        ascend="hardware_backend.npu.allocator_npu:NPUPagedTokenToKVPoolAllocator",
    ),
    SwaConfig.component: Part(_SWA, swa, members=(*SEGMENTS, "free_swa_segment"), left_out=window_left_out),
}
