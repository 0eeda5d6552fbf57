"""What must hold of any plans and any step, whatever formula made them."""

import numpy as np
import torch

from kvconform.conformance.compressor import operations as op
from kvconform.conformance.compressor import rules
from kvconform.conformance.compressor.plans import Batch, Entries, Numbers, reads_tables, ring_size, window_size
from kvconform.contract.compressor import CompressorConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import expect
from kvconform.engine.tensors import bits, to_bytes
from kvconform.engine.values import Value


class CompressorInvariants:
    def __init__(self, config: CompressorConfig) -> None:
        self._config, self._ratio, self._window = config, config.compress_ratio, window_size(config)
        self._own_pages = not reads_tables(config)
        """Each request row has whole pages, and shares none. A trace's tables need not be so."""
        self._pages: dict[tuple[int, int], int] = {}
        """From a request row and a group of tokens to its page."""
        self._writes: dict[str | None, tuple[Numbers, Numbers]] = {}
        """For each plan, the tokens that it saves and their slots."""
        self._entries: dict[str | None, dict[str, bytes]] = {}
        """For each plan that has a name, the bytes of each of its tensors."""

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        if name is not None and isinstance(operation, op.PlanDecode | op.Prefill):
            self._entries[name] = {half: to_bytes(plan.tensor) for half, plan in result.items()}
        if isinstance(operation, op.SetTables) and reads_tables(self._config):
            self._own_pages = _has_own_pages(operation, self._config.swa_page_size or 1)
            self._pages.clear()
        elif isinstance(operation, op.PlanDecode):
            entries, batch = result["plan_d"].entries(), operation.batch()
            expect(rules.EVERY_ROW, "lengths", batch.seq_lens, entries["seq_len"].tolist())
            tokens = np.arange(len(entries))
            self._check_slots(name, batch, tokens, entries, tokens, entries["write_loc"])
        elif isinstance(operation, op.Prefill):
            self._check_prefill(name, operation.batch(), result["plan_c"].entries(), result["plan_w"].entries())
        elif isinstance(operation, op.CopyPlan):
            for half, due in self._entries[operation.other].items():
                expect(rules.COPY, f"{half} has the other plan's bytes", True, to_bytes(result[half].tensor) == due)
            self._entries[operation.plan] = self._entries[operation.other]
            self._writes[operation.plan] = self._writes[operation.other]
        elif isinstance(operation, op.Compress):
            self._check_saved(operation, before["state_pool"].tensor, after["state_pool"].tensor)

    def _check_prefill(self, name: str | None, batch: Batch, compress: Entries, write: Entries) -> None:
        requests, positions = batch.tokens()
        seq_lens = np.array(batch.seq_lens)[requests]
        last = (positions % self._ratio == self._ratio - 1).nonzero()[0]
        expect(rules.EVERY_ROW, "tokens that finish a row", last.tolist(), compress["ragged_id"].tolist())
        _none(rules.EVERY_ROW, "a wrong seq_len", batch, last[compress["seq_len"] != positions[last] + 1])
        at_hand = (positions - seq_lens + np.array(batch.extend_lens)[requests] + 1)[last].clip(max=self._window)
        _none(rules.EVERY_ROW, "no whole window", batch, last[compress["buffer_len"] + at_hand != self._window])

        next_end = (seq_lens // self._ratio + 1) * self._ratio
        needed = (positions >= next_end - self._window).nonzero()[0]
        _none(rules.CONTINUES, "no write entry", batch, np.setdiff1d(needed, write["ragged_id"]))
        reads = compress["buffer_len"] > 0
        self._check_slots(name, batch, last[reads], compress[reads], write["ragged_id"], write["write_loc"])

    def _check_slots(
        self, name: str | None, batch: Batch, readers: Numbers, reads: Entries, writers: Numbers, slots: Numbers
    ) -> None:
        self._writes[name] = (writers.astype(np.int64), slots.astype(np.int64))
        if not self._own_pages:
            return
        if len(set(batch.rows)) == len(batch.rows) and ring_size(self._config) >= self._window:
            repeats = np.delete(writers, np.unique(slots, return_index=True)[1])
            _none(rules.ONE_WRITER, "the slot of an earlier token", batch, repeats)
        requests, positions = batch.tokens()
        rows, groups = np.array(batch.rows)[requests], positions // self._ratio
        for tokens, back, pages in (
            (writers, 0, slots // self._ratio),
            (readers, 0, reads["read_page_1"]),
            (readers, 1, reads["read_page_0"]),
        ):
            named = zip(
                rows[tokens].tolist(), (groups[tokens] - back).clip(min=0).tolist(), pages.tolist(), strict=True
            )
            for row, group, page in dict.fromkeys(named):
                if (earlier := self._pages.setdefault((row, group), page)) != page:
                    expect(rules.ONE_PAGE, f"page of request row {row}, position {group * self._ratio}", earlier, page)

    def _check_saved(self, operation: op.Compress, before: torch.Tensor, after: torch.Tensor) -> None:
        writers, slots = self._writes[operation.plan]
        before, after = before.flatten(0, 1), after.flatten(0, 1)
        changed = (bits(before) != bits(after)).any(dim=1).nonzero()[:, 0].numpy()
        expect(rules.SAVED, "slots that changed with no write entry", [], np.setdiff1d(changed, slots).tolist())
        written = operation.kv_score_input.tensor()[writers].to(after.dtype)
        same = (bits(after[slots]) == bits(written)) | (after[slots].isnan() & written.isnan())
        expect(rules.SAVED, "slots that do not hold their token", [], slots[~same.all(dim=1).numpy()].tolist())


def _none(rule: Rule, fault: str, batch: Batch, tokens: Numbers) -> None:
    if len(tokens):
        expect(rule, f"first token with {fault}", "none", batch.name_token(int(tokens[0])))


def _has_own_pages(tables: op.SetTables, page_size: int) -> bool:
    full_slots, mapping = np.array(tables.req_to_token, dtype=np.int64), np.array(tables.full_to_state)
    if not ((full_slots >= 0) & (full_slots < len(mapping))).all():
        return False
    slots, positions = mapping[full_slots], np.arange(full_slots.shape[1])
    firsts = slots[:, ::page_size]
    whole = (firsts % page_size == 0).all() and (
        slots == firsts[:, positions // page_size] + positions % page_size
    ).all()
    return bool(whole) and len(np.unique(firsts)) == firsts.size
