"""The targets of the backend torch on one thread of a CPU, against SGLang."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

import kvconform
from kvconform.benchmarks.compare.plot import Line
from kvconform.benchmarks.compare.pool_sizes import POWERS
from kvconform.benchmarks.compare.session import GROWTH, Session
from kvconform.benchmarks.compare.text import Target, all_of, duration, faster, times
from kvconform.benchmarks.compare.workload import POOL_POWER, Replay

_SPEEDUPS = {
    "allocator.token/alloc-free": 50,
    "allocator.paged/alloc-free": 10,
    "pool.req_to_token/write-run": 1,
    "pool.req_to_token/write-cells": 1,
    "pool.mha/store": 1,
    "pool.mha/gather": 1,
    "pool.mla/store": 1,
    "pool.mla/gather": 1,
}
_REPLAY_SPEEDUP, _REPLAY_SPEEDUP_ON_RUST = 8, 2
_MOST_BY_POOL_SIZE, _MOST_BY_WORK, _HELP_SECONDS, _HOST_SECONDS = 1.5, 12, 0.5, 5e-6


def targets(session: Session, lines: list[Line], replays: Iterable[Replay]) -> Iterator[Target]:
    races = session.races
    for name, least in _SPEEDUPS.items():
        if name in races:
            yield faster(f"`{name}`: {races[name].job}", least, races[name].own, races[name].rival)
    on_rust = session.rival is not None and any("core is Rust" in note for note in session.rival.notes)
    for replay in replays:
        work = f"a request of {replay.name} ({replay.num_requests:,} in all), prefill only"
        work += f", page {replay.page_size}, pool of 2^{POOL_POWER}"
        yield faster(work, _REPLAY_SPEEDUP_ON_RUST if on_rust else _REPLAY_SPEEDUP, replay.own, replay.rival)
    for line in lines:
        if not line.is_rival:
            growth, most = line.seconds[POWERS[-1]] / line.seconds[POWERS[0]], _MOST_BY_POOL_SIZE
            work = f"{line.label}: a pool of 2^{POWERS[-1]} against one of 2^{POWERS[0]}"
            yield Target(work, f"at most {most}x the time", times(growth), growth <= most)
    others = {name: race.speedup for name, race in races.items() if race.speedup and name not in _SPEEDUPS}
    yield all_of("every other job that both run", "faster", {name: (times(x), x > 1) for name, x in others.items()})
    for at, what in enumerate(("time", "peak memory")):
        grown = {name: race.growth[at] for name, race in races.items() if race.growth}
        outcomes = {name: (times(x), x <= _MOST_BY_WORK) for name, x in grown.items()}
        yield all_of(f"{what} of every job at {GROWTH} times its size", f"at most {_MOST_BY_WORK}x", outcomes)
    if "pool.mha/store-decode" in races:
        yield from _host_times()
    seconds = min(_time_help() for _ in range(3))
    yield Target(
        "`kvconform --help`, wall time", f"under {_HELP_SECONDS} s", duration(seconds), seconds < _HELP_SECONDS
    )


def _host_times() -> Iterator[Target]:
    """They need a process of their own, as Triton cannot compile once SGLang has set up its interpreter."""
    if find_spec("triton"):
        for name, seconds in json.loads(_python("-m", "kvconform.benchmarks.host_time", "--json")).items():
            work = f"{name} on the backend triton, from the call to Triton's launcher"
            yield Target(work, f"under {duration(_HOST_SECONDS)}", duration(seconds), seconds < _HOST_SECONDS)


def _time_help() -> float:
    start = time.perf_counter()
    _python("-m", "kvconform", "--help")
    return time.perf_counter() - start


def _python(*arguments: str) -> bytes:
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    above_package = Path(kvconform.__file__).parents[1]
    return subprocess.check_output([sys.executable, *arguments], cwd=above_package, env=environment)
