"""The same allocation and free, in pools of growing size."""

from collections.abc import Callable
from functools import partial

from kvconform.benchmarks.compare.plot import Line
from kvconform.benchmarks.compare.session import Session
from kvconform.benchmarks.jobs.allocators import alloc_and_free
from kvconform.benchmarks.timing import least_times
from kvconform.contract import PagedConfig, TokenConfig
from kvconform.contract.configs import AllocatorConfig

POWERS = range(17, 24)
TITLE = "Allocate and free 512 slots"
_CONFIGS: dict[str, Callable[..., AllocatorConfig]] = {
    "allocator.token": TokenConfig,
    "allocator.paged": partial(PagedConfig, page_size=16),
}


def measure(session: Session) -> list[Line]:
    """Of the allocators whose job has been checked and timed. All sizes of one line take turns."""
    lines = []
    for component, config in _CONFIGS.items():
        if race := session.races.get(f"{component}/alloc-free"):
            for backend in (session.backend, session.rival if race.speedup else None):
                if backend is not None:
                    trials = [alloc_and_free(config(size=1 << power)).on(backend) for power in POWERS]
                    seconds = dict(zip(POWERS, least_times(trials, backend.device, session.seconds), strict=True))
                    kind = component.partition(".")[2]
                    lines.append(Line(f"{backend.name}, {kind}", seconds, backend is session.rival, kind == "paged"))
    return lines
