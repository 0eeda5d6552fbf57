"""Faults against the rules of the caches, the lifecycle and the tiers."""

from kvconform.faults.fault import Call, against, alone, configured, first, gives, near, skipped

_RADIX, _TIERED = "cache.radix", "cache.tiered"


def _unprotects(call: Call) -> None:
    if call[0].locks:
        call.subject._protected -= call[0].end - call[0].start


# fmt: off
FAULTS = [
    against("cache.match", _RADIX, "A match leaves out its last node.", _usable=gives(lambda count: max(count - 1, 0))),
    against("cache.insert", _RADIX, "An insert keeps the caller's duplicates.", _insert_over=skipped),
    against("cache.evict", _RADIX, "The newest leaf goes first.", new=configured(eviction_policy="mru")),
    against("cache.lock", _RADIX, "An unlock does nothing.", dec_lock_ref=skipped),
    against("cache.path", _RADIX, "A path has only its last node.",
        path_device_indices=lambda call: call()[call[0].start :]),
    near("/search/", against("cache.reset", _RADIX, "A reset forgets nothing.", reset=skipped)),
    against("cache.free-order", _RADIX, "An eviction frees page by page.",
        _free_node=lambda call: [*map(call.subject.token_to_kv_pool_allocator.free, call[0].pages.split(1))]),
    alone("cache.evicts-enough", _RADIX, "An eviction stops at half.",
        evict=lambda call: call(call[0]._replace(num_tokens=call[0].num_tokens // 2))),
    alone("cache.locked-stays", _RADIX, "A locked leaf can be evicted.",
        _is_candidate=lambda call: not call[0].children, _remove=first(_unprotects)),
    alone("cache.one-owner", _RADIX, "An eviction frees nothing.", _free_node=skipped),
    alone("cache.right-prefix", _RADIX, "All keys share one namespace.",
        _keys__view=gives(lambda key: key._replace(namespace=None))),
    alone("cache.sizes", _RADIX, "Locked slots count as evictable.",
        evictable_size=lambda call: call() + call.subject.protected_size()),
    against("storage.page-hash", "storage.page_hash", "A chain starts anew in each call.",
        hash_pages=lambda call: call(prior_hash=None)),
    against("storage.hash-to-int64", "storage.page_hash", "The number is unsigned.",
        hash_to_int64=gives(lambda number: number % (1 << 64))),

    against("lifecycle.admit", "lifecycle", "Admission gives no prefix.",
        admit=lambda call: call()[:0]),
    against("lifecycle.grow", "lifecycle", "A decode's slots come in reverse.",
        alloc_for_decode=gives(lambda slots: slots.flip(0))),
    against("lifecycle.share", "lifecycle", "A chunk is not shared.", maybe_cache_unfinished_req=skipped),
    against("lifecycle.slide", "lifecycle", "The window never slides.", free_swa_out_of_window_slots=skipped),
    against("lifecycle.make-room", "lifecycle", "Twice the room is made.",
        evict_from_tree_cache=lambda call: call(call[0], 2 * call[1])),
    against("lifecycle.release", "lifecycle", "A release always inserts.",
        release_kv_cache=lambda call: call(is_insert=True)),
    against("lifecycle.page-info", "lifecycle", "A partial page is not counted.",
        kv_to_page_num=lambda call: call[0] // call[1]),
    against("lifecycle.retraction", "lifecycle", "A restore writes nothing.",
        tree_cache__token_to_kv_pool_allocator__load_cpu_copy=skipped),
    against("lifecycle.reads-back", "lifecycle", "The pool under the stack stores nothing.",
        tree_cache__token_to_kv_pool_allocator___kvcache__set_kv_buffer=skipped),
    alone("lifecycle.locked-prefix", "lifecycle", "A request's lock is never dropped.",
        tree_cache__dec_lock_ref=skipped),
]
# fmt: on
