"""Faults of speculative decoding's index functions: one for each rule, and the kinds that public reports describe."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kvconform.faults.fault import Call, Fault, Hook, against, alone, kind, near, then

_NAME = "speculative.indices"


def _changes(place: int, change: Callable[[Any], Any]) -> Hook:
    """The call gets `change(argument)` for its argument at this place."""
    return lambda call: call(*call.args[:place], change(call[place]))


def _moves(change: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Hook:
    """The pool gets `change(targets, sources)` in place of the pairs of the accepted tokens."""

    def hook(call: Call) -> None:
        pool = SimpleNamespace(move_kv_cache=lambda *pairs: call[3].get_kvcache().move_kv_cache(*change(*pairs)))
        call(*call.args[:3], SimpleNamespace(get_kvcache=lambda: pool))

    return hook


def _in_blocks(size: int) -> Hook:
    """Runs are packed from the front of the output again after each block of so many requests."""

    def hook(call: Call) -> None:
        for start in range(0, len(call[1]), size):
            call(call[0], *(each[start : start + size] for each in call.args[1:4]))

    return hook


def _as_if_equal(call: Call) -> None:
    table, rows, starts, ends, out = call.args
    for request, part in enumerate(out.tensor_split(len(rows))):
        if (ends - starts)[request] <= len(part) > 0:
            call(table, *(each[request : request + 1] for each in (rows, starts, ends)), part)


def _by_step(call: Call, _: None) -> None:
    out, topk, num_steps = call.args[3:6]
    out.copy_(out.view(-1, topk, num_steps).transpose(1, 2).flatten().clone())


def _reads_the_table(call: Call) -> None:
    batch, accept_index = call[0], call[1]
    positions = batch.seq_lens[:, None] + torch.arange(accept_index.shape[1])
    cells = batch.req_to_token_pool.req_to_token[batch.req_pool_indices[:, None], positions * (accept_index >= 0)]
    call[3].get_kvcache().move_kv_cache(cells[accept_index >= 0], batch.out_cache_loc[accept_index[accept_index >= 0]])


def _keeps_the_holes(call: Call) -> None:
    indices = call[0].flatten()
    call[2].copy_(torch.where(indices >= 0, call[1][indices], call[2]))


def _over_reads(call: Call) -> None:
    indices, batch_size = call[1], len(call[1])
    call(call[0], indices.as_strided((batch_size, len(call[0].out_cache_loc) // batch_size), indices.stride()))


def _frees_from_the_token(call: Call) -> tuple[Tensor, ...]:
    return (*call()[:2], call[4] - call[3] - 1)


def _kind(name: str, part_of_id: str, text: str, **hooks: Hook) -> Fault:
    return near(part_of_id, kind(name, _NAME, text, **hooks))


# fmt: off
_OF_RULES = [
    against("speculative.reserve", _NAME, "Each request's slots go to the row of its place in the batch.",
        kernel__write_runs=_changes(1, lambda rows: torch.arange(len(rows)))),
    against("speculative.window", _NAME, "A window starts one position early.",
        assign_extend_cache_locs_uniform_func=_changes(2, lambda starts: (starts - 1).clamp(min=0))),
    against("speculative.branches", _NAME, "Branches follow each other with no gap at every page size.",
        kernel__read_branches=_changes(6, lambda _: 1)),
    against("speculative.tail-copy", _NAME, "The whole page is copied, and not only the prefix's part of it.",
        duplicate_prefix_tail_to_draft_branches=lambda call: call(*call.args[:3], call[3] * 0 + call[6])),
    against("speculative.sources", _NAME, "An accept index of -1 leaves a hole in the sources.",
        fill_accept_out_cache_loc_func=_keeps_the_holes),
    against("speculative.targets", _NAME, "The rest of the output is zeroed.",
        fill_front_out_cache_loc_func=lambda call: call(call[0], call[1], call[2].zero_())),
    against("speculative.move", _NAME, "Targets and sources are swapped.",
        move_accept_tokens_to_target_kvcache=_moves(lambda targets, sources: (sources, targets))),
    against("speculative.spare", _NAME, "The mask is left as it is, whatever the page size.",
        align_evict_mask_to_page_size=_changes(2, lambda _: 1)),
    alone("speculative.reads-back", _NAME, "The accepted tokens are not moved.",
        move_accept_tokens_to_target_kvcache=lambda call: None),
    alone("speculative.others-keep", _NAME, "The move's targets are one slot early.",
        move_accept_tokens_to_target_kvcache=_moves(lambda targets, sources: ((targets - 1).clamp(min=0), sources))),
    alone("speculative.branch-pages", _NAME, "No branch gets the prefix's partial page.",
        kernel__tail_copies=then(lambda _, pairs: pairs[0].zero_())),
    alone("speculative.whole-pages", _NAME, "Slots are spare from the last accepted token on, and not from its page.",
        get_src_tgt_cache_loc=_frees_from_the_token),
]

_KINDS = [
    _kind("draft-slots-by-step", "/story/", "A draft's slots go by step and then by branch.",
        kernel__read_branches=then(_by_step)),
    _kind("branch-of-one-page", "/every-partial-page", "The partial page is copied as if each branch had one page.",
        kernel__tail_copies=lambda call: call(*call.args[:4], torch.ones_like(call[4]))),
    _kind("accept-indices-over-read", "/story/", "As many accept indices are read as the windows have slots.",
        move_accept_tokens_to_target_kvcache=_over_reads),
    _kind("bonus-token-not-moved", "/story/", "The move has a target for each correct draft, and so one too few.",
        move_accept_tokens_to_target_kvcache=_changes(2, lambda counts: counts - 1)),
    _kind("move-padding-left-unset", "/story/", "The sources past the last accepted token are whatever memory held.",
        move_accept_tokens_to_target_kvcache=_moves(lambda to, of: (to, of.masked_fill(to == 0, 2**40)))),
    _kind("move-targets-from-a-reused-row", "/story/", "Targets are read from a row that a new request has taken.",
        move_accept_tokens_to_target_kvcache=_reads_the_table),
    _kind("ragged-windows-at-a-stride", "/story/", "Runs of unequal length are laid out as if they were equal.",
        kernel__read_runs=_as_if_equal),
    _kind("reserve-of-one-block", "/window-of-130", "A reserve writes at most 1,024 slots of a request.",
        kernel__write_runs=lambda call: call(*call.args[:3], torch.minimum(call[3], call[2] + 1024))),
    _kind("packing-restarts-each-block", "/batch-of-257", "The running total starts anew after 256 requests.",
        kernel__read_runs=_in_blocks(256)),
    _kind("draft-slots-through-float32", "/past-24-bits", "Accepted slots pass through float32.",
        kernel__pack_accepted=_changes(1, lambda slots: slots.float().long())),
    replace(_kind("accepted-count-on-the-host", "/story/", "The move waits for the number of accepted tokens.",
        kernel__pack_accepted=then(lambda call, _: int((call[0] >= 0).sum()))), device="sim-cuda"),
]
# fmt: on

FAULTS = [*(near("/story/", fault) for fault in _OF_RULES), *_KINDS]
