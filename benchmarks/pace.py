"""A clock for regression checks on a shared machine: `--benchmark-timer=kvconform.benchmarks.pace.paced_time`.

CPU time alone is not enough there. A busy neighbour on the same core or the same memory bus slows a call by up
to a factor of two, for seconds at a time. So before each round a fixed *yardstick* is timed, and this clock runs
slower by as much as the yardstick did. Its seconds are those of a machine on which the yardsticks take their
nominal times.

CPU time does not see an accelerator. There the clock gives wall time, and each timed call waits for the device.
"""

import time
from collections.abc import Callable

import numpy as np
import torch

from kvconform.benchmarks.job import Trial
from kvconform.benchmarks.timing import cache_sweep, clock

_NOMINAL_CALLS, _NOMINAL_SWEEP = 50e-6, 15e-3
_NUMBERS = np.arange(256)
_CPU = torch.device("cpu")
_rate, _device = 1.0, _CPU


def paced_time() -> float:
    """Only the difference of two readings within one round has a meaning."""
    return clock(_device)() * _rate


def restore_and_set_pace(trial: Trial, device: torch.device = _CPU) -> None:
    """A job that is bound by memory has the sweep of the caches as its yardstick. The others have small calls."""
    global _rate, _device
    _device = device
    if device.type == "cpu" and trial.restore is cache_sweep(_CPU):
        _rate = _NOMINAL_SWEEP / _seconds(trial.restore)
        return
    if trial.restore:
        trial.restore()
    _rate = _NOMINAL_CALLS / min(_seconds(_small_calls), _seconds(_small_calls)) if device.type == "cpu" else 1.0


def _small_calls() -> None:
    for _ in range(16):
        torch.from_numpy((_NUMBERS + 1)[::2])
        sorted({number: number for number in range(16)})


def _seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return max(time.process_time() - start, 1e-9)
