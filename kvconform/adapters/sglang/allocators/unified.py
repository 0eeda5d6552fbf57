"""SGLang's unified allocator, over its real buffer and pools, since those move the pages."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from kvconform.adapters.sglang.allocators import with_full_segments
from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, hollow, not_on_ascend
from kvconform.contract.allocators.unified import UnifiedSwaConfig

_WINDOW_PART = "mem_cache.unified_cache.components.swa_component:SWAComponent"


def unified(sglang: Installation, cls: Any, config: UnifiedSwaConfig, kvcache: Any = None) -> Any:
    """`kvcache` plays no part: the buffer is the pool."""
    step = 1 + config.layer_bytes % 2  # K and V have one size. So an odd size is doubled, and every other byte counts.
    layer_bytes = config.layer_bytes * step
    pools, device = sglang.find("mem_cache.unified_memory_pool"), sglang.device.type
    side = partial(pools.MHASubPoolSpec, head_num=1, head_dim=layer_bytes // 2, store_dtype=torch.uint8)
    total_bytes = (config.size * config.full_layers + config.size_swa * config.swa_layers) * layer_bytes
    buffer = pools.UnifiedKVPool(
        total_bytes=total_bytes,
        sub_pool_specs=[
            side(name="full", layer_num=config.full_layers, grow_direction="down"),
            side(name="swa", layer_num=config.swa_layers, grow_direction="up"),
        ],
        device=device,
        enable_memory_saver=False,
        page_size=config.page_size,
    )
    layers = list(range(config.full_layers + config.swa_layers))
    allocator = cls(
        unified_buffer=buffer,
        kvcache=pools.UnifiedSWAKVPool(
            unified_buffer=buffer,
            full_attention_layer_ids=layers[: config.full_layers],
            swa_attention_layer_ids=layers[config.full_layers :],
            page_size=config.page_size,
        ),
        device=device,
        full_max_total_num_tokens=config.size,
        swa_max_total_num_tokens=config.size_swa,
        page_size=config.page_size,
        need_sort=config.need_sort,
        lazy_compaction=config.lazy_compaction,
    )
    allocator.buffer = buffer._raw[:total_bytes:step]
    # In SGLang this step belongs to the tree's window part.
    window_part = sglang.find(_WINDOW_PART)
    tree = SimpleNamespace(page_size=config.page_size)
    allocator.transfer_swa_pages = partial(hollow(window_part, tree_core=tree)._transfer_swa_pages, allocator)
    return with_full_segments(allocator)


def _obstacle(sglang: Installation) -> str | None:
    """It moved out of its module in 0.5.20, when its geometry changed. Before 0.5.19 no tree can move its pages."""
    if sglang.has("mem_cache.multi_ended_allocator") and sglang.has(f"{_WINDOW_PART}._transfer_swa_pages"):
        return not_on_ascend(sglang)
    return "the contract has the unified allocator of 0.5.19, and this release's is another design"


PARTS = {
    UnifiedSwaConfig.component: Part(
        "mem_cache.multi_ended_allocator:UnifiedSWATokenToKVPoolAllocator",
        unified,
        obstacle=_obstacle,
    )
}
