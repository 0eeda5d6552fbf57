"""SGLang's HiSparse allocators."""

from typing import Any

import torch

from kvconform.adapters.sglang.allocators import PARTS as PLAIN
from kvconform.adapters.sglang.allocators import SEGMENTS, arguments, swa, window_left_out, with_full_segments
from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, hollow, not_on_ascend
from kvconform.contract import SwaConfig
from kvconform.contract.allocators.hisparse import HiSparseConfig, HiSparseDsv4Config

_RATIO = 4


def dsa(sglang: Installation, cls: Any, config: HiSparseConfig, kvcache: Any = None) -> Any:
    if kvcache is None:
        kvcache = hollow(sglang.find("mem_cache.hisparse_memory_pool:HiSparseDSATokenToKVPool"))
    return cls(
        config.size,
        page_size=config.page_size,
        host_to_device_ratio=config.host_to_device_ratio,
        **arguments(sglang, config, kvcache),
    )


def dsv4(sglang: Installation, cls: Any, config: HiSparseDsv4Config, kvcache: Any = None) -> Any:
    if kvcache is None:
        device_pool = hollow(
            sglang.find("mem_cache.deepseek_v4_memory_pool:HiSparseC4DevicePool"),
            size=config.size_hisparse,
            page_size=config.page_size // _RATIO,
            compress_ratio=_RATIO,
            dtype=torch.uint8,
            device=sglang.device.type,
        )
        kvcache = hollow(
            sglang.find("mem_cache.deepseek_v4_memory_pool:DeepSeekV4TokenToKVPool"),
            c4_kv_pool=device_pool,
            c4_logical_size=config.size // _RATIO,
        )
    logical = swa(sglang, sglang.find(PLAIN[SwaConfig.component].stock), config, kvcache)
    allocator = with_full_segments(cls(logical))
    # SGLang's callers reach these on the logical side.
    for name in ("set_full_to_swa_mapping", "clear_full_to_swa_mapping"):
        if hasattr(logical, name) and not hasattr(allocator, name):
            setattr(allocator, name, getattr(logical, name))
    return allocator


PARTS = {
    HiSparseConfig.component: Part(
        "mem_cache.allocator.hisparse:HiSparseTokenToKVPoolAllocator", dsa, obstacle=not_on_ascend, members=SEGMENTS
    ),
    HiSparseDsv4Config.component: Part(
        "mem_cache.allocator.hisparse:DeepSeekV4HiSparseTokenToKVPoolAllocator",
        dsv4,
        obstacle=not_on_ascend,
        members=(*SEGMENTS, "free_compressed", "alloc_extend_swa_tail"),
        left_out=window_left_out,
    ),
}
