"""The command line. Each command imports what it needs, so that `--help` does not wait for torch."""

import argparse
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from kvconform import __version__
from kvconform.options import (
    DEVICE_HELP,
    add_backend_options,
    add_choice_options,
    add_compare_options,
    add_diff_options,
    add_merge_options,
    add_run_options,
)
from kvconform.verdict.folder import TRACES, clear_folder

_SUITES = {"run": "conformance", "bench": "benchmarks"}
"""The commands that are pytest on a folder of the package."""
INTERRUPTED = 130
BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    parser, words = _parser(), list(sys.argv[1:] if argv is None else argv)
    options, rest = parser.parse_known_args(words)
    options.words = words
    if rest and options.command not in _SUITES:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    sys.path.append(str(Path.cwd()))  # For `--backend module:attribute` with a module in this folder.
    if options.command in _SUITES:
        return _run(_SUITES[options.command], words[1:])
    if options.command == "replay" and options.report and (problem := _clear_report(options.report, options.files)):
        print(f"kvconform: {problem}", file=sys.stderr)
        return 2
    try:
        # A workload has nothing to clean up, and a handler could not end a call that hangs in the port's C code.
        with nullcontext() if options.command == "workload" else _signals_as_ctrl_c():
            code = int(pkgutil.resolve_name(f"kvconform.commands.{options.command.replace('-', '_')}:main")(options))
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # The reader has left, as `head` does. Python's last flush must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except KeyboardInterrupt:
        print("kvconform: interrupted", file=sys.stderr)
        return INTERRUPTED


def _clear_report(folder: Path, inputs: Sequence[Path]) -> str | None:
    """Removes an earlier report before the import of torch, as the command may be killed in that time."""
    if inside := [path for path in inputs if path.resolve().parent == (folder / TRACES).resolve()]:
        return f"{inside[0]} belongs to the report in {folder}, which would be replaced; give --report another folder"
    try:
        clear_folder(folder)
    except OSError as error:
        return str(error)
    return None


@contextmanager
def _signals_as_ctrl_c() -> Iterator[None]:
    """Lets SIGTERM and SIGHUP raise KeyboardInterrupt. One that is ignored, as under `nohup`, stays so."""
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvconform", description="Checks a KV-cache memory layer against a reference, bit for bit."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, more: str = "") -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary}. {more}", allow_abbrev=False)

    run = command("run", "Run the conformance suite", "pytest's options (-k, -n, -x, --junitxml) all work too.")
    add_run_options(run.add_argument)

    replay = command(
        "replay", "Replay traces", "Exit 0: all match. 1: a difference. 2: bad input or an unsupported component."
    )
    add = replay.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="a .jsonl or .jsonl.gz trace, or the folder of an export")
    add_backend_options(add, "reference")
    add("--report", type=Path, metavar="DIR", help="writes report.json, junit.xml, report.html and traces there")

    audit = command(
        "audit",
        "Print what a watch on a server has found, or the pages that a recording leaves held",
        "Exit 0: nothing. 1: something. 2: bad input, or nothing was watched.",
    )
    audit.add_argument("path", type=Path, metavar="PATH", help="the folder of KVCONFORM_WATCH, or a recording")

    export = command("export", "Write a profile's required cases as traces", "Exit 0: done. 2: bad input.")
    add = export.add_argument
    add("folder", type=Path, metavar="DIR", help="a new or empty folder")
    add("--profile", type=str.lower, help="whose rules hold where SGLang's releases differ (default: sglang-0.5.19)")
    add("--seed", type=int, default=0, help="seeds the generated scenarios (default: 0)")
    add("--only", action="append", default=[], metavar="TEXT", help="takes the cases with this in their id; repeatable")

    backends = command("backends", "List the backends, and whether each can run here")
    backends.add_argument("--device", help=DEVICE_HELP)

    check = command(
        "check-release",
        "List how the installed SGLang differs from the nearest known release",
        "Exit 0: each difference is explained. 1: one is not. 2: SGLang cannot be run.",
    )
    add = check.add_argument
    add("--device", help=DEVICE_HELP)
    add("--level", type=str.lower, choices=("smoke", "standard", "deep"), default="smoke", help="default: smoke")
    add("--report", type=Path, metavar="DIR", help="keeps the report of its run there")

    workload = command(
        "workload", "Run a Mooncake-format file through the scheduler", "Exit 0: done. 1: a difference. 2: bad input."
    )
    workload.add_argument("file", nargs="?", type=Path, metavar="FILE", help="default: a seeded synthetic workload")
    add = workload.add_argument
    add("--backend", default="torch", metavar="NAME", help="a backend's name, or module:attribute (default: torch)")
    add("--device", help=DEVICE_HELP)
    add("--block-size", type=int, metavar="TOKENS", help="what one hash id stands for (default: what the file implies)")
    add("--page-size", type=int, default=64, metavar="SLOTS", help="a power of two (default: 64)")
    add("--pool-size", type=int, default=1 << 20, metavar="SLOTS", help="default: 1048576")
    add(
        "--policy",
        type=str.lower,
        default="lru",
        help="lru (the default), mru, fifo, filo, lfu, priority, slru, tlru, joint_lru or state_cost",
    )
    add("--limit", type=int, metavar="N", help="only the first N requests (default: all, or 500 synthetic ones)")
    add("--seed", type=int, default=0, help="seeds the synthetic workload (default: 0)")
    add("--check", action="store_true", help="runs in lockstep with the reference")
    add("--failures", type=Path, metavar="DIR", help="where a failure's trace goes (default: kvconform-failures)")
    add("--prefill-only", action="store_true", help="one prompt at a time on the tree, with no decoding")
    add("--json", action="store_true", help="prints the figures as one JSON object")

    new = command("new-backend", "Write a small package with a backend of your own")
    new.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder; the backend takes its name")

    bench = command("bench", "Time a backend", "The options of pytest and pytest-benchmark all work too.")
    add_choice_options(bench.add_argument, "every optimized one that runs on hardware here")

    compare = command(
        "compare", "Time a backend beside SGLang", "Exit 0: no target is missed. 1: one is. 2: bad input."
    )
    add_compare_options(compare.add_argument)

    faults = command("faults", "Check that the suite catches planted faults", "Exit 1 if one survives.")
    faults.add_argument("names", nargs="*", metavar="FAULT", help="the faults to try (default: all)")
    faults.add_argument("--seed", type=int, default=0, help="seeds the generated scenarios (default: 0)")
    faults.add_argument("--json", action="store_true", help="prints one JSON object in place of the table")

    merge = command("merge", "Join the reports of a split run", "Exit 0: it passes. 1: it fails. 2: bad input.")
    add_merge_options(merge.add_argument)

    diff = command("diff", "Compare two reports", "Exit 1: a new failure, or lost coverage. 2: bad input.")
    add_diff_options(diff.add_argument)
    return parser


def _run(folder: str, words: list[str]) -> int:
    import pytest

    package = Path(__file__).parent
    suite = package / folder
    # Its own settings and root: the folder's pytest files play no part, and node ids are those of a checkout.
    settings = ["-c", str(suite / "run.ini"), "--rootdir", str(package), "-p", "kvconform.plugin"]
    return int(pytest.main([str(suite), *settings, *words]))
