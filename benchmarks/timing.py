"""Time and peak memory of a trial."""

import math
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from pathlib import Path

import torch

from kvconform.benchmarks.job import Trial

_SLOWEST_PACE = 4
"""However long a round takes, a trial has one in every fourth turn."""
_SWEEP_BYTES = 1 << 27
_SHORTEST_ROUND = 1e-4


def waiter(device: torch.device) -> Callable[[], object]:
    """A call that returns when the device has done all that it was given."""
    if device.type == "cpu":
        return lambda: None
    synchronize = torch.get_device_module(device).synchronize
    return lambda: synchronize(device)


def clock(device: torch.device) -> Callable[[], float]:
    """On a CPU it stands still while other programs have the core."""
    return time.process_time if device.type == "cpu" else time.perf_counter


def calls_per_round(trial: Trial, seconds: float) -> int:
    """Short calls that need no restore are repeated, so that reading the clock costs little."""
    return 1 if trial.restore else 1 + int(_SHORTEST_ROUND / seconds)


def least_times(trials: Sequence[Trial], device: torch.device, seconds: float, turns: int = 12) -> list[float]:
    """For each trial the least time of a call, out of rounds that take about `seconds` with their restores.

    The trials take short turns, so a slow spell of the machine falls on all of them.
    """
    now, wait = clock(device), waiter(device)
    least, spent = [math.inf] * len(trials), [0.0] * len(trials)
    for turn in range(1, turns + 1):
        for at, trial in enumerate(trials):
            owes_round = turn % _SLOWEST_PACE == 0
            while owes_round or spent[at] < seconds * turn / turns:
                calls = range(calls_per_round(trial, least[at]))
                wait()
                start = now()
                for _ in calls:
                    trial.call()
                    wait()
                least[at] = min(least[at], max(now() - start, 1e-9) / len(calls))
                if trial.restore:
                    trial.restore()
                spent[at], owes_round = spent[at] + now() - start, False
    return least


def time_growth(small: Trial, large: Trial, factor: int, device: torch.device, pairs: int = 9) -> float:
    """The median ratio of one large call to the mean of the `factor` small calls before it.

    Least times would not do: a short call fits into a quick spell of the machine, and a long one does not.
    """
    now, wait = clock(device), waiter(device)

    def timed(trial: Trial) -> float:
        start = now()
        trial.call()
        wait()
        seconds = max(now() - start, 1e-9)
        if trial.restore:
            trial.restore()
        return seconds

    def ratio() -> float:
        each = statistics.fmean(timed(small) for _ in range(factor))
        return timed(large) / each

    return statistics.median(ratio() for _ in range(pairs))


def peak_bytes(trial: Trial) -> int:
    """The most host memory that one call adds: the peak of Python and NumPy, plus that of PyTorch."""
    with _silence(), torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        tracemalloc.start()
        try:
            trial.call()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    if trial.restore:
        trial.restore()
    events = sorted((each for each in profile.kineto_results.events() if each.name() == "[memory]"), key=_start)
    return peak + max(accumulate((event.nbytes() for event in events), initial=0))


@contextmanager
def _silence() -> Iterator[None]:
    """PyTorch's profiler logs each start and stop from C++, and each free of older memory."""
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _start(event: torch._C._autograd._KinetoEvent) -> int:
    return event.start_ns()


@cache
def cache_sweep(device: torch.device) -> Callable[[], object]:
    """A call that reads enough to push all else out of the device's caches. A server's pool is never in them."""
    return torch.ones(_SWEEP_BYTES // 4, dtype=torch.int32, device=device).amax


def plain_copy(trial: Trial, device: torch.device) -> Trial:
    """Of the trial's bytes, between two buffers that exist already."""
    source, target = torch.ones(2, trial.num_bytes, dtype=torch.uint8, device=device)
    return Trial(lambda: target.copy_(source), restore=trial.restore)
