"""The known defects of SGLang's pools and tables, and those of PyTorch and Triton that its writes meet."""

from typing import Any

import torch

from kvconform.conformance.upstream.defect import FIRST, LAST, Defect, Moment, giving_up_inputs, turned_away
from kvconform.engine.scenario import Call

_MHA, _MLA, _DSA = ["pool.mha", "pool.swa"], ["pool.mla", "pool.mla_indexed"], ["pool.dsa", "pool.hisparse_dsa"]
_MOVE_CHUNK = 128
_GROUP = 128
INTERPRETER = "Triton"


def _giving_up_distinct_rows(call: Call) -> Call | None:
    """If K and V are one tensor, the division of one also spoils the other."""
    write: Any = call.operation
    return None if write.cache_v.alias_of else giving_up_inputs(call)


def _divides_a_nan(at: Moment) -> bool:
    scaled = [(getattr(at.call, f"cache_{n}"), at.call.k_scale if n == "k" else at.call.v_scale) for n in "kv"]
    return any(scale and rows.dtype == "bfloat16" and rows.tensor().isnan().any() for rows, scale in scaled)


def _is_fp8(config: Any) -> bool:
    return bool(config.dtype.startswith("float8"))


def _overwrites_a_later_source(at: Moment) -> bool:
    chunk_of = {slot: place // _MOVE_CHUNK for place, slot in enumerate(at.call.tgt_loc)}
    return any(chunk_of.get(slot, place) < place // _MOVE_CHUNK for place, slot in enumerate(at.call.src_loc))


def _has_a_wider_v(config: Any) -> bool:
    """The kernel's tiles are of 128 bytes or more, and cover a row of K."""
    size = getattr(torch, config.dtype).itemsize
    rows = [
        (each.head_num * each.head_dim * size, each.head_num * (each.v_head_dim or 0) * size)
        for each in config.parts() or [config]
    ]
    return any(v > k + -k % 128 for k, v in rows)


def _has_a_strided_row(at: Moment) -> bool:
    records = at.call.cache_k_nope, at.call.cache_k_rope
    return any(each.strides is not None and each.strides[-1] != 1 and each.shape[-1] > 1 for each in records)


def _groups(at: Moment) -> torch.Tensor:
    """The sizes of the latent values of a packed write, by the groups that share a scale."""
    is_packed = at.named("set_mla_kv_buffer") and at.config.packed
    return (at.call.cache_k_nope.tensor().float().abs() if is_packed else torch.empty(0)).reshape(-1, _GROUP)


def _extend_lacks_states(at: Moment) -> bool:
    """It counts the tracking slots of each request with no row, and a state even if it has one from its match."""
    config, new = at.config, [name for name in at.call.reqs if name not in at.state["requests"]]
    tracks = config.enable_mamba_extra_buffer * (2 - config.enable_mamba_extra_buffer_lazy)
    return bool(len(new) * (1 + tracks) > at.state["mamba_available_size"] + at.state.get("mamba_evictable_size", 0))


def _lacks_states(at: Moment) -> bool:
    """It counts every request that has no state in the maps, and leaves the reserve aside."""
    config, held = at.config, set()
    for call in at.earlier:
        operation: Any = call.operation
        if operation.op == "alloc" and call.returns is not None:
            held |= set(operation.reqs)
        elif operation.op in ("free_mamba_cache", "new_req"):
            held.discard(getattr(operation, "req", call.name))
    tracks = config.enable_mamba_extra_buffer * (
        1 + (config.enable_overlap_schedule > config.enable_mamba_extra_buffer_lazy)
    )
    return bool(len(set(at.call.reqs) - held) * (1 + tracks) > at.state["mamba_available_size"])


DEFECTS = [
    Defect(
        "scale-divides-inputs",
        "A scaled write divides the caller's K and V in place.",
        (FIRST, LAST),
        [*_MHA, "pool.dcp_mha"],
        ["call.inputs-unchanged", "pool.cast"],
        "a write has a scale",
        lambda at: getattr(at.call, "k_scale", None) is not None or getattr(at.call, "v_scale", None) is not None,
        _giving_up_distinct_rows,
    ),
    Defect(
        "move-in-chunks",
        "The MHA move works in chunks of 128 or 256 slots, so a later chunk reads what an earlier one has overwritten.",
        (FIRST, LAST),
        _MHA,
        ["pool.move"],
        "a source of a move is the target of an earlier chunk",
        lambda at: at.named("move_kv_cache") and _overwrites_a_later_source(at),
    ),
    Defect(
        "move-cuts-wide-v",
        "The MHA move sizes its tiles from K, and cuts a wider V short.",
        (FIRST, LAST),
        _MHA,
        ["pool.move"],
        "a move is made in a pool whose V is wider than the tiles for its K",
        lambda at: at.named("move_kv_cache") and _has_a_wider_v(at.config),
    ),
    Defect(
        "prefix-write-casts-twice",
        "The generic path of `set_kv_buffer_prefix_valid` casts to fp8 twice: 1 is stored as 56, and with a scale it "
        "raises.",
        (FIRST, "0.5.21"),
        ["pool.mha"],
        ["pool.cast", "call.completes"],
        "`set_kv_buffer_prefix_valid` writes to an fp8 pool",
        lambda at: at.named("set_kv_buffer_prefix_valid") and _is_fp8(at.config),
        device="cpu",
    ),
    Defect(
        "mla-read-needs-powers-of-two",
        "`get_mla_kv_buffer` raises unless both widths are powers of two.",
        (FIRST, LAST),
        _MLA,
        ["call.completes"],
        "a row is read in parts, one of whose widths is no power of two",
        lambda at: (
            at.named("get_mla_kv_buffer", "find_nans", "layer_waits")
            and (at.config.kv_lora_rank.bit_count() > 1 or at.config.qk_rope_head_dim.bit_count() > 1)
        ),
    ),
    Defect(
        "mla-write-ignores-strides",
        "`set_mla_kv_buffer` takes the last axis of its inputs for contiguous without a check, and stores other bytes "
        "if it is not.",
        (FIRST, "0.5.21"),
        [*_MLA, *_DSA],
        ["pool.store", "pool.cast"],
        "the last axis of an input of `set_mla_kv_buffer` has a stride",
        lambda at: at.named("set_mla_kv_buffer") and _has_a_strided_row(at),
    ),
    Defect(
        "mla-empty-write",
        "On a CPU, `set_mla_kv_buffer` raises if there is no row to write.",
        ("0.5.22", LAST),
        [*_MLA, *_DSA],
        ["call.completes"],
        "`set_mla_kv_buffer` gets no slots",
        lambda at: at.named("set_mla_kv_buffer") and not at.call.loc,
        device="cpu",
    ),
    Defect(
        "dsa-move",
        "The DSA move uses slots as page numbers in the index-K buffer.",
        (FIRST, "0.5.22"),
        _DSA,
        ["call.completes", "pool.move"],
        "a DSA pool moves slots",
        lambda at: at.named("move_kv_cache") and at.call.tgt_loc,
    ),
    Defect(
        "dsa-zero-group",
        "The packed DSA row divides by zero on a group of zeros. Triton's interpreter then stores -448.",
        (FIRST, LAST),
        _DSA,
        ["dsa-pool.row"],
        "128 latent values that share a scale are all zero",
        lambda at: (_groups(at).sum(1) == 0).any(),
    ),
    Defect(
        "hybrid-table-asserts",
        "Without enough Mamba slots the hybrid table asserts, after it has taken rows.",
        (FIRST, "0.5.23"),
        ["pool.hybrid_req_to_token", "lifecycle"],
        ["call.completes"],
        "a batch needs more Mamba slots than are free",
        lambda at: (
            _lacks_states(at)
            if at.named("alloc")
            else at.named("extend") and at.config.mamba_size and _extend_lacks_states(at)
        ),
        turned_away,
    ),
    Defect(
        "division-flips-nan",
        "PyTorch's bfloat16 division on a CPU sets the sign of a NaN, and a scaled write divides with it.",
        (FIRST, LAST),
        _MHA,
        ["pool.cast-nan"],
        "a bfloat16 NaN is written with a scale",
        lambda at: at.named("set_kv_buffer", "set_kv_buffer_prefix_valid") and _divides_a_nan(at),
        device="cpu",
        owner="PyTorch",
    ),
    Defect(
        "interpreter-reads-fp8",
        "Triton's interpreter casts fp8 NaNs, infinities and subnormals wrongly, and `get_mla_kv_buffer` casts in a "
        "kernel.",
        (FIRST, LAST),
        _MLA,
        ["pool.cast", "pool.read"],
        "an fp8 row is read in parts as another dtype",
        lambda at: (
            at.named("get_mla_kv_buffer", "find_nans")
            and _is_fp8(at.config)
            and at.call.dst_dtype not in (None, at.config.dtype)
        ),
        device="cpu",
        owner=INTERPRETER,
    ),
    Defect(
        "interpreter-rounds-to-fp8",
        "Triton's interpreter rounds to fp8 wrongly, and the packed DSA write casts in a kernel.",
        (FIRST, LAST),
        _DSA,
        ["dsa-pool.row"],
        "a packed row is written",
        lambda at: _groups(at).any(),
        device="cpu",
        owner=INTERPRETER,
    ),
]
