"""`kvconform compare`: times a backend beside a rival, and holds it against the speed targets."""

import argparse
import sys

import torch

from kvconform.backends import load_backend
from kvconform.benchmarks.compare import cpu_targets, gpu_targets, pool_sizes, workload
from kvconform.benchmarks.compare.plot import plot
from kvconform.benchmarks.compare.report import PLOT_FILE, report
from kvconform.benchmarks.compare.rivals import without_interpreter
from kvconform.benchmarks.compare.session import Session
from kvconform.benchmarks.job import WrongResultError
from kvconform.benchmarks.jobs import JOBS
from kvconform.contract import Backend, BackendUnavailableError
from kvconform.devices import default_device, open_device
from kvconform.engine.errors import BadInputError


def main(options: argparse.Namespace) -> int:
    try:
        return _compare(options)
    except (BackendUnavailableError, OSError) as error:
        print(f"kvconform: {error}", file=sys.stderr)
        return 2
    except BadInputError as error:
        print(error.in_file(options.workload), file=sys.stderr)
        return 2
    except WrongResultError as error:
        print(f"kvconform: {error}", file=sys.stderr)
        return 1


def _compare(options: argparse.Namespace) -> int:
    jobs = [job for job in JOBS.values() if not options.only or any(text in job.id for text in options.only)]
    if not jobs:
        print(f"kvconform: no job has {' or '.join(options.only)} in its id", file=sys.stderr)
        return 2
    requests = workload.read(options.workload)
    options.out.mkdir(parents=True, exist_ok=True)
    on_gpu = (open_device(options.device) if options.device else default_device()).type == "cuda"
    backend = _load(options.backend or ("triton" if on_gpu else "torch"), options.device, "hardware")
    rival = (
        None if options.against == "none" else _load(options.against, str(backend.device), "hardware", "interpreted")
    )
    if backend.device.type == "cpu":
        torch.set_num_threads(1)

    session = Session(backend, rival, options.seconds)
    with without_interpreter(rival):
        for job in jobs:
            session.run(job)
        lines = pool_sizes.measure(session)
        if (options.targets or backend.device.type) == "cpu":
            name = options.workload.name if options.workload else "the synthetic workload"
            targets = list(cpu_targets.targets(session, lines, workload.measure(session, name, requests)))
        else:
            targets = list(gpu_targets.targets(session))
    if not session.races:
        raise BackendUnavailableError(f"backend {backend.name} supports none of the jobs")

    text = report(session, targets, lines)
    print(text, end="")
    (options.out / "comparison.md").write_text(text, encoding="utf-8")
    if lines:
        (options.out / PLOT_FILE).write_text(plot(pool_sizes.TITLE, lines), encoding="utf-8")
    return int(any(target.met is False for target in targets))


def _load(name: str, device: str | None, *modes: str) -> Backend:
    try:
        backend = load_backend(name, device)
    except BackendUnavailableError as error:
        raise BackendUnavailableError(f"backend {name}: {error}") from error
    if backend.mode not in modes:
        raise BackendUnavailableError(f"backend {name} is {backend.mode} here, so its times would mean nothing")
    return backend
