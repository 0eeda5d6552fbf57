"""What makes a call on a pool or a request table legal. Each function raises IllegalCallError or does nothing.

A pool passes some calls on to the pools inside it, whose preconditions then apply too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.configs import ALL_DTYPE_NAMES
from kvconform.contract.pools import Cells, KvPool, Request
from kvconform.contract.pools.dsv4 import PackedRows
from kvconform.contract.pools.hybrid_table import MambaRequestKv
from kvconform.reference.indices import as_list
from kvconform.reference.preconditions import require, require_distinct, require_same_length, require_within

if TYPE_CHECKING:
    from kvconform.reference.pools.host import HostPool
    from kvconform.reference.pools.hybrid_table import HybridReqToTokenPool
    from kvconform.reference.pools.pages import PagePool
    from kvconform.reference.pools.req_to_token import ReqToTokenPool
    from kvconform.reference.pools.swa import SwaPool

PADDING_SLOTS = (0, -1)
"""A write skips each row that has one of these as its target."""

# Every KV pool


def layer(layer_id: int, start_layer: int, layer_num: int) -> None:
    require_within([layer_id], start_layer, start_layer + layer_num - 1, "layer")


def sources(loc: Tensor, num_slots: int) -> None:
    require_within(as_list(loc), 0, num_slots - 1, "slot")


def targets(loc: Tensor, num_slots: int) -> None:
    """Each slot lies in the pool or is -1, and only the padding slots repeat."""
    require_within(as_list(loc), -1, num_slots - 1, "slot")
    require_distinct([slot for slot in as_list(loc) if slot not in PADDING_SLOTS], "target slot")


def write(loc: Tensor, num_slots: int, writes: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Each `(buffer, rows)` has one row of the buffer's shape for each target slot."""
    targets(loc, num_slots)
    for buffer, rows in writes:
        shape = [len(loc), *buffer.shape[1:]]
        require(list(rows.shape) == shape, f"rows have shape {list(rows.shape)}, not {shape}")


def move(tgt_loc: Tensor, src_loc: Tensor, num_slots: int) -> None:
    """Each target has a source in the pool. Only the source of a padding slot may be -1."""
    require_same_length(tgt_loc=as_list(tgt_loc), src_loc=as_list(src_loc))
    targets(tgt_loc, num_slots)
    pairs = zip(as_list(tgt_loc), as_list(src_loc), strict=True)
    read = [source for target, source in pairs if source != -1 or target not in PADDING_SLOTS]
    require_within(read, 0, num_slots - 1, "slot")


def load_cpu_copy(backup: list[Tensor], buffers: list[Tensor]) -> None:
    require(
        [rows.dtype for rows in backup] == [buffer.dtype for buffer in buffers],
        "the backup is of a pool with other layers or another dtype",
    )


def translate(mapping: Tensor | None, loc: Tensor) -> None:
    """A mapping is registered, and each slot is one of its keys or -1."""
    if mapping is None:
        raise IllegalCallError("no mapping is registered")
    require_within(as_list(loc.flatten()), -1, len(mapping) - 2, "slot")


def cast(source: torch.dtype, target: torch.dtype) -> None:
    for dtype in (source, target):
        require(str(dtype).removeprefix("torch.") in ALL_DTYPE_NAMES, f"{dtype} is not a dtype of KV rows")


def scale(given: float, as_float32: float) -> None:
    require(0 < as_float32 < math.inf, f"scale {given} is not a finite, positive float32")


def quantize(values: Tensor) -> None:
    require(bool(values.isfinite().all()), "only finite values can be quantized")


def _shape(name: str, rows: Tensor, shape: list[int], dtype: torch.dtype | None = None) -> None:
    require(list(rows.shape) == shape, f"{name} has shape {list(rows.shape)}, not {shape}")
    require(dtype in (None, rows.dtype), f"{name} is {rows.dtype}, not {dtype}")


# pool.mha, pool.mla_indexed and pool.swa


def k_and_v(cache_k: Tensor, cache_v: Tensor) -> None:
    require(cache_k.dtype == cache_v.dtype, f"K is {cache_k.dtype}, but V is {cache_v.dtype}")


def prefix_valid(loc_2d: Tensor, lengths: list[int]) -> None:
    require(loc_2d.dim() == 2 and len(loc_2d) == len(lengths), "loc_2d needs one row for each commit length")
    require_within(lengths, 0, loc_2d.shape[1], "commit length")


def joined_rows(cache_k: Tensor) -> None:
    require(cache_k.dim() == 3, f"rows have shape {list(cache_k.shape)}, not [tokens, 1, width]")


def swa_layer(layer_id: int, layer_ids: tuple[int, ...]) -> None:
    require(layer_id in layer_ids, f"layer {layer_id} is neither a full-attention nor a window layer")


def swa_move(pool: SwaPool, window_tgt: Tensor, window_src: Tensor) -> None:
    """The move is legal in the window pool. The full pool goes first, and checks its own slots."""
    move(window_tgt, window_src, pool.size_swa + pool.page_size)


def swa_load_cpu_copy(backup: Any, indices: Tensor) -> None:
    require(hasattr(backup, "was_mapped"), "the backup is of another kind of pool")
    require_same_length(backup=backup.was_mapped, indices=as_list(indices))


# pool.dsa and the HiSparse pools


def dsa_set_kv_buffer(packed: bool) -> None:
    require(not packed, "packed rows are written by set_mla_kv_buffer")


def dsa_get_mla_kv_buffer(packed: bool) -> None:
    require(not packed, "packed rows are read through get_key_buffer")


def dsa_packed_rows(loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
    _shape("cache_k_nope", cache_k_nope, [len(as_list(loc)), 1, 512])
    _shape("cache_k_rope", cache_k_rope, [len(as_list(loc)), 1, 64])


def dsa_index_layer(layer_id: int, indexed_layer_ids: list[int]) -> None:
    require(layer_id in indexed_layer_ids, f"layer {layer_id} has no index pages")


def dsa_row(indices: Tensor, num_slots: int, page_size: int) -> None:
    """The slots of a CPU copy fill one page after the other, from the start of the first. None is padding."""
    sources(indices, num_slots)
    slots = as_list(indices)
    pages = [slot // page_size for slot in slots[::page_size]]
    whole = [page * page_size + offset for page in pages for offset in range(page_size)]
    require(slots == whole[: len(slots)] and 0 not in pages, "the slots are not a row from the start of a page")


def dsa_load_cpu_copy(backup: Any, num_pages: int, index_buffers: list[Tensor]) -> None:
    require(isinstance(backup, dict), "the backup is of another kind of pool")
    shapes = [(num_pages, buffer.shape[1]) for buffer in index_buffers]
    require([saved.shape for saved in backup["index_k"]] == shapes, "the backup has other index pages")


def hisparse_cpu_copy() -> NoReturn:
    raise IllegalCallError("a HiSparse device pool has no CPU copies")


# The pools of DeepSeek-V4


def set_index_keys(pool: PagePool, loc: Tensor, index_k: Tensor, scales: Tensor) -> None:
    targets(loc, pool.size + pool.page_size)
    _shape("index_k", index_k, [len(loc), 128], pool.fp8_dtype)
    _shape("index_k_scale", scales, [len(loc), 1], torch.float32)


def get_index_keys(
    pool: PagePool, seq_lens: list[int], page_indices: Tensor, seq_len_sum: int, max_seq_len: int
) -> None:
    """Each request has pages of the pool for its whole length. Later entries of its row may hold anything."""
    require(page_indices.dim() == 2 and len(page_indices) == len(seq_lens), "each request needs a row of pages")
    require_within(seq_lens, 0, min(max_seq_len, page_indices.shape[1] * pool.page_size), "length")
    require(seq_len_sum == sum(seq_lens), f"seq_len_sum is {seq_len_sum}, not {sum(seq_lens)}")
    for seq_len, row in zip(seq_lens, page_indices, strict=True):
        require_within(as_list(row)[: math.ceil(seq_len / pool.page_size)], 0, pool.size // pool.page_size, "page")


def set_key_buffer(pool: PagePool, loc: Tensor, pack: PackedRows) -> None:
    targets(loc, pool.size + pool.page_size)
    _shape("k_nope_fp8", pack.k_nope_fp8, [len(loc), 448], pool.fp8_dtype)
    _shape("k_rope_bf16", pack.k_rope_bf16, [len(loc), 64], torch.bfloat16)
    _shape("scale_k_nope_ue8m0", pack.scale_k_nope_ue8m0, [len(loc), 7], torch.uint8)


def set_key_buffer_fused(loc: Tensor, cache_k: Tensor) -> None:
    _shape("cache_k", cache_k, [len(as_list(loc)), 512])


def layer_ratio(layer_id: int, ratio: int, ratios_with_buffer: tuple[int, ...]) -> None:
    require(ratio in ratios_with_buffer, f"layer {layer_id} has ratio {ratio}, and so no such buffer")


def state_ring(req_pool_idx: int, num_rings: int) -> None:
    require_within([req_pool_idx], 0, num_rings - 1, "request row")


# pool.host_mha and pool.host_mla


def host_alloc(need_size: int, page_size: int) -> None:
    require(need_size >= 0 and need_size % page_size == 0, f"{need_size} slots are not whole pages")


def host_free(slots: list[int], allocated: set[int]) -> None:
    require_distinct(slots, "host slot")
    for slot in slots:
        require(slot in allocated, f"host slot {slot} is not allocated")


def host_backup(pool: HostPool, device_pool: KvPool, host_indices: Tensor, device_indices: Tensor) -> None:
    _transfer(pool, device_pool, host_indices, device_indices)
    sources(device_indices, device_pool.size + pool.page_size)
    require_distinct(as_list(host_indices), "host slot")


def host_load(pool: HostPool, device_pool: KvPool, host_indices: Tensor, device_indices: Tensor, layer_id: int) -> None:
    _transfer(pool, device_pool, host_indices, device_indices)
    targets(device_indices, device_pool.size + pool.page_size)
    require_within([layer_id], 0, pool.layer_num - 1, "layer number")


def _transfer(pool: HostPool, device_pool: KvPool, host_indices: Tensor, device_indices: Tensor) -> None:
    require(device_pool is pool.device_pool, "the host pool was built for another device pool")
    require_within(as_list(host_indices), 0, pool.size - 1, "host slot")
    require_same_length(host_indices=host_indices, device_indices=device_indices)


def host_page(pool: HostPool, index: int) -> None:
    require_within([index], 0, pool.size - 1, "host slot")
    require(index % pool.page_size == 0, f"host slot {index} does not start a page")


def stacked_page(parts: list[Tensor]) -> None:
    require(len({part.shape for part in parts}) == 1, "buffers of different widths have flat pages only")


def flat_page(data_page: Tensor, dtype: torch.dtype, length: int) -> None:
    require(
        (data_page.dtype, data_page.numel()) == (dtype, length),
        f"a page has {length} elements of {dtype}, not {data_page.numel()} of {data_page.dtype}",
    )


# pool.req_to_token


def alloc_rows(need_size: int) -> None:
    require(need_size >= 0, f"need_size {need_size} is negative")


def rows_in_use(table: ReqToTokenPool, rows: Sequence[int]) -> None:
    require_within(rows, 1, table.size, "row")
    require_distinct(rows, "row")
    free = set(table.free_slots)
    for row in rows:
        require(row not in free, f"row {row} is free")


def alloc_requests(table: ReqToTokenPool, reqs: Sequence[Request]) -> None:
    """The requests are distinct, and the rows that they have already are in use."""
    require(len({id(req) for req in reqs}) == len(reqs), "a request is named twice")
    rows_in_use(table, [req.kv.req_pool_idx for req in reqs if req.kv.req_pool_idx is not None])


def free_request(req: Request) -> None:
    require(req.kv.req_pool_idx is not None, "the request has no row")


def cell_index(table: ReqToTokenPool, indices: Cells) -> None:
    """The index is a row with a slice of its positions, or a tensor of rows with a tensor of positions."""
    match indices:
        case (int(), slice(step=None) as run):
            require_within([run.start or 0, run.stop or 0], 0, table.max_context_len, "position")
        case (Tensor(), Tensor()):
            pass
        case _:
            raise IllegalCallError("cells must be (row, slice) or (rows, positions)")


def write_cells(table: ReqToTokenPool, rows: list[int], positions: list[int], values: list[int]) -> None:
    require_same_length(rows=rows, positions=positions, values=values)
    rows_in_table(table, rows)
    require_within(positions, 0, table.max_context_len - 1, "position")
    require_within(values, -(2**31), 2**31 - 1, "value")
    require_distinct(zip(rows, positions, strict=True), "cell")


def get_last_loc(table: ReqToTokenPool, rows: list[int], lengths: list[int]) -> None:
    require_same_length(req_pool_indices=rows, prefix_lens=lengths)
    rows_in_table(table, rows)
    require_within(lengths, 0, table.max_context_len, "prefix length")


def rows_in_table(table: ReqToTokenPool, rows: list[int]) -> None:
    require_within(rows, 0, table.size, "row")


# pool.hybrid_req_to_token


def hybrid_alloc(table: HybridReqToTokenPool, reqs: Sequence[Any]) -> None:
    """The rows and state slots that the requests have already are in use, and no two requests share one."""
    alloc_requests(table, reqs)
    table.mamba_allocator.check_free([slot for req in reqs for slot in table.slots_of(req.kv)])


def free_mamba_cache(table: HybridReqToTokenPool, kv: MambaRequestKv, keep: int | None) -> None:
    require(kv.mamba_pool_idx is not None, "the request has no state slot")
    if table.enable_mamba_extra_buffer:
        _has_tracking_slots(table, kv)
        require_within([] if keep is None else [keep], 0, table.num_places - 1, "the place to keep")


def set_tracking_slot(table: HybridReqToTokenPool, kv: MambaRequestKv, place: int, slot: int) -> None:
    """The slot is the caller's and not the request's. With lazy tracking it may be -1."""
    _has_tracking_slots(table, kv)
    require_within([place], 0, table.num_places - 1, "place")
    if slot == -1:
        require(table.enable_mamba_extra_buffer_lazy, "only lazy tracking may leave a place unused")
    else:
        table.mamba_allocator.check_free([slot])
        require(slot not in table.slots_of(kv), f"the request already holds slot {slot}")


def donate_tracking_slot(table: HybridReqToTokenPool, kv: MambaRequestKv, new_slot: Tensor) -> None:
    _has_tracking_slots(table, kv)
    require(len(as_list(new_slot)) == 1, f"new_slot has {len(new_slot)} slots, not 1")
    place = kv.mamba_last_track_idx
    require(place is not None and table.tracking_slots(kv)[place] != -1, "the request has no tracked state to donate")


def _has_tracking_slots(table: HybridReqToTokenPool, kv: MambaRequestKv) -> None:
    if kv.mamba_ping_pong_track_buffer is None or kv.req_pool_idx is None:
        raise IllegalCallError("the request needs tracking slots and a row")
    rows_in_use(table, [kv.req_pool_idx])


def mamba_layer(layer_id: int, mamba_layer_ids: tuple[int, ...]) -> None:
    require(layer_id in mamba_layer_ids, f"layer {layer_id} is no Mamba layer")


def state_targets(slots: list[int], size: int) -> None:
    """The state slots are distinct, and none is slot 0, the padding slot."""
    require_within(slots, 1, size, "slot")
    require_distinct(slots, "slot")


def copy_states(src_slots: list[int], dst_slots: list[int], size: int) -> None:
    state_targets(dst_slots, size)
    require_same_length(src_indices=src_slots, dst_indices=dst_slots)
    if both := set(src_slots) & set(dst_slots):
        raise IllegalCallError(f"slot {min(both)} is both a source and a target")


def load_states(num_saved: int, slots: list[int], size: int) -> None:
    state_targets(slots, size)
    require(num_saved == len(slots), f"the copy has {num_saved} states, not {len(slots)}")
