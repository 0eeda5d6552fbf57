"""What holds for any correct transfer, whichever pages its ends hand out."""

from typing import Any

import numpy as np

from kvconform.conformance.lifecycle.transfer import operations as op
from kvconform.conformance.lifecycle.transfer import rules
from kvconform.conformance.lifecycle.transfer.memory import KV, SIDE_NAMES, STATE, marks, sides
from kvconform.conformance.lifecycle.transfer.servers import Progress, window_start
from kvconform.contract.lifecycle.transfer import ROLES, Role, TransferConfig
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import expect
from kvconform.engine.values import Value


def progress_of(state: State, name: str) -> Progress:
    return Progress(**state["progress"][name])


def tail_start(config: TransferConfig, length: int) -> int | None:
    """Gives the first position that gets a window slot ahead, or None where there is no tail."""
    if config.kv != "swa" or config.page_size == 1:
        return None
    start = window_start(config, length - config.keep_insert_boundary)
    last_page = max(length - 1 - config.page_size, 0) // config.page_size * config.page_size
    return min(start, last_page) if config.keep_insert_boundary else start


def _runs(sources: list[int], targets: list[int]) -> list[tuple[int, int, int]]:
    """Gives each run's first source, its first target and its length."""
    starts = [
        at
        for at in range(len(sources))
        if not at or (sources[at - 1] + 1, targets[at - 1] + 1) != (sources[at], targets[at])
    ]
    return [(sources[at], targets[at], end - at) for at, end in zip(starts, [*starts[1:], len(sources)], strict=False)]


class TransferInvariants:
    def __init__(self, config: TransferConfig) -> None:
        self._config, self._page, self._sides = config, config.page_size, sides(config)

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        self._check_held_in_place(before, after)
        self._check_reads_back(after)
        match operation:
            case op.PreAlloc():
                self._check_pre_alloc(operation, result, before, after)
            case op.Destination(req):
                progress = progress_of(after, req)
                self._check_pages("decode", req, result, range(progress.prefix_len, progress.prompt_len), after)
            case op.Send(req):
                self._check_send(req, result, before, after)
            case op.Copy(req):
                self._check_copy(req, result, before, after)
            case op.Join(sources, targets):
                runs = _runs(sources, targets)
                due = [[list(range(run[end], run[end] + run[2])) for run in runs] for end in (0, 1)]
                expect(rules.RUNS, "result", due, result)
            case op.Blocks(sources, targets, from_addresses, to_addresses, item_lens):
                blocks = [
                    [here + source * item, there + target * item, count * item]
                    for here, there, item in zip(from_addresses, to_addresses, item_lens, strict=True)
                    for source, target, count in _runs(sources, targets) * bool(item)
                ]
                expect(rules.BLOCKS, "result", sorted(blocks), result)

    def _positions(self, progress: Progress, start: int, end: int, is_last: bool) -> list[range]:
        """Gives the positions that travel on each side when these travel on the KV side."""
        first = max(progress.prefix_len, window_start(self._config, progress.prompt_len))
        return [range(start, end), range(first, end if is_last else 0)][: len(self._sides)]

    def _pages(self, state: State, role: Role, name: str, number: int, positions: range) -> list[int]:
        places = state[f"{role}_places"][name][number]
        return [places[at] // self._page for at in positions[:: self._page]]

    def _check_pre_alloc(self, call: op.PreAlloc, slots: list[int] | None, before: State, after: State) -> None:
        progress, start = progress_of(after, call.req), call.prefix_len
        length = progress.prompt_len + max(progress.output_len - 1, 0)
        tail = tail_start(self._config, length)
        needed = [length + -length % self._page - first for first in (start, start if tail is None else tail)]
        left = [room - count for room, count in zip(before["decode_available"], needed, strict=False)]
        is_static = self._config.kv != "unified"  # What the unified allocator has room for is its own family's matter.
        fits = before["decode_free_rows"] > 0 and (min(left) >= 0 if is_static else slots is not None)
        expect(rules.ALLOCATE_AHEAD, "whether the request is taken", fits, slots is not None)
        expect(rules.ALLOCATE_AHEAD, "free rows", before["decode_free_rows"] - fits, after["decode_free_rows"])
        if slots is not None and tail is not None:
            mapped = [at for at, peer in enumerate(after["decode_places"][call.req][STATE]) if peer and at >= start]
            expect(rules.TAIL, "positions with a window slot", list(range(tail, length)), mapped)
            expect(rules.TAIL, "swa_evicted_seqlen", tail, after["decode_requests"][call.req]["swa_evicted"])
        if is_static:
            expect(
                rules.ALLOCATE_AHEAD,
                "free slots",
                left if fits else before["decode_available"],
                after["decode_available"],
            )
        if slots is not None:
            prefix = before["decode_rows"][call.lender][:start] if call.lender else []
            expect(rules.ALLOCATE_AHEAD, "the row", prefix + slots, after["decode_rows"][call.req])
            held = after["decode_requests"][call.req]
            expect(rules.ALLOCATE_AHEAD, "the lengths", [length] * 2, [held["committed"], held["allocated"]])

    def _check_send(self, name: str, result: Value, before: State, after: State) -> None:
        now = progress_of(after, name)
        positions, is_last = range(progress_of(before, name).sent, now.sent), now.stage == "sent"
        count = len(positions[:: self._page]) if positions or is_last else None
        expect(rules.CHUNKS, "the number of pages", count, result and len(result["pages"]))
        expect(rules.CHUNKS, "start_send_idx", now.sent, after["start_send_idx"][name])
        if result is not None:
            self._check_pages("prefill", name, result, positions, after)

    def _check_pages(self, role: Role, name: str, result: Value, positions: range, state: State) -> None:
        progress = progress_of(state, name)
        is_last = role == "decode" or progress.stage == "sent"
        spans = self._positions(progress, positions.start, positions.stop, is_last)
        due = [self._pages(state, role, name, number, span) for number, span in enumerate(spans)]
        expect(rules.PAGES, "pages", due[KV], result["pages"])
        expect(rules.STATE_PAGES, "state pages", due[STATE] if due[1:] and is_last else None, result["state_pages"])

    def _check_copy(self, name: str, result: Value, before: State, after: State) -> None:
        now = progress_of(after, name)
        spans = self._positions(now, progress_of(before, name).arrived, now.arrived, now.stage == "arrived")
        due = {role: before[f"{role}_memory"].tensor.numpy().copy() for role in ROLES}
        num_bytes = 0
        for number, (side, span) in enumerate(zip(self._sides, spans, strict=True)):
            pages: list[Any] = [self._pages(after, role, name, number, span) for role in ROLES]
            sources, targets = (
                np.add.outer(np.multiply(each, self._page), range(self._page)).ravel() for each in pages
            )
            due["decode"][side.bytes_of(targets)] = due["prefill"][side.bytes_of(sources)]
            num_bytes += len(targets) * side.width
        for role, vector in due.items():
            wrong = np.flatnonzero(vector != after[f"{role}_memory"].tensor.numpy())
            expect(rules.NOTHING_ELSE, f"the first wrong bytes at the {role} end", [], wrong[:4].tolist())
        expect(rules.BLOCKS, "bytes copied", num_bytes, result["bytes"])

    def _check_held_in_place(self, before: State, after: State) -> None:
        for name in before["progress"]:
            progress = progress_of(after, name)
            for role in (role for role in ROLES if progress_of(before, name).is_in_flight(role)):
                end = progress.sent if role == "prefill" else progress.prompt_len
                spans = self._positions(progress, progress.arrived, end, role == "decode" or progress.stage == "sent")
                for number, span in enumerate(spans if progress.is_in_flight(role) else ()):
                    was, now = (self._pages(state, role, name, number, span) for state in (before, after))
                    expect(rules.HELD_IN_PLACE, f"{SIDE_NAMES[number]} pages of {name} at the {role} end", was, now)

    def _check_reads_back(self, state: State) -> None:
        vector = state["decode_memory"].tensor.numpy()
        for name, places in state["decode_places"].items():
            progress = progress_of(state, name)
            spans = self._positions(progress, progress.prefix_len, progress.arrived, progress.stage == "arrived")
            for number, (side, span) in enumerate(zip(self._sides, spans, strict=True)):
                if span:
                    seen = vector[side.bytes_of(places[number][span.start : span.stop])]
                    wrong = np.flatnonzero((seen != marks(progress.seed, number, side, span.start, span.stop)).any(1))
                    where = f"positions of {name} with other {SIDE_NAMES[number]} bytes than were sent"
                    expect(rules.READS_BACK, where, [], (wrong[:8] + span.start).tolist())
