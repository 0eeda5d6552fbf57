"""The command line. Each command imports what it needs, so that `--help` does not wait for torch."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from kvconform import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    if rest and args.command != "run":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    sys.path.append(str(Path.cwd()))  # For `--backend module:attribute` with a module in this folder.
    if args.command == "run":
        return _run(rest)
    if args.command == "backends":
        return _list_backends(args.device)

    from kvconform.replay import replay

    return replay(args.files, args.backend or ["reference"], args.device, args.failures)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvconform", description="Checks a KV-cache memory layer against a reference, bit for bit."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "run",
        help="run the conformance suite",
        usage="kvconform run [--backend NAME]... [--device DEVICE] [--level {smoke,standard,deep}] [--seed N]\n"
        "                     [--workload FILE] [--failures DIR] [pytest options]",
        description="Runs the conformance suite with pytest, whose options (-k, -n, -x, --junitxml) all work. "
        "The defaults are the standard level and every optimized backend that can run here.",
        allow_abbrev=False,
    )
    replay = commands.add_parser(
        "replay",
        help="replay traces on a backend",
        description="Exit 0: all match. 1: a difference. 2: bad input or an unsupported component.",
    )
    replay.add_argument("files", nargs="+", type=Path, metavar="FILE", help="a .jsonl or .jsonl.gz trace")
    replay.add_argument(
        "--backend",
        action="append",
        metavar="NAME",
        help="a backend's name or module:attribute; repeatable (default: reference)",
    )
    replay.add_argument(
        "--failures",
        type=Path,
        default=Path("kvconform-failures"),
        metavar="DIR",
        help="where shrunk traces go (default: kvconform-failures)",
    )
    backends = commands.add_parser("backends", help="list the backends, and whether each can run here")
    for command in (replay, backends):
        command.add_argument("--device", help="a torch device (default: a GPU if there is one, else the CPU)")
    return parser


def _run(options: list[str]) -> int:
    import pytest

    package = Path(__file__).parent
    suite = package / "conformance"
    # Its own settings and root: the folder's pytest files play no part, and node ids are those of a checkout.
    settings = ["-c", str(suite / "run.ini"), "--rootdir", str(package), "-p", "kvconform.plugin"]
    return int(pytest.main([str(suite), *settings, *options]))


def _list_backends(device: str | None) -> int:
    from kvconform.backends import NAMES, load_backend
    from kvconform.contract import BackendUnavailableError

    for name in NAMES:
        try:
            backend = load_backend(name, None if name == "reference" else device)
        except BackendUnavailableError as error:
            print(f"{name:10} cannot run here: {error}")
        else:
            print(f"{name:10} can run here: {backend.mode}, {backend.device}")
    return 0
