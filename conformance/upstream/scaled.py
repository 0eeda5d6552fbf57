"""The known defects of SGLang's block-scaled pools.

Only 0.5.19 and 1.0.1 were run. A defect that one of them lacks is taken to be in every release between them.
"""

from typing import Any

from kvconform.conformance.upstream.defect import FIRST, LAST, Defect, Moment, with_arguments
from kvconform.engine.scenario import Call

_MHA, _MLA = ["pool.scaled_mha"], ["pool.scaled_mla"]


def _loads(at: Moment) -> bool:
    return at.named("load_cpu_copy") and bool(at.call.indices)


def _safe_pairs(move: Any) -> list[tuple[int, int]]:
    """Gives the `(target, source)` pairs of a move whose source no other pair overwrites."""
    pairs = list(zip(move.tgt_loc, move.src_loc, strict=True))
    overwritten = {target for target, source in pairs if target != source}
    return [(target, source) for target, source in pairs if source not in overwritten]


def _with_safe_pairs(call: Call) -> Call:
    pairs = _safe_pairs(call.operation)
    return with_arguments(tgt_loc=[pair[0] for pair in pairs], src_loc=[pair[1] for pair in pairs])(call)


DEFECTS = [
    Defect(
        "fp4-copy-omits-scales",
        "The CPU copy of an fp4 MHA pool has no scales, so restored values get those of the slot's last owner.",
        (FIRST, "0.5.23"),
        _MHA,
        ["scaled.backup"],
        "a CPU copy is loaded into a pool of an fp4 format",
        lambda at: _loads(at) and at.config.kv_format != "mxfp8",
    ),
    Defect(
        "native-copy-omits-scales",
        "A CPU copy leaves out the native scales of nvfp4.",
        ("0.5.20", LAST),
        _MHA,
        ["scaled.backup"],
        "a CPU copy is loaded into a pool of nvfp4_native",
        lambda at: _loads(at) and at.config.kv_format == "nvfp4_native",
    ),
    Defect(
        "native-move-in-one-launch",
        "Native nvfp4 scales are read and written in one launch, so a move may read what it has overwritten.",
        ("0.5.20", LAST),
        _MHA,
        ["scaled.move"],
        "a source of a move in a pool of nvfp4_native is also a target",
        lambda at: (
            at.named("move_kv_cache")
            and at.config.kv_format == "nvfp4_native"
            and len(_safe_pairs(at.call)) < len(at.call.tgt_loc)
        ),
        _with_safe_pairs,
    ),
    Defect(
        "mxfp8-flat-move-raises",
        "Unless its scales are interleaved, the move of the mxfp8 pool looks for native nvfp4 scales, and raises.",
        ("0.5.20", LAST),
        _MHA,
        ["call.completes"],
        "an mxfp8 pool whose page size is not 128 moves slots",
        lambda at: at.named("move_kv_cache") and at.config.kv_format == "mxfp8" and at.config.page_size != 128,
    ),
    Defect(
        "fp4-mla-move-omits-scales",
        "The move of the fp4 MLA pool leaves the scales behind.",
        (FIRST, "0.5.23"),
        _MLA,
        ["scaled.move"],
        "the fp4 MLA pool moves slots",
        lambda at: at.named("move_kv_cache") and at.call.tgt_loc,
    ),
    Defect(
        "fp4-mla-copy-omits-scales",
        "The CPU copy of the fp4 MLA pool has no scales.",
        (FIRST, LAST),
        _MLA,
        ["scaled.backup"],
        "a CPU copy is loaded into the fp4 MLA pool",
        _loads,
    ),
    Defect(
        "fp4-mla-size-omits-scales",
        "The size of the fp4 MLA pool does not count its scales.",
        (FIRST, LAST),
        _MLA,
        ["scaled.sizes"],
        "the fp4 MLA pool is asked for its size",
        lambda at: at.named("get_kv_size_bytes"),
    ),
    Defect(
        "fp4-mla-lengths-doubled",
        "The buffer infos of the fp4 MLA pool count a byte for each value, so buffers and pages seem twice as long.",
        ("0.5.20", LAST),
        _MLA,
        ["scaled.buffer-infos"],
        "the fp4 MLA pool lists its buffers",
        lambda at: at.named("get_contiguous_buf_infos"),
    ),
    Defect(
        "fp4-mla-values-stay-packed",
        "The fp4 MLA pool dequantizes its keys, but `get_value_buffer` gives packed bytes, with some of the rope part.",
        (FIRST, LAST),
        _MLA,
        ["scaled.read", "call.completes"],
        "the values of the fp4 MLA pool are read",
        lambda at: at.named("read"),
    ),
]
