"""The processes that descend from one process. They are read from /proc, so a system without it shows none."""

import ctypes
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent ends, so that none gets out of its sight."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def descendants(pid: int, spared: Collection[int] = ()) -> list[int]:
    """Gives the live processes below `pid`, other than those in `spared` and those below them."""
    children: defaultdict[int, list[tuple[int, str]]] = defaultdict(list)
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):  # It has just ended.
            state, parent = (entry / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            children[int(parent)].append((int(entry.name), state.decode()))
    found = [(pid, "")]
    for parent_pid, _ in found:
        found += [child for child in children.pop(parent_pid, ()) if child[0] not in spared]
    return [each for each, state in found[1:] if state != "Z"]


def kill_descendants(spared: Collection[int] = ()) -> None:
    """Kills this process's descendants, and then any that they started meanwhile."""
    killed: set[int] = set()
    while fresh := set(descendants(os.getpid(), spared)) - killed:
        for pid in fresh:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= fresh


def wait_for(child: int) -> int:
    """Gives the child's exit code, or minus its signal. Adopted processes that end meanwhile are reaped too."""
    while (ended := os.wait())[0] != child:
        pass
    return os.waitstatus_to_exitcode(ended[1])


def seconds_without_a_core(pid: int) -> dict[int, float]:
    """Gives, for each descendant of `pid`, how long its main thread has been ready to run and found no free core."""
    waits = {}
    for each in descendants(pid):
        with suppress(OSError, IndexError):
            waits[each] = int(Path(f"/proc/{each}/schedstat").read_bytes().split()[1]) / 1e9
    return waits
