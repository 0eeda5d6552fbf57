"""A request from admission to release, as functions with SGLang's names."""

from collections.abc import Callable
from typing import Any

from kvconform.contract.caches.requests import Req
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.reference.caches.rows import free_kv_row_segments, free_swa_out_of_window_slots, page_align_floor
from kvconform.reference.lifecycle.allocation import (
    MAMBA_STATE_PER_REQ_NO_CACHE,
    MAMBA_STATE_PER_REQ_PREFIX_CACHE,
    MAMBA_STATE_PER_REQ_PREFIX_CACHE_LAZY,
    admit,
    alloc_for_decode,
    alloc_for_extend,
    alloc_for_spec_decode,
    available_and_evictable_str,
    check_decode_mem,
    evict_from_tree_cache,
)
from kvconform.reference.lifecycle.release import (
    kv_to_page_indices,
    kv_to_page_num,
    maybe_cache_unfinished_req,
    release_kv_cache,
)
from kvconform.reference.lifecycle.retraction import retraction_backup, retraction_discard, retraction_restore
from kvconform.reference.lifecycle.tracking import track_decode, track_extend

__all__ = [
    "MAMBA_STATE_PER_REQ_NO_CACHE",
    "MAMBA_STATE_PER_REQ_PREFIX_CACHE",
    "MAMBA_STATE_PER_REQ_PREFIX_CACHE_LAZY",
    "Lifecycle",
    "admit",
    "alloc_for_decode",
    "alloc_for_extend",
    "alloc_for_spec_decode",
    "available_and_evictable_str",
    "check_decode_mem",
    "evict_from_tree_cache",
    "free_kv_row_segments",
    "free_swa_out_of_window_slots",
    "kv_to_page_indices",
    "kv_to_page_num",
    "maybe_cache_unfinished_req",
    "page_align_floor",
    "release_kv_cache",
    "retraction_backup",
    "retraction_discard",
    "retraction_restore",
    "track_decode",
    "track_extend",
]


class Lifecycle:
    """A cache with its allocator, request table and KV pool, and the lifecycle's functions as its methods."""

    def __init__(self, config: LifecycleConfig, create: Callable[..., Any], kvcache: Any = None) -> None:
        if kvcache is None and not config.unified:
            kvcache = create(config.pool())
        allocator, table = create(config.allocator(), kvcache=kvcache), create(config.table())
        self.tree_cache = create(config.prefix_cache(), token_to_kv_pool_allocator=allocator, req_to_token_pool=table)

    new_request = Req
    admit = staticmethod(admit)
    alloc_for_extend = staticmethod(alloc_for_extend)
    alloc_for_decode = staticmethod(alloc_for_decode)
    alloc_for_spec_decode = staticmethod(alloc_for_spec_decode)
    check_decode_mem = staticmethod(check_decode_mem)
    evict_from_tree_cache = staticmethod(evict_from_tree_cache)
    available_and_evictable_str = staticmethod(available_and_evictable_str)
    kv_to_page_indices = staticmethod(kv_to_page_indices)
    kv_to_page_num = staticmethod(kv_to_page_num)
    maybe_cache_unfinished_req = staticmethod(maybe_cache_unfinished_req)
    release_kv_cache = staticmethod(release_kv_cache)
    free_kv_row_segments = staticmethod(free_kv_row_segments)
    free_swa_out_of_window_slots = staticmethod(free_swa_out_of_window_slots)
    page_align_floor = staticmethod(page_align_floor)
    retraction_backup = staticmethod(retraction_backup)
    retraction_restore = staticmethod(retraction_restore)
    retraction_discard = staticmethod(retraction_discard)
    track_extend = staticmethod(track_extend)
    track_decode = staticmethod(track_decode)


CLASSES = {"lifecycle": Lifecycle}
