"""Measures jobs on a backend and its rival."""

import sys
from dataclasses import dataclass, field

from kvconform.benchmarks.compare.rivals import InterpretedError
from kvconform.benchmarks.job import Job, Trial, WrongResultError
from kvconform.benchmarks.timing import least_times, peak_bytes, plain_copy, time_growth
from kvconform.contract import Backend
from kvconform.engine.errors import UnsupportedError

GROWTH = 10
_THROUGH_THE_ADAPTER = ("lifecycle", "speculative.", "workload/serve")
"""The adapter builds SGLang's requests or batches in each call of these jobs, so their time is not SGLang's."""


@dataclass
class Race:
    """Times are in seconds. A rival that was not timed has the reason in place of its time."""

    job: Job
    own: float
    rival: float | str
    copy: float | None
    """Of a plain copy of the same bytes."""
    growth: tuple[float, float] | None = None
    """Of time and of peak memory, at `GROWTH` times the size."""

    @property
    def speedup(self) -> float | None:
        return None if isinstance(self.rival, str) else self.rival / self.own


@dataclass
class Session:
    backend: Backend
    rival: Backend | None
    seconds: float
    """Of rounds, for each time."""
    races: dict[str, Race] = field(default_factory=dict)

    def run(self, job: Job) -> None:
        """Adds to `races`, if the backend supports the job."""
        print(job.id, file=sys.stderr, flush=True)
        try:
            self.races[job.id] = self._race(job)
        except UnsupportedError as error:
            print(f"  unsupported: {error}", file=sys.stderr)

    def _race(self, job: Job) -> Race:
        device, due = self.backend.device, job.due(self.backend)
        trials = {"own": (own := job.checked(self.backend, due))}
        if isinstance(rival := self._rival(job, due), Trial):
            trials["rival"] = rival
        if own.num_bytes:
            trials["copy"] = plain_copy(own, device)
        times = dict(zip(trials, least_times(list(trials.values()), device, self.seconds), strict=True))
        race = Race(job, times["own"], rival if isinstance(rival, str) else times["rival"], times.get("copy"))
        if device.type == "cpu":  # A GPU is idle at the smaller size, and its memory is not what is counted.
            larger = job.resized(job.size * GROWTH).on(self.backend)
            race.growth = time_growth(own, larger, GROWTH, device), peak_bytes(larger) / max(peak_bytes(own), 1)
        return race

    def _rival(self, job: Job, due: list[object]) -> Trial | str:
        if self.rival is None:
            return ""
        if self.rival.name == "sglang" and job.id.startswith(_THROUGH_THE_ADAPTER):
            return "needs the adapter"
        try:
            same_rules = self.rival.profile == self.backend.profile
            return job.checked(self.rival, due if same_rules else job.due(self.rival))
        except InterpretedError:
            return "interpreted"
        except UnsupportedError:
            return "unsupported"
        except Exception as error:  # The rival's own faults are no reason to lose the other figures.
            print(f"  {self.rival.name}: {type(error).__name__}: {error}", file=sys.stderr)
            return "wrong result" if isinstance(error, WrongResultError) else "raises"
