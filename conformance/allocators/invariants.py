"""What holds for any correct allocator, whatever order it hands pages out in."""

import numpy as np

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators import rules
from kvconform.conformance.allocators.ledger import Ledger, Numbers, Span
from kvconform.conformance.allocators.snapshot import Start
from kvconform.contract.configs import AllocatorConfig, SwaConfig
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import expect
from kvconform.engine.values import Value


def spans_of(operation: Operation) -> list[Span]:
    """What an allocation asks for. Other operations ask for nothing."""
    match operation:
        case op.Alloc(need_size):
            return [Span(0, need_size, -1)]
        case op.AllocExtend():
            return list(map(Span, operation.prefix_lens, operation.seq_lens, operation.last_loc))
        case op.AllocDecode(seq_lens, last_loc):
            return [Span(length - 1, length, last) for length, last in zip(seq_lens, last_loc, strict=True)]
    return []


def slots_of(operation: Operation) -> list[int]:
    if isinstance(operation, op.FreeSegments):
        return [slot for piece in operation.segments for slot in piece.indices]
    return getattr(operation, "indices", [])


class PlainInvariants:
    def __init__(self, config: AllocatorConfig) -> None:
        self.pool = Ledger("pool", config.size, config.page_size)
        self.ledgers = {"available_size": self.pool}
        self.in_group = False

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        if spans := spans_of(operation):
            expect(rules.REFUSAL, "refused", not self.fits(operation, spans), result is None)
            if result is not None:
                self.allocate(operation, spans, result.tensor.numpy(), before, after)
        elif isinstance(operation, Start):
            for ledger, free in zip(self.ledgers.values(), operation.pools, strict=True):
                ledger.own([*set(range(1, ledger.capacity + 1)) - free.pages()])
        elif isinstance(operation, op.GroupBegin):
            self.in_group = True
        elif isinstance(operation, op.GroupEnd | op.Clear):
            self.end_group(before)
            for ledger in self.ledgers.values() if isinstance(operation, op.Clear) else ():
                ledger.clear()
        else:
            self.release(operation, before)
        for observation, ledger in self.ledgers.items():
            ledger.check_available(after[observation])

    def fits(self, operation: Operation, spans: list[Span]) -> bool:
        return self.pool.fits(spans)

    def allocate(self, operation: Operation, spans: list[Span], slots: Numbers, before: State, after: State) -> None:
        self.pool.hand_out(spans, slots)

    def release(self, operation: Operation, before: State) -> None:
        if isinstance(operation, op.Free | op.FreeSegment | op.FreeSegments):
            self.pool.give_back(slots_of(operation), self.in_group)

    def end_group(self, before: State) -> None:
        self.in_group = False
        for ledger in self.ledgers.values():
            ledger.release_held()


class SwaInvariants(PlainInvariants):
    """The window pool's pages are followed through the mapping, as a caller would."""

    group_holds_peers = True

    def __init__(self, config: SwaConfig) -> None:
        super().__init__(config)
        self.window = Ledger("window pool", config.size_swa, config.page_size)
        self.ledgers = {"full_available_size": self.pool, "swa_available_size": self.window}
        self._still_mapped: list[int] = []
        self._unmaps_at_once = config.free_rule == "page_start" and self.group_holds_peers
        self.group_holds_peers &= config.group_holds_peers()

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        super().check(operation, name, result, before, after)
        mapping = after["swa_mapping"].tensor.numpy()
        expect(rules.MAPPING, "swa_mapping at keys 0 and -1", [0, -1], mapping[[0, -1]].tolist())
        if isinstance(operation, op.Translate):
            expect(rules.MAPPING, "result", mapping[operation.indices].tolist(), result.tensor.tolist())
        if not self.in_group and isinstance(operation, op.Free | op.FreeSegment | op.FreeSegments | op.FreeSwa):
            expect(rules.MAPPING, "peers of the freed pages", [], self._peers(slots_of(operation), after))

    def fits(self, operation: Operation, spans: list[Span]) -> bool:
        return self.pool.fits(spans) and self.window.fits(_in_window(operation, spans))

    def allocate(self, operation: Operation, spans: list[Span], slots: Numbers, before: State, after: State) -> None:
        self.pool.hand_out(spans, slots)
        old, new = before["swa_mapping"].tensor.numpy(), after["swa_mapping"].tensor.numpy()
        spans = [span._replace(last_slot=int(old[span.last_slot])) for span in _in_window(operation, spans)]
        mapped = slots[len(slots) - sum(stop - start for start, stop, _ in spans) :]
        self.window.hand_out(spans, new[mapped])

    def release(self, operation: Operation, before: State) -> None:
        slots = slots_of(operation)
        if isinstance(operation, op.FreeSwa):
            self.window.give_back(self._peers(slots, before), self.in_group and self.group_holds_peers)
        elif isinstance(operation, op.FreeFull | op.FreeFullSegments):
            self.pool.give_back(slots, self.in_group)
        elif isinstance(operation, op.Free | op.FreeSegment | op.FreeSegments):
            self.pool.give_back(slots, self.in_group)
            if self._unmaps_at_once:
                self.window.give_back(self._peers(slots, before), self.in_group)
            else:
                self._still_mapped += slots
            if not self.in_group:
                self.end_group(before)

    def end_group(self, before: State) -> None:
        self.window.give_back(self._peers(self._still_mapped, before), hold=False)
        self._still_mapped = []
        super().end_group(before)

    def _peers(self, slots: list[int], state: State) -> list[int]:
        page_size = self.pool.page_size
        pages = np.array(sorted({slot // page_size for slot in slots}), dtype=np.int64)
        peers = state["swa_mapping"].tensor.numpy()[pages[:, None] * page_size + np.arange(page_size)]
        return list(peers[peers > 0].tolist())


def _in_window(operation: Operation, spans: list[Span]) -> list[Span]:
    return [Span(0, operation.swa_tail_len, -1)] if isinstance(operation, op.AllocExtendSwaTail) else spans
