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


class Cost(msgspec.Struct, frozen=True, omit_defaults=True):
    """A rule of cost that was broken in a case, whatever its results were."""

    rule: str
    operation: str
    where: str
    seen: str
    promised: bool = False

    def __str__(self) -> str:
        return f"{self.rule}: {self.operation} gave {self.seen} at {self.where}"


class Withheld(msgspec.Struct, omit_defaults=True):
    """What a case would have compared, but for a waived failure or a refusal that the backend did not declare."""

    steps: int = 0
    operations: dict[str, int] = {}
    rules: list[str] = []
    waivers: list[Waiver] = []
    """Those that cover its failures. The scenarios of one case may fail in several ways."""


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
    operations: dict[str, int] = {}
    """How many calls of each operation reached the backend."""
    dtypes: list[str] = []
    page_sizes: list[int] = []
    interpreted: bool = False
    """A kernel ran in Triton's interpreter."""
    costs: list[Cost] = []
    withheld: Withheld | None = None
    cause: str = ""
    """Is equal for failures of one cause."""
    defect: str = ""
    """The id of the known defect of SGLang's that failed it. If it passed, that is its minimal case and is fixed."""

    @property
    def component(self) -> str:
        return self.case.partition("/")[0]

    def gravity(self) -> int:
        """Of two results of one case, the one with the higher number counts."""
        return 4 if self.outcome in FAILURES else ("not run", "unsupported", "passed", "waived").index(self.outcome)


class BackendReport(msgspec.Struct, omit_defaults=True):
    name: str
    """As the command line gave it."""
    facts: Facts | None
    results: list[Result]
    """One for each case of the level."""
    required_above_level: int
    must_run: bool
    """False for one that the run only tried by default."""
    error: str | None
    """Why it did not load. In a joined report, it may have loaded for the other parts."""
    verdict: Verdict
    reasons: list[str]
    scope: str = ""
    """What the verdict is about: how many components, which device, and whose code."""

    def outcomes(self) -> Counter[Outcome]:
        return Counter(result.outcome for result in self.results)

    def steps(self) -> int:
        return sum(result.steps for result in self.results)


class Report(msgspec.Struct, omit_defaults=True):
    """Here and in `BackendReport`, only the fields that the first release did not write have a default."""

    format: str
    kvconform: str
    level: Level
    seed: int
    order: Order
    backends: list[BackendReport]
    rules: dict[str, str]
    waivers: list[Waiver]
    shards: list[tuple[int, int]]
    """The K and N of each part of a split run that it holds."""
    stopped: str | None
    problems: list[str]
    """What fails the run, other than its cases."""
    date: str = ""
    """When the run began, in UTC."""
    commands: list[str] = []
    """The command line of the run, or of each of its parts."""

    def failed(self) -> bool:
        return bool(self.problems) or any(backend.verdict == "fails" for backend in self.backends)


class _Version(msgspec.Struct):
    format: str


def report_file(path: Path) -> Path:
    """A command takes a report's folder for its report.json."""
    return path / "report.json" if path.is_dir() else path


def read_report(path: Path) -> Report:
    text = read_text(path)
    if (version := parse(None, text, _Version).format) != FORMAT:
        raise BadInputError(f"unknown format {version!r}; this release reads {FORMAT}")
    if not (report := parse(None, text, Report)).backends:
        raise BadInputError("the report has no backend")
    return report
