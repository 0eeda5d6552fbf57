"""`kvconform check-release`: how the installed SGLang differs from the nearest release that the suite knows."""

import argparse
import inspect
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from kvconform.adapters.sglang.backend import backend_of, parts
from kvconform.adapters.sglang.installation import Installation
from kvconform.conformance.catalog import COMPONENTS
from kvconform.contract import BackendUnavailableError
from kvconform.devices import default_device, open_device
from kvconform.fixtures import TRACES
from kvconform.verdict.model import FAILURES, Result, read_report, report_file

SIGNATURES = TRACES.parent / "sglang-signatures.json"
"""For each method that the suite calls, its lists of parameters, each with the releases that have it."""
_Known = dict[str, dict[str, list[str]]]


def main(options: argparse.Namespace) -> int:
    try:
        sglang = Installation(open_device(options.device) if options.device else default_device())
        backend = backend_of(sglang)
    except (BackendUnavailableError, ImportError, ValueError) as error:
        print(f"kvconform: backend sglang: {error}", file=sys.stderr)
        return 2
    release = backend.profile.partition(",")[0].removesuffix("-ascend")
    print(f"SGLang {sglang.version}, held against {release}")
    _show("Classes that have moved", (f"{old} is {new}" for old, new in sorted(sglang.moved.items())))
    absent = ((name, text) for name, text in backend.implementations.items() if text.startswith("none: "))
    _show("Components that cannot be tested", (f"{name}: {text.removeprefix('none: ')}" for name, text in absent))
    _show("Signatures that have changed", changed_signatures(signatures(sglang), release))
    _show("Options", backend.notes)
    _show("Warnings", backend.warnings)
    with TemporaryDirectory() as folder:
        report = options.report or Path(folder)
        command = [sys.executable, "-m", "kvconform", "run", "--backend", "sglang", "--waivers", "upstream"]
        command += [
            "--level",
            options.level,
            "--report",
            str(report),
            *["--device", options.device] * bool(options.device),
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode not in (0, 1):
            print(f"kvconform: the run did not finish:\n{done.stdout}{done.stderr}", file=sys.stderr)
            return 2
        made = read_report(report_file(report))
    results = made.backends[0].results
    _show("Known defects that are fixed", (each.defect for each in results if each.defect and each.outcome == "passed"))
    _show(f"Differences that nothing explains, at the {options.level} level", [*_unexplained(results), *made.problems])
    return done.returncode


def _show(title: str, lines: Iterable[str]) -> None:
    print(f"\n{title}:", *(f"  {line}" for line in list(lines) or ["none"]), sep="\n", flush=True)


def _unexplained(results: list[Result]) -> Iterator[str]:
    causes: dict[str, list[Result]] = {}
    for result in (each for each in results if each.outcome in FAILURES):
        causes.setdefault(result.cause or result.case, []).append(result)
    for first, *others in causes.values():
        yield f"{first.case}" + f", and {len(others)} more with this cause" * bool(others)
        yield from (f"    {line}" for line in first.message.splitlines())


def signatures(sglang: Installation) -> dict[str, str]:
    """Gives the parameters of each stock class's constructor, and of each method that is an operation of the suite."""
    found = {}
    for component, part in parts().items():
        if sglang.has(name := part.name_in(sglang)):
            stock = sglang.find(name)
            for member in ("__init__", *COMPONENTS[component].operations):
                if inspect.isfunction(function := getattr(stock, member, None)):
                    found[f"{name.rpartition(':')[2]}.{member}"] = _parameters(inspect.signature(function))
    return found


def _parameters(signature: inspect.Signature) -> str:
    bare = (each.replace(annotation=each.empty, default=each.empty) for each in signature.parameters.values())
    marks = ("?" * (each.default is not each.empty) for each in signature.parameters.values())
    return ", ".join(f"{each}{mark}" for each, mark in zip(bare, marks, strict=True) if each.name != "self")


def changed_signatures(found: dict[str, str], release: str) -> Iterator[str]:
    known = msgspec.json.decode(SIGNATURES.read_bytes(), type=_Known)
    release = release.removeprefix("sglang-")
    due = {name: form for name, forms in known.items() for form, releases in forms.items() if release in releases}
    for name in sorted(due.keys() | found.keys()):
        if name not in found:
            yield f"{name} is gone"
        elif name not in due:
            yield f"{name}({found[name]}) is new"
        elif found[name] != due[name]:
            yield f"{name}({due[name]}) is now ({found[name]})"


def keep_signatures(sglang: Installation) -> None:
    """Makes this release's signatures known ones."""
    known = msgspec.json.decode(SIGNATURES.read_bytes(), type=_Known)
    for name, form in signatures(sglang).items():
        if str(sglang.version) not in (releases := known.setdefault(name, {}).setdefault(form, [])):
            releases.append(str(sglang.version))
    lines = (msgspec.json.encode({name: forms})[1:-1] for name, forms in sorted(known.items()))
    SIGNATURES.write_bytes(b"{\n" + b",\n".join(lines) + b"\n}\n")
