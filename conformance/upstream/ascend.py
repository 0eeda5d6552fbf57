"""The known defects of SGLang's Ascend classes. They show on `sim-npu`, and none has been seen on a chip."""

from functools import partial
from typing import Any

from kvconform.conformance.upstream.defect import FIRST, LAST, Defect, Moment, with_arguments

_MHA, _MLA = ["pool.mha", "pool.swa"], ["pool.mla", "pool.mla_indexed"]
_OnAscend = partial(Defect, device="npu")


def _has_another_v(config: Any) -> bool:
    return any(each.v_head_dim not in (None, each.head_dim) for each in config.parts() or [config])


def _casts_a_whole_row(at: Moment) -> bool:
    if not (at.named("set_kv_buffer") and at.call.cache_v is None):
        return False
    return bool(at.call.cache_k.dtype != at.config.dtype or at.config.dtype.startswith("float8"))


def _pages_before_an_idle_end(at: Moment) -> int:
    """Counts the pages of a decode whose last request takes none."""
    takes = [length % at.config.page_size == 1 for length in at.call.seq_lens] if at.named("alloc_decode") else []
    return sum(takes) if takes and not takes[-1] else 0


def _empties_a_pool(at: Moment) -> bool:
    free = (at.state.get(f"{side}available_size") for side in ("", "full_", "swa_"))
    return _pages_before_an_idle_end(at) * at.config.page_size in free


DEFECTS = [
    _OnAscend(
        "ascend-decode-takes-the-last-page",
        "The Ascend decode looks up a page for each request, even one that needs none. So it indexes past the free "
        "list.",
        (FIRST, "0.5.18"),
        ["allocator.paged", "allocator.swa"],
        ["call.completes"],
        "a decode takes the last page of the free list, and its last request needs none",
        lambda at: _pages_before_an_idle_end(at) and (at.config.need_sort or _empties_a_pool(at)),
        is_certain=_empties_a_pool,
    ),
    _OnAscend(
        "ascend-mha-move",
        "The Ascend MHA pool does not set up the copy kernel that its `move_kv_cache` needs, so a move raises.",
        (FIRST, LAST),
        _MHA,
        ["call.completes"],
        "slots are moved",
        lambda at: at.named("move_kv_cache") and at.call.tgt_loc,
    ),
    _OnAscend(
        "ascend-mla-move",
        "The Ascend MLA pool inherits a `move_kv_cache` that needs `kv_buffer`, which it lacks.",
        (FIRST, LAST),
        _MLA,
        ["call.completes"],
        "slots are moved",
        lambda at: at.named("move_kv_cache") and at.call.tgt_loc,
    ),
    _OnAscend(
        "ascend-backup-of-another-v",
        "The Ascend MHA pool views V with K's head size in a CPU copy, so a V of another width is copied from and to "
        "the wrong slots.",
        (FIRST, LAST),
        _MHA,
        ["pool.stray-write", "pool.backup", "call.completes"],
        "a CPU copy is made or loaded, and V is not as wide as K",
        lambda at: at.named("get_cpu_copy", "load_cpu_copy") and _has_another_v(at.config),
    ),
    _OnAscend(
        "ascend-mla-views-are-bytes",
        "`get_kv_buffer` of an fp8 Ascend MLA pool gives `uint8`.",
        (FIRST, LAST),
        _MLA,
        ["pool.read", "pool.split-views"],
        "the views of an fp8 pool are read",
        lambda at: at.named("read", "views") and at.config.dtype.startswith("float8"),
    ),
    _OnAscend(
        "ascend-mla-write-in-parts",
        "The Ascend MLA pool inherits a `set_mla_kv_buffer` that needs `kv_buffer`, which it lacks.",
        (FIRST, "0.5.23"),
        _MLA,
        ["call.completes"],
        "`set_mla_kv_buffer` is called",
        lambda at: at.named("set_mla_kv_buffer"),
    ),
    _OnAscend(
        "ascend-mla-read-in-parts",
        "The Ascend MLA pool inherits a `get_mla_kv_buffer` that looks for the rope part in the latent buffer.",
        (FIRST, "0.5.23"),
        _MLA,
        ["call.completes", "pool.read"],
        "`get_mla_kv_buffer` is called",
        lambda at: at.named("get_mla_kv_buffer", "find_nans", "layer_waits"),
    ),
    _OnAscend(
        "ascend-mla-cast-without-v",
        "The Ascend MLA pool casts `cache_v` even if it is `None`, so a whole row of another dtype raises.",
        (FIRST, "0.5.20"),
        _MLA,
        ["call.completes"],
        "a whole row without `cache_v` is cast, or stored as bytes",
        _casts_a_whole_row,
    ),
    _OnAscend(
        "ascend-mla-layer-override",
        "`set_kv_buffer` of the Ascend MLA pool does not take the stock pool's `layer_id_override`.",
        ("0.5.19", LAST),
        _MLA,
        ["call.signature"],
        "a write has `layer_id_override`",
        lambda at: at.named("set_kv_buffer") and at.call.override,
        with_arguments(override=False),
    ),
    _OnAscend(
        "ascend-mla-host-backup",
        "The MLA host pool asks for `data_ptrs` before it looks at the I/O backend. The Ascend pool has none, so every "
        "backup raises.",
        ("0.5.18", "0.5.19"),
        ["pool.host_mla", "cache.tiered"],
        ["call.completes"],
        "MLA rows are copied to the host",
        lambda at: at.named("backup_from_device_all_layer", "insert", "evict") and at.config.kv_lora_rank,
    ),
]
