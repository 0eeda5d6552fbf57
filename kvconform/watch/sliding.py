"""Holds each running request's window pages to its window."""

from typing import Any

import numpy as np

from kvconform.watch import rules
from kvconform.watch.journal import ranges
from kvconform.watch.pages import Pages
from kvconform.watch.rows import RowWatch
from kvconform.watch.window import Window


class Sliding:
    def __init__(self, rows: RowWatch, pages: Pages, window: Window, window_size: int) -> None:
        self._rows, self._pages, self._window, self._size = rows, pages, window, window_size
        self._cursors = np.zeros(len(rows.names), np.int64)

    def check(self) -> None:
        """Is for the end of a batch, when the ledger has caught up."""
        holders = self._rows.holders
        rows, kvs = np.fromiter(holders, np.int64, len(holders)), [holder.req.kv for holder in holders.values()]
        self._check_given_up(rows, kvs)
        self._check_kept(rows, kvs)

    def _check_given_up(self, rows: Any, kvs: list[Any]) -> None:
        """The request's own pages that it counts as behind its window have no window pages."""
        pages, window = self._pages, self._window
        name = "max_evicted_seqlen" if kvs and hasattr(kvs[0], "max_evicted_seqlen") else "swa_evicted_seqlen"
        cursors = np.array([getattr(kv, name) for kv in kvs], np.int64) // pages.page_size
        moved = np.flatnonzero(cursors > self._cursors[rows])
        floors = [getattr(kvs[at], "window_evict_floor", getattr(kvs[at], "swa_evict_floor", 0)) for at in moved]
        starts = np.maximum(self._cursors[rows[moved]], -(-np.array(floors, np.int64) // pages.page_size))
        self._cursors[rows] = cursors
        if len(moved):
            firsts = rows[moved] * self._rows.copy.shape[1]
            listed = self._rows.copy.reshape(-1)[
                ranges(firsts + np.minimum(starts, cursors[moved]), firsts + cursors[moved])
            ]
            peers = window.peer[listed[~pages.in_tree[listed]]]
            window.pages.report_each(rules.LEAK, peers[peers > 0], "{} behind the request's window, and still in use")

    def _check_kept(self, rows: Any, kvs: list[Any]) -> None:
        """No page in a request's window has lost its window page."""
        pages, window = self._pages, self._window
        unmapped, window.unmapped = window.unmapped, []
        if not unmapped:
            return
        listed = np.concatenate([full for full, _ in unmapped])
        listed = listed[(pages.named[listed] > 0) & (window.peer[listed] == 0) & pages.used[listed]]
        lengths = np.zeros(len(self._cursors), np.int64)
        lengths[rows] = [kv.kv_allocated_len for kv in kvs]
        at_rows, columns = np.divmod(pages.cell[listed], self._rows.copy.shape[1])
        is_needed = (self._rows.copy[at_rows, columns] == listed) & (lengths[at_rows] > 0)
        is_needed &= (columns + 1) * pages.page_size > lengths[at_rows] - self._size
        for row in dict.fromkeys(at_rows[is_needed].tolist()):
            needed = listed[is_needed & (at_rows == row)]
            lost = next(moment for full, moment in unmapped if needed[0] in full)
            text = f"{{}} in the window of row {row}, with no window page"
            pages.report(rules.STALE_ROW, needed, text, self._rows.names[row], lost)
