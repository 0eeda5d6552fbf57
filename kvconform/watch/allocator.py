"""Follows a token, paged or window allocator, and holds it to the reference."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import numpy as np
from torch import Tensor

from kvconform.contract import IllegalCallError, SwaConfig
from kvconform.contract.allocators import Segment
from kvconform.engine.trace import TraceStep
from kvconform.recording import state
from kvconform.watch import rules
from kvconform.watch.findings import Moment
from kvconform.watch.journal import Array, Journal, Reading, ranges
from kvconform.watch.pages import Pages
from kvconform.watch.taps import Group, Observer, Taps
from kvconform.watch.twin import Twin, trace_of_a_double_free, trace_of_an_allocation
from kvconform.watch.window import Window

After = Callable[[Any], None]
_FULL, _WINDOW, _BOTH, _FULL_POOL = range(4)
"""What a free gives back. The last is a free on the full pool inside a window allocator."""


class AllocatorWatch:
    """Its taps have SGLang's argument names, as a caller may use keywords."""

    def __init__(self, allocator: Any, journal: Journal, taps: Taps) -> None:
        self._allocator, self._journal = allocator, journal
        self._config = config = state.config_of(allocator)
        self.pages = Pages(journal, "page", config.size, config.page_size)
        self.window = Window(journal, self.pages, config.size_swa) if isinstance(config, SwaConfig) else None
        self._pools = [self.pages, *([self.window.pages] if self.window else [])]
        if self._sizes() != [pool.count * config.page_size for pool in self._pools]:
            raise ValueError("some of the allocator's pages are in use before the first request")
        self._start_over()
        observers: dict[str, Observer] = {
            "alloc": self._alloc,
            "alloc_extend": self._alloc_extend,
            "alloc_decode": self._alloc_decode,
            "free_group_begin": partial(self._group, True),
            "free_group_end": partial(self._group, False),
            "set_full_to_swa_mapping": self._set_mapping,
            "clear_full_to_swa_mapping": self._set_mapping,
            "clear": self._clear,
        }
        observers |= self._frees("free", _BOTH)
        observers |= self._frees("free_full", _FULL) | self._frees("free_swa", _WINDOW) if self.window else {}
        taps.add(allocator, observers, group := Group())
        if self.window and hasattr(allocator, "full_attn_allocator"):
            taps.add(allocator.full_attn_allocator, self._frees("free", _FULL_POOL), group)

    def _start_over(self) -> None:
        self._twin: Twin | None = Twin(self._config)
        """It is None from the first difference until a flush, as the free lists then differ for good."""
        self._in_group = False
        self._surplus = [0] * len(self._pools)
        """For each pool, how many more free pages the allocator counts than the ledger, as far as that is reported."""
        self._wrong_size: Moment | None = None
        self._unnamed: list[Callable[[], None]] = []
        """Findings about new pages, which wait until the rows have said whose those are."""
        self.freed: list[Array] = []
        """The full pages that were freed since the rows were last checked."""

    # The taps

    def _alloc(self, need_size: int) -> After:
        size = int(need_size) // self._config.page_size * self._config.page_size
        return self._allocation("alloc", lambda: np.array([[0], [size], [-1]]))

    def _alloc_extend(
        self,
        prefix_lens: Tensor,
        prefix_lens_cpu: Tensor,
        seq_lens: Tensor,
        seq_lens_cpu: Tensor,
        last_loc: Tensor,
        *_: Any,
        **__: Any,
    ) -> After:
        reads = [self._journal.read(tensor) for tensor in (prefix_lens_cpu, seq_lens_cpu, last_loc)]
        return self._allocation("alloc_extend", lambda: [read.values for read in reads])

    def _alloc_decode(
        self, seq_lens: Tensor, seq_lens_cpu: Tensor, last_loc: Tensor | None, req_to_token_write: Any = None
    ) -> After:
        ends = self._journal.read(seq_lens_cpu)
        last = self._journal.read(state.last_slots(seq_lens, last_loc, req_to_token_write))
        return self._allocation("alloc_decode", lambda: [ends.values - 1, ends.values, last.values])

    def _allocation(self, name: str, batch: Callable[[], Any]) -> After:
        journal, moment = self._journal, self._journal.moment()

        def after(result: Tensor | None) -> None:
            pools = [] if result is None else [result]
            if self.window and result is not None:
                mapping = self._allocator.full_to_swa_index_mapping
                pools.append(mapping[result.clamp(0, len(mapping) - 1)])
            journal.later(self._apply_allocation, name, moment, batch, [*map(journal.read, pools)])
            journal.later(self._compare_sizes, moment, self._sizes())

        return after

    def _frees(self, name: str, side: int) -> dict[str, Observer]:
        def segments(segments: list[Segment]) -> After:
            return self._free(name + ("_segment" if side == _WINDOW else "_segments"), side, segments)

        return {
            name: lambda free_index: self._free(name, side, [(free_index, 0)]),
            f"{name}_segment": lambda free_index, start_pos: segments([(free_index, start_pos)]),
            f"{name}_segments": segments,
        }

    def _free(self, name: str, side: int, segments: list[Segment]) -> After:
        pieces = [(self._journal.read(slots), int(start_pos)) for slots, start_pos in segments if slots.numel()]
        return self._note(self._apply_free, name, side, pieces) if pieces else lambda _: None

    def _group(self, begins: bool) -> After:
        return self._note(self._apply_group, begins, is_a_change=False)

    def _set_mapping(self, full_indices: Tensor, swa_indices: Tensor | None = None) -> After:
        tensors = [full_indices] if swa_indices is None else [full_indices, swa_indices]
        return self._note(self._apply_mapping, [*map(self._journal.read, tensors)])

    def _clear(self) -> After:
        if self._allocator.size_full != self._config.size:
            raise ValueError("the allocator was resized")
        return self._note(self._apply_clear)

    def _note(self, apply: Callable[..., None], *arguments: Any, is_a_change: bool = True) -> After:
        """Notes the call before it is made, so that one which raises is checked too."""
        journal, moment = self._journal, self._journal.moment(of_a_request=is_a_change)
        journal.later(apply, moment, *arguments, is_a_change=is_a_change)
        return lambda _: journal.later(self._compare_sizes, moment, self._sizes(), is_a_change=False)

    def _sizes(self) -> list[int]:
        if self.window is None:
            return [self._allocator.available_size()]
        return [self._allocator.full_available_size(), self._allocator.swa_available_size()]

    # The ledger's side

    def _apply_allocation(self, name: str, moment: Moment, batch: Callable[[], Any], results: list[Reading]) -> None:
        (starts, ends, last), page_size = batch(), self._config.page_size
        opens = ranges(starts, ends) % page_size == 0
        due = self._on_twin(moment, Twin.take, int(opens.sum()))
        slots = [result.values for result in results]
        last_slots = [last]
        if self.window:
            last_slots.append(self.window.peer[self.pages.of(last)] * page_size + last % page_size)

        def trace() -> bytes | None:
            lengths = {"prefix_lens": starts.tolist(), "seq_lens": ends.tolist(), "last_loc": last.tolist()}
            lengths = {key: value for key, value in lengths.items() if name == "alloc_extend" or key != "prefix_lens"}
            step = TraceStep(name, {"need_size": len(opens)} if name == "alloc" else lengths)
            step.returns = slots[0].tolist() if slots else None
            return due and trace_of_an_allocation(self._config, step, due, last, last_slots[-1])

        if not slots or len(slots[0]) != len(opens):
            if slots or (not self._in_group and opens.sum() <= min(pool.num_free for pool in self._pools)):
                gives = f"gives {len(slots[0])} slots" if slots else "is refused"
                self._differs(moment, f"{name} {gives}, and the reference gives {len(opens)} slots", trace())
            if not slots:
                return
            opens, due = slots[0] % page_size == 0, None
        is_grown = ends > starts
        firsts = ((ends - starts).cumsum() - (ends - starts))[is_grown]
        for at, (pool, seen) in enumerate(zip(self._pools, slots, strict=True)):
            pages = pool.of(seen[opens])
            wanted = seen
            if due:
                wanted = np.concatenate([seen[:1], seen[:-1]]) + 1
                wanted[firsts] = last_slots[at][is_grown] + 1
                wanted[opens] = due[at] * page_size
            if not due or not np.array_equal(seen, wanted):
                self._examine(pool, pages, seen, wanted, moment, trace if at == 0 else lambda: None)
            pool.take(pages, moment)
        self._journal.status.pages += len(pages)
        if self.window:
            self.window.map(self.pages.of(slots[0][opens]), pages, moment)

    def _examine(
        self, pool: Pages, pages: Array, seen: Array, wanted: Array, moment: Moment, trace: Callable[[], bytes | None]
    ) -> None:
        """Looks at an allocation that the reference has not confirmed."""
        distinct, times = np.unique(pages, return_counts=True)
        doubled, wrong = distinct[pool.used[distinct] | (times > 1)], np.flatnonzero(seen != wanted)
        if listed := pool.unreported(doubled):
            page, rule = listed[0], rules.TWO_OWNERS
            message = f"page {page} is handed out while it is in use"
            took = msgspec.structs.replace(pool.took[page] or moment, request=pool.taker[page])
        elif len(wrong):
            page, rule, took = int(pool.of(wanted[wrong[:1]])[0]), rules.ALLOCATOR, None
            page = page if pool.used[page] else int(pool.of(seen[wrong[:1]])[0])
            message = f"element {wrong[0]} of an allocation is slot {seen[wrong[0]]}, where the reference gives "
            message += f"slot {wanted[wrong[0]]}"
        if len(doubled):
            pool.corrupt(doubled)
        if listed or len(wrong):
            self._twin = None
            more: dict[str, Any] = {
                "pages": [page],
                "took": took,
                "lost": moment,
                "trace": trace() if len(wrong) else None,
            }
            self._unnamed.append(lambda: self._journal.report(rule, pool.taker[page], message, **more))

    def _apply_free(self, moment: Moment, name: str, side: int, pieces: list[tuple[Reading, int]]) -> None:
        pages = self.pages.of(np.concatenate([slots.values for slots, _ in pieces]))
        pages = np.unique(pages) if self._config.page_size > 1 else pages
        is_legal = side == _WINDOW or self.pages.release(pages, moment, partial(trace_of_a_double_free, self._config))
        if side != _WINDOW:
            self.freed.append(pages)
        if self.window and side in (_WINDOW, _BOTH):
            is_legal &= self.window.release(pages, moment)
        elif self.window:
            self.window.expect_none(pages, moment)
        if not is_legal:
            self._twin = None
        arguments = [(slots.values, start_pos) if "segment" in name else slots.values for slots, start_pos in pieces]
        self._on_twin(moment, Twin.free_in_full_pool if side == _FULL_POOL else Twin.call, name, *arguments)

    def _apply_group(self, moment: Moment, begins: bool) -> None:
        self._in_group = begins
        self._on_twin(moment, Twin.call, "free_group_begin" if begins else "free_group_end")

    def _apply_mapping(self, moment: Moment, reads: list[Reading]) -> None:
        assert self.window is not None
        full, firsts = np.unique(self.pages.of(reads[0].values), return_index=True)
        peers = self.window.pages.of(reads[1].values[firsts]) if len(reads) > 1 else np.zeros_like(full)
        self.window.map(full, peers, moment)
        name = "set_full_to_swa_mapping" if len(reads) > 1 else "clear_full_to_swa_mapping"
        self._on_twin(moment, Twin.call, name, *(read.values for read in reads))

    def _apply_clear(self, moment: Moment) -> None:
        self.name_findings()
        self.pages.clear()
        if self.window:
            self.window.clear()
        self._start_over()

    def _on_twin(self, moment: Moment, method: Callable[..., Any], *arguments: Any) -> Any:
        if self._twin is None:
            return None
        self._journal.status.compared_calls += 1
        try:
            return method(self._twin, *arguments)
        except IllegalCallError as error:
            self._differs(moment, f"the reference refuses this call: {error}")
            return None

    def _differs(self, moment: Moment, message: str, trace: bytes | None = None) -> None:
        self._twin = None
        self._journal.report(rules.ALLOCATOR, moment.request, message, trace, lost=moment)

    def _compare_sizes(self, moment: Moment, sizes: list[int]) -> None:
        counted = [
            (pool.num_free + more) * pool.page_size for pool, more in zip(self._pools, self._surplus, strict=True)
        ]
        if not self._in_group and self._wrong_size is None and sizes != counted:
            self._wrong_size, self._twin = moment, None

    # The checks

    def name_findings(self) -> None:
        for report in self._unnamed:
            report()
        self._unnamed.clear()

    def check(self) -> None:
        """Is for the end of a batch. Only a wrong size makes it read the allocator's free lists."""
        moment, self._wrong_size = self._wrong_size, None
        if moment is None:
            return
        lists: list[Any] = [None] * len(self._pools)
        with suppress(TypeError):
            lists = state.free_lists(self._allocator)
        for at, (pool, size) in enumerate(zip(self._pools, self._sizes(), strict=True)):
            findings, surplus = self._journal.status.findings, size // pool.page_size - pool.num_free
            if lists[at] is not None:
                self._compare_free_list(pool, [*lists[at][0], *lists[at][1]], moment)
            is_explained = pool.is_corrupt or self._journal.status.findings > findings
            if surplus != self._surplus[at] and not is_explained:
                due = (pool.num_free + self._surplus[at]) * pool.page_size
                self._differs(moment, f"{size} slots are available, where the reference has {due}")
            self._surplus[at] = size // pool.page_size - pool.num_free

    def _compare_free_list(self, pool: Pages, free: list[int], moment: Moment) -> None:
        times = np.bincount(pool.of(np.array(free, np.int64) * pool.page_size), minlength=pool.count + 1)
        lost = np.flatnonzero(~pool.used & (times == 0))
        pool.report_each(rules.LEAK, lost[lost > 0], "{} freed, and missing from the free list", by_loser=True)
        doubled = np.flatnonzero(times > ~pool.used)
        pool.report_each(rules.TWO_OWNERS, doubled, "{} in the free list twice, or there and in use", by_loser=True)
        if len(doubled):
            pool.corrupt(doubled)
