"""The targets of the backend triton on a GPU."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from kvconform.benchmarks.compare.session import Session
from kvconform.benchmarks.compare.text import Target, all_of, faster, times
from kvconform.benchmarks.job import Job, Trial
from kvconform.benchmarks.timing import least_times, plain_copy
from kvconform.contract import Backend

_CALLS = [f"allocator.paged/{name}" for name in ("extend", "decode", "free", "free-segment")]
_ROWS = ["pool.mha/store", "pool.mha/move", "pool.mla/store", "pool.mla/gather-parts", "pool.mla/move"]
_CAPTURED = [
    *("pool.mha/store", "pool.mha/store-fp8", "pool.mla/store", "pool.mla/store-parts"),
    *("compressor.decode_plan/ratio-4", "compressor.decode_plan/ratio-128"),
]
_TOKENS = (1, 16, 256, 4096, 16384)
_LEAST_SHARE = 0.85


def targets(session: Session) -> Iterator[Target]:
    races = session.races
    for name in filter(races.__contains__, _CALLS):
        yield faster(f"`{name}`", 2, races[name].own, races[name].rival)
    for name in filter(races.__contains__, _ROWS):
        yield from _rows(session, races[name].job)
    for name in filter(races.__contains__, _CAPTURED):
        outcome = replayed(session.backend, races[name].job) if session.backend.device.type == "cuda" else ("", None)
        yield Target(f"`{name}`", "replays from a CUDA graph", *outcome)


def _rows(session: Session, job: Job) -> Iterator[Target]:
    backend, outcomes = session.backend, {}
    for tokens in _TOKENS:
        sized = job.resized(tokens)
        trial = sized.checked(backend, sized.due(backend))
        assert trial.by_indexing is not None
        trials = [trial, replace(trial, call=trial.by_indexing), plain_copy(trial, backend.device)]
        own, indexing, copy = least_times(trials, backend.device, session.seconds)
        outcomes[f"size {tokens}"] = times(indexing / own), own <= indexing
    target = f"{_LEAST_SHARE:.0%} of a copy's bandwidth"
    yield Target(f"`{job.id}`, {tokens:,} tokens", target, f"{copy / own:.0%}", copy / own >= _LEAST_SHARE)
    yield all_of(f"`{job.id}`, {_TOKENS[0]} to {tokens:,} tokens", "no slower than PyTorch indexing", outcomes)


def replayed(backend: Backend, job: Job) -> tuple[str, bool]:
    """What a replay of the job's call gives, and whether that is right."""
    try:
        replace(job, make=partial(_graphed, job)).checked(backend, job.due(backend))
    except Exception as error:  # A call that waits for the device fails inside the CUDA runtime.
        return f"{type(error).__name__}: {error}".partition("\n")[0], False
    return "the reference's result", True


def _graphed(job: Job, backend: Backend, size: int) -> Trial:
    """Another instance compiles the kernels. So this one's pool is written by the replay alone."""
    job.make(backend, size).call()
    trial, graph = job.make(backend, size), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = trial.call()
    return replace(trial, call=graph.replay, observe=lambda _: trial.observe(result))
