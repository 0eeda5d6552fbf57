"""Faults of a prefill/decode transfer, and of the decode server's request table."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from kvconform.faults.fault import Call, Hook, against, alone, gives, kind, near, then

_END, _ALLOCATOR = "lifecycle.transfer", "token_to_kv_pool_allocator"


def _for(kv: str, change: Callable[[Any], object]) -> Hook:
    """For `new`: an end of this kind has its allocator changed."""
    return then(lambda call, end: call[0].kv == kv and change(end.token_to_kv_pool_allocator))


def _translates_windows_by(name: str) -> Callable[[Any], None]:
    return lambda allocator: setattr(allocator, "translate_swa_indices_for_transfer", getattr(allocator, name))


def _gates_only_idle_flushes(allocator: Any) -> None:
    def set_gate(gate: Callable[[], bool], flush: Callable[[], int] = allocator.flush_opportunistic) -> None:
        allocator.flush_opportunistic = lambda: flush() if gate() else 0

    allocator.set_disagg_move_gate = set_gate


def _with_config(**fields: Any) -> Hook:
    """The end's parts stay as they are, and its own logic goes by these values."""
    return then(lambda call, end: setattr(end, "_config", _Changed(call[0], fields)))


class _Changed:
    def __init__(self, config: Any, fields: dict[str, Any]) -> None:
        vars(self).update({name: getattr(config, name) for name in config.__struct_fields__} | fields)


def _sends_as(change: Callable[[Any, int], dict[str, Any]]) -> Hook:
    """The send goes by a copy of the request with other fields. `change` gets the request and the page size."""

    def hook(call: Call) -> Any:
        pages = call(other := replace(call[0], **change(call[0], call.subject._page)))
        call[0].start_send_idx = min(other.start_send_idx, len(call[0].origin_input_ids))
        return pages

    return hook


def _to_the_page_edge(req: Any, page: int) -> dict[str, Any]:
    length = req.kv.kv_committed_len
    edge = length + -length % page
    return {"kv": replace(req.kv, kv_committed_len=edge)} if edge < len(req.origin_input_ids) else {}


def _with_the_whole_row(req: Any, _: int) -> dict[str, Any]:
    return {"origin_input_ids": [0] * max(req.kv.kv_committed_len, len(req.origin_input_ids))}


def _window_of_the_whole_row(call: Call) -> Any:
    longer = call(replace(call[0], **_with_the_whole_row(call[0], 0)))
    return (pages := call()) and pages._replace(state_indices=longer.state_indices)


def _keeps_a_row(call: Call, slots: Any) -> None:
    if slots is None:
        call.subject.req_to_token_pool.alloc([replace(call[0], kv=replace(call[0].kv))])


def _takes_the_targets_to_follow(call: Call) -> Any:
    runs, _ = call.subject.group_concurrent_contiguous(call[3], call[3])
    firsts = np.cumsum([0, *map(len, runs)])[:-1]
    targets = [call[4][first] + at for first, run in zip(firsts, runs, strict=True) for at in range(len(run))]
    return call(*call.args[:4], np.array(targets, dtype=np.int32))


def _wraps_at_32_bits(call: Call) -> Any:
    return [
        (src + (source - src + 2**31) % 2**32 - 2**31, dst + (target - dst + 2**31) % 2**32 - 2**31, size)
        for src, dst, item_len in zip(*call.args[:3], strict=True)
        for source, target, size in call([src], [dst], [item_len])
    ]


def _with_the_padding_page(call: Call) -> Any:
    return call() + call(*call.args[:3], *np.zeros((2, 1), dtype=np.int32))


def _forgets_the_extra_rows(call: Call, _: None) -> None:
    del call.subject.free_slots[call.subject.size :]


# fmt: off
FAULTS = [
    near("virtual-slots", kind("transfer-of-virtual-slots", _END, "Virtual slots are taken for places in the buffer.",
        **{f"{_ALLOCATOR}__translate_kv_indices_for_transfer": lambda call: call[0]})),
    near("virtual-slots", kind("transfer-of-kernel-rows", _END, "Window pages come from the rows that kernels count.",
        new=_for("unified", _translates_windows_by("translate_loc_from_full_to_swa")))),
    near("short-allocation", kind("allocation-moves-pages-in-flight", _END, "An urgent flush ignores the move gate.",
        new=_for("unified", _gates_only_idle_flushes))),
    near("sampled-token", kind("window-counts-the-sampled-token", _END, "The last window ends with the row.",
        send_kv=_window_of_the_whole_row)),
    near("page-waits", kind("spare-page-sent", _END, "The last send has the pages past the prompt.",
        send_kv=_sends_as(_with_the_whole_row))),
    near("stops-at-the-prefix", kind("state-of-the-prefix-sent", _END, "The state pages do not stop at the prefix.",
        send_kv=_sends_as(lambda *_: {"disagg_decode_prefix_len": 0}))),
    near("a-tree-gets", kind("tail-short-of-the-insert-boundary", _END, "A tree's tail is only the last window.",
        new=_with_config(keep_insert_boundary=False))),
    near("free-lists-paged", kind("run-contiguous-at-the-source-only", _END, "Only the source pages can end a run.",
        transfer_blocks=_takes_the_targets_to_follow)),
    near("32-bits", kind("page-offset-wraps-at-32-bits", _END, "A page times its item length is an int32.",
        transfer_blocks=_wraps_at_32_bits)),
    near("a-prompt-arrives", kind("item-is-one-token", _END, "The reported item is a token and not a page.",
        get_contiguous_buf_infos=lambda call: (*(infos := call())[:2], [n // call.subject._page for n in infos[2]]))),

    near("extra-rows", against("transfer.allocate-ahead", _END, "A refusal keeps its row.",
        pre_alloc=then(_keeps_a_row))),
    near("window-edges", alone("transfer.tail", _END, "Every position gets a window slot.",
        new=_for("swa", lambda allocator: setattr(
            allocator, "alloc_extend_swa_tail", lambda *batch: allocator.alloc_extend(*batch[:-1]))))),
    against("transfer.pages", _END, "The destination's pages come in reverse.",
        destination_pages=gives(lambda pages: pages._replace(page_indices=pages.page_indices[::-1]))),
    near("traffic/window", alone("transfer.chunks", _END, "A partly filled page is sent at once, and not again.",
        send_kv=_sends_as(_to_the_page_edge))),
    near("window-edges", alone("transfer.state-pages", _END, "Full pages are named in the window buffers.",
        new=_for("swa", _translates_windows_by("translate_kv_indices_for_transfer")))),
    against("transfer.runs", _END, "No pages are joined.",
        group_concurrent_contiguous=lambda call: tuple(pages[:, None].tolist() for pages in call.args)),
    against("transfer.blocks", _END, "Every buffer is given the first one's item length.",
        transfer_blocks=lambda call: call(call[0], call[1], call[2][:1] * len(call[2]))),
    against("transfer.in-bounds", _END, "The buffers' addresses are offsets from 0.",
        get_contiguous_buf_infos=gives(lambda infos: ([at - min(infos[0]) for at in infos[0]], *infos[1:]))),
    near("free-lists-unified", alone("transfer.held-in-place", _END, "The move gate is ignored.",
        new=_for("unified", lambda allocator: setattr(allocator, "set_disagg_move_gate", lambda _: None)))),
    near("free-lists", alone("transfer.reads-back", _END, "The last buffer gets no block.",
        transfer_blocks=lambda call: call(*(each[:-1] for each in call.args[:3])))),
    near("free-lists", alone("transfer.nothing-else", _END, "The padding page is copied too.",
        transfer_blocks=_with_the_padding_page)),

    against("table.extra-rows", "pool.decode_req_to_token", "`clear` forgets the extra rows.",
        clear=then(_forgets_the_extra_rows)),
]
# fmt: on
