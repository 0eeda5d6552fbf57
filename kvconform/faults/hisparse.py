"""Faults of a HiSparse allocator that show only through the pool that it was given."""

from typing import Any

from kvconform.faults.fault import Call, against, kind, near, then


def _pool(allocator: Any) -> Any:
    pool = allocator.get_kvcache()
    return getattr(pool, "c4_kv_pool", pool)


def _registers_a_copy(_: Call, allocator: Any) -> None:
    if pool := _pool(allocator):
        pool.register_mapping(allocator.full_to_hisparse_device_index_mapping.clone())


def _leaves_the_old_tensor(call: Call, _: None) -> None:
    """To the pool, that is the same as a `clear` that makes a new mapping tensor."""
    _registers_a_copy(call, call.subject)


def _gives_only_the_device_pool(call: Call) -> Any:
    whole = call.kwargs.get("kvcache")
    allocator = call(kvcache=whole and whole.c4_kv_pool)
    allocator.get_kvcache = lambda: whole
    return allocator


# fmt: off
FAULTS = [
    near("joined", against("hisparse.joined", "allocator.hisparse", "The pool gets a copy of the mapping.",
        new=then(_registers_a_copy))),
    near("joined", kind("clear-parts-pool-from-mapping", "allocator.hisparse_dsv4",
        "After `clear`, the pool has another mapping tensor than the allocator.", clear=then(_leaves_the_old_tensor))),
    near("joined", kind("window-mapping-not-registered", "allocator.hisparse_dsv4",
        "Only the ratio-4 pool is given its mapping.", new=_gives_only_the_device_pool)),
]
# fmt: on
