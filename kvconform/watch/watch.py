"""The watch on one rank: its parts, and the order in which a batch is checked."""

import time
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from kvconform.watch import rules
from kvconform.watch.allocator import AllocatorWatch
from kvconform.watch.findings import LOG, Folder
from kvconform.watch.journal import Journal
from kvconform.watch.pages import UNTIL_REUSE
from kvconform.watch.rows import RowWatch
from kvconform.watch.sliding import Sliding
from kvconform.watch.taps import Taps
from kvconform.watch.tree import TreeWatch

_SECONDS_BETWEEN_SAVES = 1


class Watch:
    """Only the constructor raises. A later error ends the watch, is written to its folder, and leaves the server be.

    `tree` is None for a server that shares no prefixes.
    """

    def __init__(self, folder: Folder, allocator: Any, table: Any, tree: Any, window_size: int | None = None) -> None:
        self.folder, self.taps = folder, Taps(self._stop)
        self._journal = journal = Journal(folder, table.req_to_token.device)
        self._allocator = AllocatorWatch(allocator, journal, self.taps)
        self._pages, window = self._allocator.pages, self._allocator.window
        self._tree = None if tree is None else TreeWatch(tree, self._pages, journal, self.taps)
        self._rows = RowWatch(table, self._allocator, self._tree, journal, self.taps)
        self._sliding = window and Sliding(self._rows, self._pages, window, window_size or 0)
        self._saved, self._had_beams = 0.0, False

    def batch_starts(self, reqs: Sequence[Any]) -> None:
        """Is called when a batch has its slots, and before the model runs."""
        self.taps.guarded(self._start, reqs)

    def batch_ends(self, running: Iterable[Any]) -> None:
        """Is called when a batch's results have been applied, with the requests that the scheduler will go on with."""
        self.taps.guarded(self._end, running)

    def idles(self, running: Iterable[Any]) -> None:
        """Is called when there is no batch to run. A flush or an abort may have happened since the last one."""
        if self._journal or self._rows.holders:
            self.taps.guarded(self._check, running)
        self.folder.save()

    def server_ends(self) -> None:
        """Checks the calls of a batch that was cut short. Pages may be between owners, so it looks for no leak."""
        self.taps.guarded(self._journal.play)
        self.taps.guarded(self._allocator.name_findings)
        self.folder.save()

    def _start(self, reqs: Sequence[Any]) -> None:
        self._had_beams |= bool(self._rows.beams)
        self._rows.read(reqs)

    def _end(self, running: Iterable[Any]) -> None:
        self.folder.status.steps += 1
        self.folder.status.beam_steps += self._had_beams
        self._check(running)
        self._journal.step += 1
        if time.monotonic() > self._saved + _SECONDS_BETWEEN_SAVES:
            self._saved = time.monotonic()
            self.folder.save()

    def _check(self, running: Iterable[Any]) -> None:
        rows, tree, pages = self._rows, self._tree, self._pages
        num_holders = len(rows.holders)
        rows.end_all_but(set(map(id, running)))
        rows.read(None)
        whole = tree.read_if_due() if tree else None
        self._journal.play()
        self._allocator.check()
        if tree:
            tree.check_pages(whole)
            if tree.has_changed or rows.ended or len(rows.holders) < num_holders:
                tree.check_locks([*(holder.req for holder in rows.holders.values()), *rows.beams], rows.ended)
        rows.ended.clear()
        ownerless = pages.ownerless()
        if self._had_beams:
            pages.excused[ownerless] |= UNTIL_REUSE
        self._had_beams = bool(rows.beams)
        pages.report_each(rules.LEAK, ownerless, "{} in use, and in no running request's row nor in the tree")
        if self._sliding and self._allocator.window:
            self._allocator.window.check()
            self._sliding.check()

    def _stop(self, error: Exception) -> None:
        place = traceback.extract_tb(error.__traceback__)[-1]
        self.folder.status.stopped = f"{type(error).__name__}: {error} ({Path(place.filename).name}:{place.lineno})"
        self.folder.save()
        LOG.error("kvconform: the watch has stopped, and the server goes on", exc_info=error)
