"""Keeps the cases with huge pools from exhausting a machine's memory, which would look like a backend's crash."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from kvconform.engine.errors import UnsupportedError
from kvconform.engine.scenario import Case

MIN_MEMORY_GIB = 12


@contextmanager
def room_for(case: Case) -> Iterator[None]:
    """Waits until no other process of this user runs a huge case. Raises UnsupportedError on a small machine."""
    if not case.is_huge:
        yield
        return
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < MIN_MEMORY_GIB << 30:
        raise UnsupportedError(f"its pools need a machine with {MIN_MEMORY_GIB} GiB of memory")
    with FileLock(Path(tempfile.gettempdir(), f"kvconform-{os.getuid()}-huge.lock")):
        yield
