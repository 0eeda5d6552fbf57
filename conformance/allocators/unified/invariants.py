"""What holds for any correct unified allocator, wherever it puts its pages."""

import numpy as np
import torch

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators import rules
from kvconform.conformance.allocators.invariants import PlainInvariants, slots_of
from kvconform.conformance.allocators.ledger import Ledger, Span
from kvconform.conformance.allocators.unified import operations as unified
from kvconform.conformance.allocators.unified.layout import SideLayout, sides
from kvconform.contract.allocators.unified import UnifiedSwaConfig
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import BrokenRuleError, Difference, expect
from kvconform.engine.values import Value


class UnifiedInvariants(PlainInvariants):
    """The ledger is that of the virtual pages."""

    def __init__(self, config: UnifiedSwaConfig) -> None:
        super().__init__(config)
        self._config = config
        self._full, self._window = sides(config)
        self.pool = Ledger("pool", self._full.pages[0] * config.page_size, config.page_size)
        self.ledgers = {}  # No available size counts the free virtual pages.
        self._with_window: set[int] = set()

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        owned_before = self.pool.in_use()
        super().check(operation, name, result, before, after)
        if isinstance(operation, op.Clear):
            self.pool.clear()
        in_use = self.pool.in_use()
        self._with_window = (self._with_window & in_use) | (in_use - owned_before)
        old = [_bindings(before, side) for side in (self._full, self._window)]
        if isinstance(operation, unified.Transfer):
            for giver, taker in zip(self._pages(operation.incoming), self._pages(operation.indices), strict=True):
                self._with_window ^= {giver, taker}
                old[1][taker] = old[1].pop(giver)
        new = [_bindings(after, side) for side in (self._full, self._window)]
        for side, due, was, now in zip((self._full, self._window), (in_use, self._with_window), old, new, strict=True):
            expect(rules.UNIFIED_BOUND, f"pages wrongly bound or unbound in {side.table}", [], sorted(due ^ now.keys()))
            self._check_places(side, sorted(now.values()))
            _check_bytes(side, was, now, before, after)
        if all(new):
            window_end = (max(new[1].values()) + 1) * self._window.page_bytes
            shared = max(window_end - min(new[0].values()) * self._full.page_bytes, 0)
            expect(rules.UNIFIED_DISJOINT, "bytes by which the sides cross", 0, shared)
        if isinstance(operation, op.Translate):
            self._check_translation(operation, result, after)

    def fits(self, operation: Operation, spans: list[Span]) -> bool:
        """Only a lack of room that no compaction can mend is a reason to refuse."""
        count = self.pool.pages_for(spans)
        full, window = len(self.pool.in_use()) + count, len(self._with_window) + count
        if count and (full > len(self._full.pages) or window > len(self._window.pages)):
            return False
        return not count or (
            (self._window.pages[window - 1] + 1) * self._window.page_bytes
            <= self._full.pages[full - 1] * self._full.page_bytes
        )

    def release(self, operation: Operation, before: State) -> None:
        if isinstance(operation, op.FreeSwa):
            self._with_window -= set(self._pages(operation.indices))
        elif isinstance(operation, op.Free | op.FreeFull | op.FreeSegment | op.FreeSegments):
            self.pool.give_back(slots_of(operation), self.in_group)

    def end_group(self, before: State) -> None:
        super().end_group(before)
        self.pool.release_held()

    def _pages(self, slots: list[int]) -> list[int]:
        return list(dict.fromkeys(slot // self.pool.page_size for slot in slots))

    def _check_places(self, side: SideLayout, pages: list[int]) -> None:
        expect(rules.UNIFIED_DISJOINT, f"distinct pages in {side.table}", len(pages), len(set(pages)))
        expect(
            rules.UNIFIED_DISJOINT, f"unusable pages in {side.table}", [], [at for at in pages if at not in side.pages]
        )
        if not self._config.lazy_compaction:
            expect(
                rules.UNIFIED_PACKED, f"holes in {side.table}", [], sorted(set(side.pages[: len(pages)]) - set(pages))
            )

    def _check_translation(self, operation: op.Translate, result: Value, state: State) -> None:
        page_size, on_full = self.pool.page_size, isinstance(operation, unified.TranslateFull)
        slots = torch.tensor(operation.indices, dtype=torch.int64)
        pages = state[(self._full if on_full else self._window).table].tensor[slots // page_size]
        rows = pages * page_size * (1 if on_full else 2 * self._config.swa_layers) + slots % page_size
        expect(rules.UNIFIED_TRANSLATE, "result", torch.where(pages < 0, 0, rows).tolist(), result.tensor.tolist())


def _bindings(state: State, side: SideLayout) -> dict[int, int]:
    return dict(state[side.table].to_json(digest=False))


def _check_bytes(side: SideLayout, was: dict[int, int], now: dict[int, int], before: State, after: State) -> None:
    kept = sorted(was.keys() & now.keys())

    def content(state: State, table: dict[int, int]) -> np.ndarray:
        data: np.ndarray = state["buffer"].tensor.numpy()
        return data[: len(data) - len(data) % side.page_bytes].reshape(-1, side.page_bytes)[[table[at] for at in kept]]

    for at in np.flatnonzero((content(before, was) != content(after, now)).any(axis=1)):
        page = kept[at]
        due = f"the bytes that physical page {was[page]} had"
        raise BrokenRuleError(
            rules.UNIFIED_BYTES, Difference(f"virtual page {page} of {side.table}", due, "other bytes")
        )
