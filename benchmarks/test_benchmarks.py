"""One pytest-benchmark item for each job and backend."""

import math
from functools import cache

import pytest
import torch

from kvconform.backends import OPTIMIZED
from kvconform.benchmarks.job import WrongResultError
from kvconform.benchmarks.jobs import JOBS
from kvconform.benchmarks.timing import clock, waiter
from kvconform.contract import BackendUnavailableError
from kvconform.engine.errors import UnsupportedError
from kvconform.worker.choice import Choice, choices

_load = cache(Choice.load)


def pytest_generate_tests(metafunc):
    """Without `--backend`, the backends are those that run on hardware here."""
    options, chosen = metafunc.config.option, []
    for choice in choices(options, OPTIMIZED):
        try:
            if _load(choice).mode == "hardware" or options.backend or options.impl:
                chosen.append(choice)
        except BackendUnavailableError as error:
            if options.backend or options.impl:
                pytest.fail(f"backend {choice.name}: {error}", pytrace=False)
    items = [pytest.param(choice, job, id=f"{choice.name}-{job.id}") for job in JOBS.values() for choice in chosen]
    metafunc.parametrize(("choice", "job"), items)


def test_speed(benchmark, pytestconfig, choice, job):
    backend = _load(choice)
    if backend.mode != "hardware" and benchmark.enabled:
        pytest.skip(f"{choice.name} is {backend.mode} here, so it is not timed; --benchmark-disable checks its results")
    try:
        trial = job.checked(backend, job.due(backend))
    except UnsupportedError as error:
        pytest.skip(f"unsupported: {error}")
    except WrongResultError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    wait = waiter(backend.device)

    def call():
        trial.call()
        wait()

    def restore():
        if trial.restore:
            trial.restore()
        wait()

    benchmark.group = job.id.partition("/")[0]
    benchmark.extra_info.update(work=str(job), device=str(backend.device), threads=torch.get_num_threads())
    now = clock(backend.device)
    started = now()
    call()
    restore()
    seconds = now() - started
    rounds = math.ceil(float(pytestconfig.option.benchmark_max_time) / max(seconds, 1e-5))
    benchmark.pedantic(call, setup=restore, rounds=max(rounds, pytestconfig.option.benchmark_min_rounds))
