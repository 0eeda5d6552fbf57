"""`kvconform export`: the required cases of a profile, as traces."""

import argparse
import gzip
import shutil
import sys
import tempfile
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from kvconform import __version__
from kvconform.commands.export_index import FORMAT, NAME, Index, digest
from kvconform.conformance.catalog import COMPONENTS, all_cases
from kvconform.contract import Backend
from kvconform.contract.profiles import DEFAULT_PROFILE
from kvconform.engine.errors import BadInputError, UnsupportedError
from kvconform.engine.jsonl import write_whole
from kvconform.engine.plan import plan
from kvconform.engine.runner import Run, run
from kvconform.engine.scenario import Call, Case, Scenario, Session
from kvconform.engine.trace import encode_trace, read_trace
from kvconform.engine.values import to_json
from kvconform.reference.backend import REFERENCE
from kvconform.verdict.required import required_cases
from kvconform.verdict.words import counted

LARGE_OBSERVATION = 1 << 16
"""An observation with more bytes of JSON than this is written at a trace's last step only."""


def main(options: argparse.Namespace) -> int:
    index = Index(FORMAT, __version__, options.profile or DEFAULT_PROFILE, options.seed, {}, {})
    try:
        cases = _selected(index.profile, options.only)
        options.folder.mkdir(parents=True, exist_ok=True)
        if any(options.folder.iterdir()):
            raise BadInputError(f"{options.folder}: the folder is not empty")
        with tempfile.TemporaryDirectory(dir=options.folder) as staging:  # So that an early end leaves no half.
            _export(cases, index, Path(staging))
            for entry in sorted(Path(staging).iterdir(), key=lambda entry: entry.name == NAME):
                entry.rename(options.folder / entry.name)
    except (BadInputError, OSError) as error:
        cause = f"{options.folder}: {error.strerror}" if isinstance(error, OSError) else error
        print(f"kvconform: {cause}", file=sys.stderr)
        return 2
    for case, reason in index.left_out.items():
        print(f"left out: {case}: {reason}")
    traces = counted(sum(map(len, index.cases.values())), "trace")
    print(f"{options.folder}: {traces} of {counted(len(index.cases), 'case')} that profile {index.profile} requires")
    return 0


def _selected(profile: str, texts: list[str]) -> list[Case]:
    try:
        required = required_cases(profile)
    except ValueError as error:
        raise BadInputError(str(error)) from error
    if idle := [text for text in texts if not any(text in case for case in required)]:
        raise BadInputError(f"no case that profile {profile} requires has {idle[0]!r} in its id")
    cases = [case for case in all_cases() if case.id in required and any(text in case.id for text in texts or [""])]
    return sorted(cases, key=lambda case: case.id)


def _export(cases: list[Case], index: Index, folder: Path) -> None:
    # No port owes slot 0's content unless it says so, and without this promise the reference does not show it.
    target = replace(REFERENCE, profile=index.profile, keeps_padding_slot=False, follows_later_options=False)
    for component, group in groupby(cases, key=lambda case: case.id.partition("/")[0]):
        print(component, file=sys.stderr, flush=True)
        for case in group:
            try:
                index.cases[case.id] = _write_case(case, index.seed, target, folder)
            except (BadInputError, UnsupportedError) as error:
                index.left_out[case.id] = str(error)
                shutil.rmtree(folder / case.id, ignore_errors=True)
                (folder / f"{case.id}.jsonl.gz").unlink(missing_ok=True)
    write_whole(folder / NAME, msgspec.json.format(msgspec.json.encode(index)) + b"\n")


def _write_case(case: Case, seed: int, target: Backend, folder: Path) -> dict[str, str]:
    """Gives the digest of each file. Raises BadInputError if a trace cannot express one of the case's scenarios."""
    scenarios, digests = plan(case, seed, target).scenarios, {}
    for number, scenario in enumerate(scenarios):
        scenario.component.check_size(scenario.config)
        if not (done := _with_observations(scenario, target)).calls:
            continue
        name = f"{case.id}.jsonl.gz" if len(scenarios) == 1 else f"{case.id}/{number:05}.jsonl.gz"
        text = encode_trace(done, f"kvconform {__version__} reference", f"{case.id}, seed {seed}", target.profile)
        write_whole(folder / name, gzip.compress(text, compresslevel=6, mtime=0))
        stored = read_trace(folder / name, COMPONENTS, as_text=True).steps
        for call, read in zip(done.calls, stored, strict=True):
            if not isinstance(read, Call) or type(read.operation).run is not type(call.operation).run:
                raise BadInputError(f"its {call.operation.op} is not the call of that name in a trace")
        digests[name] = digest(folder / name)
    return digests


class _Observer:
    """A first step that makes no call. It keeps the session, to note what can be seen between the calls."""

    def __init__(self) -> None:
        self.states: list[dict[str, Any]] = []

    def play(self, session: Session) -> None:
        self.session = session

    def note(self, *_: object) -> None:
        state = to_json(dict(self.session.state), digest=True)
        texts = {name: msgspec.json.encode(value) for name, value in state.items()}
        self.states.append({name: msgspec.Raw(text) for name, text in texts.items() if len(text) <= LARGE_OBSERVATION})


def _with_observations(scenario: Scenario, target: Backend) -> Run:
    """A case may run in any order, to spare the reference a huge pool. Its trace needs the results all the same."""
    observer = _Observer()
    done = run(replace(scenario, steps=[observer, *scenario.steps], order="exact"), target, None, observer.note)
    assert done.failure is None, done.failure
    after = [*observer.states[1:], observer.session.state]
    return replace(done, calls=[replace(call, state=state) for call, state in zip(done.calls, after, strict=False)])
