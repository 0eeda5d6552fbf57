"""One pytest-benchmark item for each job and backend."""

import math
from functools import cache

import pytest
import torch

from kvconform.backends import OPTIMIZED
from kvconform.benchmarks.job import WrongResultError
from kvconform.benchmarks.jobs import JOBS
from kvconform.benchmarks.pace import paced_time, restore_and_set_pace
from kvconform.benchmarks.timing import calls_per_round, clock, least_times, waiter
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
    benchmark.group = job.id.partition("/")[0]
    benchmark.extra_info.update(work=str(job), device=str(backend.device), threads=torch.get_num_threads())
    if benchmark.enabled:
        _time(benchmark, trial, backend.device, pytestconfig.option)
    else:
        benchmark(trial.call)


def _time(benchmark, trial, device, options):
    wait, now, paced = waiter(device), clock(device), str(options.benchmark_timer).endswith(paced_time.__name__)

    def call():
        trial.call()
        wait()

    def restore():
        if paced:
            restore_and_set_pace(trial, device)
        elif trial.restore:
            trial.restore()
        wait()

    iterations = calls_per_round(trial, least_times([trial], device, 1e-3, turns=1)[0])
    start = now()
    for _ in range(iterations):
        call()
    restore()
    rounds = math.ceil(float(options.benchmark_max_time) / max(now() - start, 1e-5))
    benchmark.pedantic(call, teardown=restore, rounds=max(rounds, options.benchmark_min_rounds), iterations=iterations)
