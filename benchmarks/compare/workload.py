"""A long prefill-only replay. It is too long to repeat, or to run on the reference."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kvconform.adapters.sglang.caches.direct import Direct, direct
from kvconform.benchmarks.compare.session import Session
from kvconform.benchmarks.job import WrongResultError
from kvconform.benchmarks.jobs.workloads import whole_pages
from kvconform.benchmarks.timing import clock, waiter
from kvconform.contract.caches.configs import RadixConfig
from kvconform.engine.errors import BadInputError
from kvconform.scheduling.requests import Request, read_requests, synthetic_requests
from kvconform.workload import prefill

POOL_POWER = 23
PAGE_SIZES = (1, 16, 64)
_SYNTHETIC_REQUESTS = 6000
_TURN = 50
"""The backends take turns of this many requests."""


class Replay(NamedTuple):
    name: str
    num_requests: int
    page_size: int
    own: float
    """Seconds for a request, on average."""
    rival: float | str


def read(path: Path | None) -> list[Request]:
    """Raises BadInputError before anything has been timed."""
    source = islice(synthetic_requests(0, 1 << 15), _SYNTHETIC_REQUESTS) if path is None else read_requests(path)
    if not (requests := [request for _, request in source]):
        raise BadInputError("the file has no request")
    return requests


def measure(session: Session, name: str, requests: list[Request]) -> Iterator[Replay]:
    """It runs on the backends whose short replay has matched the reference. They must also agree on this one."""
    if race := session.races.get("workload/prefill-only"):
        backends = [session.backend, *([session.rival] if session.rival and race.speedup else [])]
        for page_size in PAGE_SIZES:
            config = RadixConfig(size=1 << POOL_POWER, page_size=page_size)
            if not any(backend.unsupported(config) for backend in backends):
                yield _replay(session, [direct(each.create(config)) for each in backends], name, requests)


def _replay(session: Session, caches: list[Direct], name: str, requests: list[Request]) -> Replay:
    page_size = caches[0].tree.page_size
    now, wait = clock(session.backend.device), waiter(session.backend.device)
    seconds = [0.0] * len(caches)
    for first, turn in _turns(requests):
        prompts, figures = [whole_pages(request, page_size) for request in turn], []
        for at, cache in enumerate(caches):
            start = now()
            figures.append([prefill(cache, tokens)[:3] for tokens in prompts])
            wait()
            seconds[at] += (now() - start) / len(requests)
        if figures[0] != figures[-1]:
            raise WrongResultError(f"{name}: hits or evictions differ in requests {first + 1} to {first + len(turn)}")
    return Replay(name, len(requests), page_size, seconds[0], seconds[1] if len(seconds) > 1 else "")


def _turns(requests: list[Request]) -> Iterator[tuple[int, list[Request]]]:
    return ((first, requests[first : first + _TURN]) for first in range(0, len(requests), _TURN))
