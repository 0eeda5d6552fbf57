"""What a comparison prints."""

import os
import platform
from importlib import metadata

import torch

from kvconform.benchmarks.compare.plot import Line
from kvconform.benchmarks.compare.pool_sizes import POWERS, TITLE
from kvconform.benchmarks.compare.session import GROWTH, Race, Session
from kvconform.benchmarks.compare.text import Target, duration, table, times

PLOT_FILE = "pool-size.svg"
_MET = {True: "met", False: "**missed**", None: "not measured"}


def report(session: Session, targets: list[Target], lines: list[Line]) -> str:
    names = session.backend.name, session.rival.name if session.rival else "no rival"
    header = ["job", "work", *names, "speed-up", "of a copy's bandwidth", f"time, memory at {GROWTH}x"]
    parts = [
        _setting(session),
        "### Targets",
        table(["work", "target", "measured", ""], ([*each[:3], _MET[each.met]] for each in targets)),
        "### Every job",
        table(header, map(_row, session.races.values())),
    ]
    if lines:
        rows = ([line.label, *map(duration, line.seconds.values())] for line in lines)
        sizes = table([TITLE.lower(), *(f"2^{power}" for power in POWERS)], rows)
        parts += ["### Time against pool size", f"![{TITLE}: time against pool size]({PLOT_FILE})", sizes]
    return "\n\n".join(parts) + "\n"


def _row(race: Race) -> list[str]:
    share = f"{race.copy / race.own:.0%}" if race.copy else ""
    growth = ", ".join(f"{ratio:.1f}x" for ratio in race.growth or ())
    return [
        f"`{race.job.id}`",
        str(race.job),
        duration(race.own),
        duration(race.rival),
        times(race.speedup),
        share,
        growth,
    ]


def _setting(session: Session) -> str:
    device = session.backend.device
    if device.type == "cpu":
        hardware = f"{_processor()}, one thread on {os.cpu_count()} cores, in CPU time"
    else:
        hardware = (
            f"{torch.get_device_module(device).get_device_name(device)}, in wall time with a wait after each call"
        )
    wanted = [
        "numpy",
        *(each.name for each in (session.backend, session.rival) if each and each.name in ("sglang", "triton")),
    ]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in wanted)
    load = f" Load average over the last five minutes: {os.getloadavg()[1]:.1f}." if hasattr(os, "getloadavg") else ""
    notes = "".join(
        f" In the rival, {note}." for note in (session.rival.notes if session.rival else ()) if "core" in note
    )
    return f"{hardware}. Python {platform.python_version()}, torch {torch.__version__}, {versions}.{notes}{load}"


def _processor() -> str:
    from pytest_benchmark.plugin import get_cpu_info

    return str(get_cpu_info().get("brand_raw", platform.machine()))  # type: ignore[no-untyped-call]
