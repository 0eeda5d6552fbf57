"""The options of a conformance run. pytest and the command line both take them from here, without importing torch."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

TIME_LIMITS = {"smoke": 120.0, "standard": 120.0, "deep": 1200.0}
UPSTREAM = "upstream"
DEVICE_HELP = "a torch device, sim-cuda or sim-npu (default: torch's accelerator if there is one, else the CPU)"
_REPORT_HELP = "a report's folder, or its report.json"


def add_choice_options(add: Callable[..., object], default: str) -> None:
    add(
        "--backend",
        action="append",
        default=[],
        metavar="NAME",
        help=f"a name from `kvconform backends`, or module:attribute; repeatable (default: {default})",
    )
    add("--device", help=DEVICE_HELP)
    add("--profile", help="whose rules hold where SGLang's releases differ (default: the backend's)")
    add(
        "--impl",
        action="append",
        default=[],
        metavar="COMPONENT=module:Class",
        help="replaces one class of the backend, which is then sglang by default; repeatable",
    )


def add_backend_options(add: Callable[..., object], default: str) -> None:
    add_choice_options(add, default)
    add(
        "--time-limit",
        type=_seconds,
        metavar="SECONDS",
        help="for each call, and between the imports of a load (default: 120; deep: 1200; x10 if interpreted)",
    )
    add("--in-process", action="store_true", help="no worker process and no time limit, for a debugger or a profiler")
    add("--failures", type=Path, metavar="DIR", help="where the traces of failures go (default: kvconform-failures)")


def add_run_options(add: Callable[..., object]) -> None:
    add_backend_options(add, "every optimized one that can run here")
    add("--level", choices=TIME_LIMITS, default="standard", help="how many cases to run (default: standard)")
    add("--seed", type=int, default=0, help="seeds the generated scenarios (default: 0)")
    add("--workload", type=Path, metavar="FILE", help="adds scenarios with a Mooncake file's request lengths")
    add("--order", choices=("exact", "any"), default="exact", help="any: pages may be handed out in another order")
    add(
        "--waivers",
        action="append",
        default=[],
        metavar="FILE",
        help=f"a TOML file of known failures, or `{UPSTREAM}` for the installed SGLang's known defects; repeatable",
    )
    add("--shard", type=_shard, metavar="K/N", help="runs the Kth of N parts; `kvconform merge` joins their reports")
    add("--report", type=Path, metavar="DIR", help="writes report.json, junit.xml, report.html and traces there")
    _add_require(add)


def add_compare_options(add: Callable[..., object]) -> None:
    add("--backend", metavar="NAME", help="the one that is judged (default: triton on a GPU, else torch)")
    add("--against", default="sglang", metavar="NAME", help="another backend, or none (default: sglang)")
    add("--device", help=DEVICE_HELP)
    add("--targets", choices=("cpu", "gpu"), help="which targets hold (default: those of the device)")
    add("--workload", type=Path, metavar="FILE", help="a Mooncake-format file to replay (default: a synthetic one)")
    add("--only", action="append", default=[], metavar="TEXT", help="runs the jobs with this in their id; repeatable")
    add("--seconds", type=_seconds, default=0.15, help="of rounds, for each time (default: 0.15)")
    add(
        "--out",
        type=Path,
        default=Path("kvconform-speed"),
        metavar="DIR",
        help="for the tables and the plot (default: %(default)s)",
    )


def add_merge_options(add: Callable[..., object]) -> None:
    add("reports", nargs="+", type=Path, metavar="REPORT", help=_REPORT_HELP)
    add("--report", type=Path, required=True, metavar="DIR", help="where the joined report goes")
    _add_require(add)


def add_diff_options(add: Callable[..., object]) -> None:
    add("old", type=Path, metavar="OLD", help=_REPORT_HELP)
    add("new", type=Path, metavar="NEW", help=_REPORT_HELP)


def time_limit(options: argparse.Namespace, level: str) -> float | None:
    return None if options.in_process else options.time_limit or TIME_LIMITS[level]


def _add_require(add: Callable[..., object]) -> None:
    add("--require", choices=("conforms", "passes"), help="exits with 1 unless each verdict is at least this one")


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0 and up to 1000000")
    return seconds


def _shard(text: str) -> tuple[int, int]:
    part, _, parts = (word.strip() for word in text.partition("/"))
    if not (part.isdecimal() and parts.isdecimal() and 1 <= int(part) <= int(parts)):
        raise argparse.ArgumentTypeError(f"{text!r} is not K/N with K from 1 to N")
    return int(part), int(parts)
