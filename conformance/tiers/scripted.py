"""Background work, another rank and a store that do what a scenario's steps say."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvconform.contract.tiers import LANES, Lane
from kvconform.contract.tiers.group import KV
from kvconform.contract.tiers.stores import Scope


class CopyError(RuntimeError):
    """What a job raises when a scenario makes it fail, as a device would for a copy."""


class HeldJob:
    def __init__(self, lane: "deque[HeldJob]", work: Callable[[], Any]) -> None:
        self._lane, self._work = lane, work
        self._results: list[Any] = []
        self.fails = False
        """The job will move no byte, and whoever asks for its result gets a CopyError."""

    def run(self) -> None:
        self._results.append(None if self.fails else self._work())

    def done(self) -> bool:
        return bool(self._results)

    def result(self) -> Any:
        """Waiting for a held job lets it run, after the earlier ones of its lane."""
        while not self._results:
            self._lane.popleft().run()
        if self.fails:
            raise CopyError("the scenario has made this job fail")
        return self._results[0]


class HeldWork:
    """A job runs when it is submitted, unless its lane is held. So a held copy reads and writes its bytes late."""

    def __init__(self) -> None:
        self.waiting: dict[Lane, deque[HeldJob]] = {lane: deque() for lane in LANES}
        self._held: Sequence[Lane] = ()

    def submit(self, lane: Lane, work: Callable[[], Any]) -> HeldJob:
        self.waiting[lane].append(job := HeldJob(self.waiting[lane], work))
        if lane not in self._held:
            job.result()
        return job

    def hold(self, lanes: Sequence[Lane]) -> None:
        self._held = lanes
        for lane in LANES:
            if lane not in lanes:
                self.finish(lane, len(self.waiting[lane]))

    def finish(self, lane: Lane, count: int) -> None:
        for _ in range(min(count, len(self.waiting[lane]))):
            self.waiting[lane].popleft().run()


class Peer:
    """The cache is rank 1 of 2. Rank 0 gives `values`, and sets no limit on a name that is not among them."""

    rank, size = 1, 2

    def __init__(self) -> None:
        self.values: Mapping[str, int] = {}
        self.collectives: Counter[str] = Counter()

    def minimum(self, values: Mapping[str, int]) -> dict[str, int]:
        self.collectives[", ".join(values)] += 1
        return {name: min(value, self.values.get(name, value)) for name, value in values.items()}


def pool_of(scope: Scope) -> str:
    """Names the pool whose pages a scope has."""
    return scope.layout.partition(" pool=")[2].partition(" ")[0] or KV


class Disk:
    """As much of a PageStore as a cache calls."""

    def __init__(self) -> None:
        self.pages: dict[tuple[Scope, str], bytes] = {}
        self.room: int | None = None
        """How many more pages it takes."""
        self.failing = False

    def batch_exists(self, scope: Scope, keys: Sequence[str]) -> int:
        return len(self.batch_get(scope, keys))

    def batch_get(self, scope: Scope, keys: Sequence[str]) -> list[bytes]:
        self._check()
        count = next((at for at, key in enumerate(keys) if (scope, key) not in self.pages), len(keys))
        return [self.pages[scope, key] for key in keys[:count]]

    def batch_set(self, scope: Scope, keys: Sequence[str], pages: Sequence[bytes]) -> int:
        self._check()
        taken = list(zip(keys, pages, strict=True))[: self.room]
        self.pages.update({(scope, key): bytes(page) for key, page in taken})
        self.room = self.room and self.room - len(taken)
        return len(taken)

    def drop(self, key: str, torn: bool, pool: str | None) -> None:
        """Loses the pages of this key, or their second halves: in every scope, or in those of one pool."""
        for place in [place for place in self.pages if place[1] == key and pool in (None, pool_of(place[0]))]:
            page = self.pages.pop(place)
            if torn:
                self.pages[place] = page[: len(page) // 2]

    def _check(self) -> None:
        if self.failing:
            raise OSError("the scenario has switched the store off")
