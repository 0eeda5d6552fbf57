"""The report, as report.json has it. docs/reports.md describes the format."""

from collections import Counter
from pathlib import Path
from typing import Literal, get_args

import msgspec

from kvconform.engine.errors import BadInputError, Cell
from kvconform.engine.jsonl import parse, read_text
from kvconform.engine.scenario import Level, Order
from kvconform.verdict.waivers import Waiver
from kvconform.worker.facts import Facts

FORMAT = "kvconform-report/1"

Outcome = Literal["passed", "failed", "crashed", "timed out", "waived", "unsupported", "not run"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
FAILURES: tuple[Outcome, ...] = ("failed", "crashed", "timed out")
Verdict = Literal["conforms", "passes", "incomplete", "fails"]


class Result(msgspec.Struct, omit_defaults=True):
    case: str
    outcome: Outcome
    required: bool = False
    steps: int = 0
    inexact_steps: int = 0
    seconds: float = 0
    launches: dict[str, int] = {}
    device_counts: dict[str, int] = {}
    rules: list[str] = []
    broken_rule: str | None = None
    message: str = ""
    picture: list[Cell] = []
    searched: dict[str, int] = {}
    """What a search covered: its `states`, `pairs` of calls and `histories`, and the `depth` of those."""
    fitted: list[str] = []
    """How the case was changed to fit the backend's limits."""


class BackendReport(msgspec.Struct):
    name: str
    """As the command line gave it."""
    facts: Facts | None
    results: list[Result]
    """One for each case of the level."""
    required_above_level: int = 0
    must_run: bool = True
    """False for one that the run only tried by default."""
    error: str | None = None
    """Why it did not load."""
    verdict: Verdict = "incomplete"
    reasons: list[str] = []

    def outcomes(self) -> Counter[Outcome]:
        return Counter(result.outcome for result in self.results)

    def steps(self) -> int:
        return sum(result.steps for result in self.results)


class Report(msgspec.Struct):
    format: str
    kvconform: str
    level: Level
    seed: int
    order: Order
    backends: list[BackendReport]
    rules: dict[str, str]
    waivers: list[Waiver] = []
    shards: list[tuple[int, int]] = []
    """The K and N of each part of a split run that it holds."""
    stopped: str | None = None
    problems: list[str] = []
    """What fails the run, other than its cases."""

    def failed(self) -> bool:
        return bool(self.problems) or any(backend.verdict == "fails" for backend in self.backends)


class _Version(msgspec.Struct):
    format: str


def read_report(path: Path) -> Report:
    text = read_text(path)
    if (version := parse(None, text, _Version).format) != FORMAT:
        raise BadInputError(f"unknown format {version!r}; this release reads {FORMAT}")
    return parse(None, text, Report)
