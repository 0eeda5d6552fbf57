"""The calls of speculative decoding's index functions, as a trace has them. The table and the pool are the stage's."""

from types import SimpleNamespace
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from kvconform.conformance.lifecycle.speculative import rules
from kvconform.conformance.lifecycle.speculative.stage import INDEX_DTYPES, Stage
from kvconform.contract import IllegalCallError
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import GUARD, Context
from kvconform.engine.errors import BadInputError, expect
from kvconform.engine.values import Indices, Value

UNSET = -7
"""What an output holds before a call."""
MAX_OUTPUT = 1 << 24

Size = Annotated[int, msgspec.Meta(ge=-1, le=1 << 16)]


class _Call(Operation, frozen=True):
    """Builds a call's tensors from the fields of the same names."""

    def slots(self, context: Context, name: str = "out_cache_loc") -> Tensor:
        return context.slots(name, getattr(self, name))

    def lengths(self, context: Context, *names: str, in_a_server: str = "int64") -> list[Tensor]:
        dtype = in_a_server if context.config.widths == "server" else context.config.widths
        return [context.integers(name, flat(getattr(self, name)), dtype) for name in names]

    def counts(self, context: Context, *names: str) -> list[Tensor]:
        return self.lengths(context, *names, in_a_server="int32")

    def result(self, context: Context, slots: Tensor) -> Indices:
        """Either width of integer is right. Any other dtype stays, so that the comparison names it."""
        expect(self.rule, "the result is a tensor", True, isinstance(slots, Tensor))
        return Indices(slots.long() if slots.dtype in INDEX_DTYPES else slots, page_size=context.config.page_size)


def flat(values: list[int] | list[list[int]]) -> list[int]:
    return [value for each in values for value in (each if isinstance(each, list) else [each])]


class _Output:
    """A vector for a call to fill, between two guards."""

    def __init__(self, call: _Call, context: Context, size: int, dtype: torch.dtype = torch.int64) -> None:
        _check_size(size)
        self._rule, self._page_size = call.rule, context.config.page_size
        self._memory = torch.full((max(size, 0) + 2 * GUARD,), UNSET, device="cpu").to(context.device, dtype)
        self._guards = self._read_guards()
        self.tensor = self._memory[GUARD:-GUARD]

    def _read_guards(self) -> list[int]:
        return [*self._memory[:GUARD].tolist(), *self._memory[-GUARD:].tolist()]

    def value(self) -> Indices:
        strays = sum(old != new for old, new in zip(self._guards, self._read_guards(), strict=True))
        expect(self._rule, "entries written around the output", 0, strays)
        return Indices(self.tensor.cpu().long(), page_size=None if self.tensor.dtype == torch.bool else self._page_size)


def _check_size(size: int) -> None:
    if size > MAX_OUTPUT:
        raise BadInputError(f"a result of {size} slots is past the limit of {MAX_OUTPUT}")


class WriteKv(Operation, frozen=True):
    """A model's forward pass, which writes KV to these slots. It calls none of the functions."""

    op, rule = "write_kv", rules.READS_BACK
    slots: list[Int]
    tokens: list[Int]

    def run(self, subject: Stage, context: Context) -> None:
        if len(self.slots) != len(self.tokens):
            raise IllegalCallError(f"{len(self.slots)} slots cannot take {len(self.tokens)} tokens")
        subject.pool.tokens.update(zip(self.slots, self.tokens, strict=True))


class Reserve(_Call, frozen=True):
    op, rule = "assign_req_to_token_pool_func", rules.RESERVE
    req_pool_indices: list[Int]
    start_offset: list[Int]
    end_offset: list[Int]
    out_cache_loc: list[Int]

    def run(self, subject: Stage, context: Context) -> None:
        (rows,) = self.lengths(context, "req_pool_indices")
        starts, ends = self.counts(context, "start_offset", "end_offset")
        subject.functions.assign_req_to_token_pool_func(
            rows, subject.req_to_token, starts, ends, self.slots(context), len(rows)
        )


class ReadRuns(_Call, frozen=True):
    """The result is cut after the runs, as the rest is undefined."""

    op, rule, returns = "assign_extend_cache_locs_func", rules.WINDOW, True
    req_pool_indices: list[Int]
    start_offset: list[Int]
    end_offset: list[Int]
    draft_token_num: Size

    def run(self, subject: Stage, context: Context) -> Value:
        rows, starts, ends = self.lengths(context, "req_pool_indices", "start_offset", "end_offset")
        _check_size(size := len(rows) * self.draft_token_num)
        slots = subject.functions.assign_extend_cache_locs_func(
            rows, subject.req_to_token, starts, ends, len(rows), self.draft_token_num, context.device
        )
        expect(self.rule, "the shape of the result", [size], list(getattr(slots, "shape", ())))
        return self.result(context, slots[: sum(self.end_offset) - sum(self.start_offset)])


class ReadWindows(_Call, frozen=True):
    op, rule, returns = "assign_extend_cache_locs_uniform_func", rules.WINDOW, True
    req_pool_indices: list[Int]
    start_offset: list[Int]
    draft_token_num: Size

    def run(self, subject: Stage, context: Context) -> Value:
        rows, starts = self.lengths(context, "req_pool_indices", "start_offset")
        _check_size(len(rows) * self.draft_token_num)
        slots = subject.functions.assign_extend_cache_locs_uniform_func(
            rows, subject.req_to_token, starts, len(rows), self.draft_token_num, context.device
        )
        return self.result(context, slots)


class ReadContiguous(_Call, frozen=True):
    op, rule, returns = "assign_draft_cache_locs_contiguous_func", rules.BRANCHES, True
    req_pool_indices: list[Int]
    seq_lens: list[Int]
    topk: Size
    num_cols: Size

    def run(self, subject: Stage, context: Context) -> Value:
        rows, seq_lens = self.lengths(context, "req_pool_indices", "seq_lens")
        out = _Output(self, context, len(rows) * self.topk * self.num_cols)
        subject.functions.assign_draft_cache_locs_contiguous_func(
            rows, subject.req_to_token, seq_lens, out.tensor, self.topk, self.num_cols
        )
        return out.value()


class PrepareDraft(_Call, frozen=True):
    op, rule, returns = "prepare_draft_cache_locs", rules.BRANCHES, True
    req_pool_indices: list[Int]
    seq_lens: list[Int]
    topk: Size
    num_steps: Size

    def run(self, subject: Stage, context: Context) -> Value:
        rows, seq_lens = self.lengths(context, "req_pool_indices", "seq_lens")
        _check_size(len(rows) * self.topk * max(self.num_steps, context.config.page_size))
        page_size, runs = context.config.page_size, []
        for row, seq_len in zip(self.req_pool_indices, self.seq_lens, strict=False):
            tail = seq_len % page_size
            span = tail + self.num_steps
            runs.append((row, seq_len - tail, seq_len - tail + (self.topk - 1) * (span + -span % page_size) + span))
        subject.reserved(runs)
        slots = subject.functions.prepare_draft_cache_locs(
            subject.pool, rows, subject.req_to_token, seq_lens, self.topk, self.num_steps, page_size
        )
        return {"out_cache_loc": self.result(context, slots), **subject.pool.settle(rules.TAIL_COPY)}


class CopyTails(_Call, frozen=True):
    """Its argument `rows` is a copy of these rows of the table."""

    op, rule, returns = "duplicate_prefix_tail_to_draft_branches", rules.TAIL_COPY, True
    req_pool_indices: list[Int]
    prefix_base: list[Int]
    last_page: list[Int]
    num_new_pages: list[Int]
    topk: Size

    def run(self, subject: Stage, context: Context) -> Value:
        if not all(0 <= row < len(subject.req_to_token) for row in self.req_pool_indices):
            raise IllegalCallError("a row is outside the table")
        page_size = context.config.page_size
        _check_size(len(self.req_pool_indices) * self.topk * page_size)
        requests = zip(self.req_pool_indices, self.prefix_base, self.num_new_pages, strict=False)
        subject.reserved([(row, base, base + self.topk * count * page_size) for row, base, count in requests])
        rows = subject.req_to_token[context.integers("req_pool_indices", self.req_pool_indices)]
        bases, lengths, num_pages = self.lengths(context, "prefix_base", "last_page", "num_new_pages")
        subject.functions.duplicate_prefix_tail_to_draft_branches(
            subject.pool, rows, bases, lengths, num_pages, self.topk, page_size
        )
        return subject.pool.settle(self.rule)


class _Accepting(_Call, frozen=True):
    returns = True
    accept_index: list[list[Int]]
    out_cache_loc: list[Int]

    def matrix(self, context: Context) -> Tensor:
        if len(widths := {len(path) for path in self.accept_index}) > 1:
            raise BadInputError("the rows of accept_index differ in length")
        return self.counts(context, "accept_index")[0].view(len(self.accept_index), max(widths, default=0))


class FillAccepted(_Accepting, frozen=True):
    op, rule = "fill_accept_out_cache_loc_func", rules.SOURCES

    def run(self, subject: Stage, context: Context) -> Value:
        indices = self.matrix(context)
        out = _Output(self, context, indices.numel())
        subject.functions.fill_accept_out_cache_loc_func(indices, self.slots(context), out.tensor, indices.numel())
        return out.value()


class MoveAccepted(_Accepting, frozen=True):
    op, rule = "move_accept_tokens_to_target_kvcache", rules.MOVE
    num_correct_drafts: list[Int]
    req_pool_indices: list[Int]
    seq_lens: list[Int]

    def is_reused(self, row: int) -> bool:
        """Says whether this row has gone to a new request since the verify step, and so no longer has the window."""
        return False

    def run(self, subject: Stage, context: Context) -> Value:
        self._check_windows(subject)
        rows, seq_lens = self.lengths(context, "req_pool_indices", "seq_lens")
        table = SimpleNamespace(req_to_token=subject.req_to_token)
        batch = SimpleNamespace(
            req_to_token_pool=table, req_pool_indices=rows, seq_lens=seq_lens, out_cache_loc=self.slots(context)
        )
        (num_correct,) = self.counts(context, "num_correct_drafts")
        subject.functions.move_accept_tokens_to_target_kvcache(batch, self.matrix(context), num_correct, subject.pool)
        return subject.pool.settle(self.rule)

    def _check_windows(self, stage: Stage) -> None:
        """A move may take its targets from the rows or from the windows, so a scenario must keep those the same."""
        if len(self.req_pool_indices) != len(self.seq_lens):
            raise BadInputError("req_pool_indices and seq_lens differ in length")
        stage.check_distinct(self.out_cache_loc)
        width, rest = divmod(len(self.out_cache_loc), len(self.seq_lens) or 1)
        requests = enumerate(zip(self.req_pool_indices, self.seq_lens, strict=True))
        runs = {at: (row, start, start + width) for at, (row, start) in requests if not self.is_reused(row)}
        if not rest and stage.reserved([*runs.values()]) != [self.out_cache_loc[at * width :][:width] for at in runs]:
            raise BadInputError("out_cache_loc is not the slots that follow each request's prefix")


class MoveAfterReuse(MoveAccepted, frozen=True):
    """The same call, once some of its rows have new requests. A move that reads the table must leave this out."""

    op = "move_after_row_reuse"
    reused_rows: list[Int]

    def is_reused(self, row: int) -> bool:
        return row in self.reused_rows


class FillFronts(_Call, frozen=True):
    """The output has an entry for each slot of `out_cache_loc`."""

    op, rule, returns = "fill_front_out_cache_loc_func", rules.TARGETS, True
    num_front: list[Int]
    out_cache_loc: list[Int]

    def run(self, subject: Stage, context: Context) -> Value:
        (num_front,), out = self.counts(context, "num_front"), _Output(self, context, len(self.out_cache_loc))
        subject.functions.fill_front_out_cache_loc_func(num_front, self.slots(context), out.tensor)
        return out.value()


class CountSpare(_Call, frozen=True):
    op, rule, returns = "get_src_tgt_cache_loc", rules.SPARE, True
    seq_lens: list[Int]
    out_cache_loc: list[Int]
    accept_index: list[Int]
    num_correct_drafts: list[Int]
    draft_token_num: Size

    def run(self, subject: Stage, context: Context) -> Value:
        (seq_lens,) = self.lengths(context, "seq_lens")
        indices, num_correct = self.counts(context, "accept_index", "num_correct_drafts")
        sources, targets, num_spare = subject.functions.get_src_tgt_cache_loc(
            seq_lens, self.slots(context), indices, num_correct, self.draft_token_num, context.config.page_size
        )
        return {
            "src_cache_loc": self.result(context, sources),
            "tgt_cache_loc": self.result(context, targets),
            "to_free_num_slots": Indices(self.result(context, num_spare).tensor, "request {}".format),
        }


class SplitWindows(_Call, frozen=True):
    """Each output is just long enough."""

    op, rule, returns = "get_target_cache_loc", rules.TARGETS, True
    num_correct_drafts: list[Int]
    to_free_num_slots: list[Int]
    out_cache_loc: list[Int]
    num_verify_tokens: Size

    def run(self, subject: Stage, context: Context) -> Value:
        targets = _Output(self, context, sum(self.num_correct_drafts) + len(self.num_correct_drafts))
        spare = _Output(self, context, sum(self.to_free_num_slots))
        (num_correct,) = self.counts(context, "num_correct_drafts")
        (num_spare,) = self.lengths(context, "to_free_num_slots")
        subject.functions.get_target_cache_loc(
            targets.tensor, spare.tensor, num_correct, num_spare, self.slots(context), self.num_verify_tokens
        )
        return {"tgt_cache_loc": targets.value(), "to_free_slots": spare.value()}


class AlignMask(_Call, frozen=True):
    """A flag is 0 or 1. The result is the mask after the call."""

    op, rule, returns = "align_evict_mask_to_page_size", rules.SPARE, True
    seq_lens: list[Int]
    evict_mask: list[Int]
    num_draft_tokens: Size

    def run(self, subject: Stage, context: Context) -> Value:
        (seq_lens,), mask = self.lengths(context, "seq_lens"), _Output(self, context, len(self.evict_mask), torch.bool)
        mask.tensor.copy_(torch.tensor(self.evict_mask, dtype=torch.bool, device="cpu"))
        subject.functions.align_evict_mask_to_page_size(
            seq_lens, mask.tensor, context.config.page_size, self.num_draft_tokens
        )
        return mask.value()


class FilterFinished(_Call, frozen=True):
    """The output is just long enough."""

    op, rule, returns = "filter_finished_cache_loc_kernel", rules.TARGETS, True
    tgt_cache_loc: list[Int]
    num_correct_drafts: list[Int]
    num_accept_tokens_filter: list[Int]

    def run(self, subject: Stage, context: Context) -> Value:
        out = _Output(self, context, sum(self.num_accept_tokens_filter))
        num_correct, num_kept = self.counts(context, "num_correct_drafts", "num_accept_tokens_filter")
        targets = self.slots(context, "tgt_cache_loc")
        subject.functions.filter_finished_cache_loc_kernel(out.tensor, targets, num_correct, num_kept)
        return out.value()


ALL: list[type[Operation]] = [
    *(WriteKv, Reserve, ReadRuns, ReadWindows, ReadContiguous, PrepareDraft, CopyTails),
    *(FillAccepted, FillFronts, MoveAccepted, MoveAfterReuse, CountSpare, SplitWindows, AlignMask, FilterFinished),
]
