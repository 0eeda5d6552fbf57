"""The known defects of SGLang's allocators."""

from itertools import pairwise
from typing import Any

import msgspec

from kvconform.conformance.allocators.hisparse.operations import keys_of
from kvconform.conformance.allocators.invariants import slots_of, spans_of
from kvconform.conformance.allocators.mamba import ReserveEnd
from kvconform.conformance.upstream.defect import FIRST, LAST, Defect, Moment, giving_up_inputs, turned_away
from kvconform.engine.component import State

_FREES = ("free", "free_segment", "free_segments")
_DSV4, _UNIFIED = "allocator.hisparse_dsv4", "allocator.unified_swa"


def _lacks_pages(at: Moment, *sizes: str) -> bool:
    """Says whether an extend or a decode needs more pages than one of these observations counts."""
    page = at.config.page_size
    needed = sum(-(-span.stop // page) + (-span.start // page) for span in spans_of(at.call))
    return any(needed * page > at.state[name] for name in sizes if name in at.state)


def _runs_past_the_free_list(at: Moment) -> bool:
    if at.config.component.startswith("lifecycle"):
        calls = ("decode",) if at.config.size_swa else ("decode", "extend", "spec_decode")
        return at.named(*calls) and at.config.page_size > 1 and _requests_lack_room(at)
    if at.config.component == "allocator.paged":
        return at.named("alloc_extend", "alloc_decode") and _lacks_pages(at, "available_size")
    return at.named("alloc_decode", "alloc_logical_only") and _lacks_pages(
        at, "available_size", "logical_available_size"
    )


def _room(state: State) -> int:
    """Counts the slots that the scarcer pool has free, or could have after an eviction."""
    sides = [("available_size", ""), ("full_available_size", ""), ("swa_available_size", "swa_")]
    sides.append(("logical_available_size", ""))
    return min(int(state[name] + state.get(f"{side}evictable_size", 0)) for name, side in sides if name in state)


def _requests_lack_room(at: Moment) -> bool:
    page, needed = at.config.page_size, 0
    starts = [len(at.state["rows"].get(name, {}).get("slots", ())) for name in at.call.reqs]
    ends = getattr(at.call, "seq_lens", None) or getattr(at.call, "reserve_lens", None) or [n + 1 for n in starts]
    for start, end in zip(starts, ends, strict=False):
        needed += max(-(-end // page) + -start // page, 0)
    return bool(needed * page > _room(at.state))


def _frees_device_pages(at: Moment) -> bool:
    return bool(at.state["hisparse_mapping"].tensor[keys_of(slots_of(at.call), 4)].any())


def _mapped(at: Moment) -> list[int]:
    """The device slots of the indices of a call for a buffer."""
    return [slot for slot in at.state["hisparse_mapping"].tensor[at.call.indices].tolist() if slot > 0]


def _segments_share_a_page(at: Moment) -> bool:
    pieces, page = [each for each in at.call.segments if each.indices], at.config.page_size
    return any((one.start_pos + len(one.indices) - 1) // page == two.start_pos // page for one, two in pairwise(pieces))


def _has_a_reserve(at: Moment) -> bool:
    latest = at.latest("alloc_group_begin", "alloc_group_end", "clear")
    return latest is not None and latest.op == "alloc_group_begin" and bool(latest.num_reqs)


def _closes_a_group_again(at: Moment) -> bool:
    since = [each.op for each in at.back_to("free_group_begin", "clear")]
    if not (at.named("free_group_end") and "free_group_begin" in since and "free_group_end" in since):
        return False
    in_the_group = since[len(since) - since[::-1].index("free_group_end") :]
    return any(name in _FREES for name in in_the_group)


def _with_equal_layers(config: Any) -> Any:
    return msgspec.structs.replace(config, full_layers=max(config.full_layers, config.swa_layers))


DEFECTS = [
    Defect(
        "decode-crash",
        "The paged allocator launches its kernel before it checks for room. The kernel reads past the free list, and "
        "an empty list crashes the process.",
        (FIRST, "0.5.21"),
        ["allocator.paged", "allocator.swa", "allocator.hisparse*", "lifecycle"],
        ["call.no-crash"],
        "an extend or a decode needs more pages than are free",
        _runs_past_the_free_list,
        turned_away,
        is_certain=lambda at: _room(at.state) == 0,
    ),
    Defect(
        "decode-at-page-size-1",
        "At page size 1 a paged decode takes no page, so its slots are handed out again.",
        (FIRST, LAST),
        ["allocator.paged", "allocator.hisparse", _UNIFIED],
        ["allocator.decode", "unified.placement", "allocator.conserved", "allocator.refusal"],
        "`alloc_decode` is called at page size 1",
        lambda at: at.named("alloc_decode") and at.config.page_size == 1,
    ),
    Defect(
        "refused-swa-decode",
        "An SWA decode that one pool refuses keeps its pages of the other.",
        (FIRST, LAST),
        ["allocator.swa", _DSV4, "lifecycle"],
        ["allocator.decode", "allocator.conserved", "lifecycle.grow"],
        "a decode needs more pages than one of the two pools has",
        lambda at: (
            _lacks_pages(at, "full_available_size", "swa_available_size")
            if at.named("alloc_decode")
            else at.named("decode") and at.config.size_swa and at.config.page_size > 1 and _requests_lack_room(at)
        ),
    ),
    Defect(
        "group-keeps-a-view",
        "In a group, a free keeps a view of the caller's row and no copy. If the row is rewritten, other pages are "
        "freed.",
        (FIRST, "0.5.17"),
        ["allocator.token", "allocator.paged", "allocator.swa", "allocator.hisparse*"],
        ["allocator.group", "allocator.mapping", "allocator.alloc", "allocator.extend"],
        "a free is called in a group",
        lambda at: at.named(*_FREES) and at.in_group(),
        giving_up_inputs,
        shows_later=True,
    ),
    Defect(
        "group-closed-twice",
        "`free_group_end` does not forget the group's frees, so a second call frees them again.",
        (FIRST, "0.5.18"),
        ["allocator.token", "allocator.paged", "allocator.swa", "allocator.hisparse*"],
        ["allocator.group", "call.completes"],
        "`free_group_end` is called again after a group that had a free",
        _closes_a_group_again,
    ),
    Defect(
        "group-frees-later-peers",
        "In a group, `free_swa` looks up its window pages only when the group ends. If the slots have other peers by "
        "then, it frees those.",
        ("0.5.18", "0.5.18"),
        ["allocator.swa"],
        ["allocator.mapping"],
        "`free_swa` is called in a group",
        lambda at: at.named("free_swa") and at.call.indices and at.in_group(),
    ),
    Defect(
        "dsv4-buffer-repeats-a-slot",
        "DeepSeek-V4's device buffer swaps in the newest token before it is padded, and so has a slot twice.",
        (FIRST, LAST),
        [_DSV4],
        ["hisparse.buffer"],
        "a buffer is asked for a request whose device slots end inside a page",
        lambda at: at.named("alloc_device_buffer") and len(_mapped(at)) % (at.config.page_size // 4),
    ),
    Defect(
        "dsv4-free-leaks",
        "DeepSeek-V4's `free` leaves mapped device pages allocated.",
        (FIRST, "0.5.21"),
        [_DSV4],
        ["allocator.free", "allocator.segments", "allocator.group", "allocator.conserved"],
        "slots that still have device slots are freed",
        lambda at: at.named(*_FREES) and _frees_device_pages(at),
        shows_later=True,
    ),
    Defect(
        "dsv4-free-full-leaks",
        "DeepSeek-V4's `free_full` leaves mapped device pages allocated, although the tree now evicts through it.",
        ("0.5.20", "0.5.23"),
        [_DSV4],
        ["allocator.free", "allocator.segments", "allocator.group", "allocator.conserved"],
        "the full side of slots that still have device slots is freed",
        lambda at: at.named("free_full", "free_full_segments") and _frees_device_pages(at),
        shows_later=True,
    ),
    Defect(
        "hisparse-buffer-page-freed",
        "A HiSparse device buffer that starts inside a page has its last page freed while it is in use.",
        (FIRST, LAST),
        ["allocator.hisparse"],
        ["hisparse.buffer"],
        "a buffer is asked for device slots that start inside a page",
        lambda at: at.named("alloc_device_buffer") and any(slot % at.config.page_size for slot in _mapped(at)[:1]),
    ),
    Defect(
        "hisparse-stale-entries",
        "HiSparse segments that share a page leave entries that map into a free page.",
        ("0.5.17", "0.5.19"),
        ["allocator.hisparse"],
        ["hisparse.mapping"],
        "two segments of one call share a page",
        lambda at: at.named("free_segments") and _segments_share_a_page(at),
    ),
    Defect(
        "mamba-clear-keeps-reserve",
        "The Mamba allocator's `clear` keeps the reserve, so a slot is handed out twice.",
        (FIRST, LAST),
        ["allocator.mamba", "pool.hybrid_req_to_token"],
        ["allocator.alloc", "mamba.reserve", "mamba.admit", "allocator.conserved"],
        "`clear` is called while a reserve is open",
        lambda at: at.named("clear") and _has_a_reserve(at),
        before=ReserveEnd(),
        shows_later=True,
    ),
    Defect(
        "unified-short-table",
        "The unified allocator's window table is too short if there are more window layers than full ones.",
        ("0.5.19", "0.5.19"),
        [_UNIFIED],
        ["call.completes"],
        "an allocation is made with more window layers than full ones",
        lambda at: spans_of(at.call) and at.config.swa_layers > at.config.full_layers,
        config_instead=_with_equal_layers,
    ),
    Defect(
        "unified-need-sort",
        "With `need_sort`, the unified allocator raises where it would merge.",
        ("0.5.19", "0.5.19"),
        [_UNIFIED, "lifecycle"],
        ["call.completes"],
        "a unified allocator with `need_sort` allocates",
        lambda at: (
            at.config.need_sort
            and getattr(at.config, "unified", True)
            and at.named("alloc", "alloc_extend", "alloc_decode", "extend", "decode", "spec_decode")
        ),
        config_instead=lambda config: (
            msgspec.structs.replace(config, need_sort=False) if getattr(config, "unified", True) else config
        ),
    ),
    Defect(
        "unified-group-keeps-a-view",
        "In a group, the unified allocator's `free_segment` keeps a view of the caller's row and no copy. If the row "
        "is rewritten, other pages are freed.",
        ("0.5.19", "0.5.19"),
        [_UNIFIED],
        ["call.completes", "unified.placement"],
        "a segment is freed in a group",
        lambda at: at.named("free_segment", "free_segments") and at.in_group(),
        giving_up_inputs,
        shows_later=True,
    ),
    Defect(
        "unified-group-end-first",
        "The unified allocator's `free_group_end` raises if no group was ever open.",
        ("0.5.19", "0.5.19"),
        [_UNIFIED],
        ["call.completes"],
        "`free_group_end` is called before the first `free_group_begin`",
        lambda at: at.named("free_group_end") and not at.latest("free_group_begin"),
    ),
]
