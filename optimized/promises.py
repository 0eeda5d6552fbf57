"""The calls that never wait for the device, by their names in a trace. The conformance run holds them to that."""

from kvconform.contract.lifecycle.speculative import SpeculativeIndices

_ALLOCATE = ("alloc", "alloc_extend", "alloc_decode", "alloc_extend_swa_tail", "alloc_logical_only", "clear")
_FREE_SEGMENTS = ("free_segment", "free_segments")
_MAP = ("translate_loc_from_full_to_swa", "set_full_to_swa_mapping", "clear_full_to_swa_mapping")
_HISPARSE = (*_ALLOCATE, "get_last_loc_compressed", "get_last_loc_hisparse_device")
_ROWS = ("set_kv_buffer", "set_mla_kv_buffer", "get_mla_kv_buffer", "move_kv_cache")
_TABLE = ("alloc", "alloc_rows", "write", "write_at", "get_last_loc")
_TREE = ("match_prefix", "inc_lock_ref", "dec_lock_ref", "insert", "evict", "evict_for_alloc")

NEVER_WAITS = {
    "allocator.token": (*_ALLOCATE, *_FREE_SEGMENTS, "free", "free_group_end"),
    "allocator.paged": (*_ALLOCATE, *_FREE_SEGMENTS),
    "allocator.swa": (*_ALLOCATE, *_MAP),
    "allocator.hisparse": _HISPARSE,
    "allocator.hisparse_dsv4": (*_HISPARSE, *_MAP),
    "allocator.unified_swa": (*_ALLOCATE, *_MAP, "translate_kv_loc", "flush_opportunistic"),
    "allocator.mamba": ("alloc", "free", "alloc_group_begin", "alloc_group_end"),
    "pool.req_to_token": _TABLE,
    "pool.hybrid_req_to_token": _TABLE,
    "pool.decode_req_to_token": ("alloc", "write", "write_at"),
    "pool.hybrid_linear": _ROWS,
    "pool.mha": _ROWS,
    "pool.mla": _ROWS,
    "pool.mla_indexed": (*_ROWS, "set_index_k_buffer"),
    "pool.dcp_mha": (*_ROWS, "get_dcp_lens"),
    "pool.dcp_mla": (*_ROWS, "get_dcp_lens", "owned_write_rows"),
    "pool.dcp_dsa": (*_ROWS, "get_dcp_lens", "owned_write_rows"),
    "pool.scaled_mha": (*_ROWS, "set_quantized_kv_buffer"),
    "pool.scaled_mla": _ROWS,
    "pool.swa": (*_ROWS, *_MAP),
    "compressor.decode_plan": ("plan", "copy_"),
    "compressor.prefill_plan": ("plan_on_device", "copy_"),
    "compressor.step": ("plan_decode", "plan_on_device", "compress"),
    "speculative.indices": tuple(name for name in vars(SpeculativeIndices) if not name.startswith("_")),
    "cache.radix": _TREE,
    "cache.swa_radix": _TREE,
    "cache.mamba_radix": _TREE,
}
