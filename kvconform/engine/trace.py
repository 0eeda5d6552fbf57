"""Traces on disk. docs/traces.md has the format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from kvconform.contract.configs import Config
from kvconform.contract.profiles import DEFAULT_PROFILE, options_of, says_nothing, with_profile
from kvconform.engine.component import Component, Operation
from kvconform.engine.context import IndexForm
from kvconform.engine.errors import BadInputError
from kvconform.engine.jsonl import other_format, parse, read_lines, write_whole
from kvconform.engine.runner import Run
from kvconform.engine.scenario import Call, Order, Scenario
from kvconform.engine.values import to_json

FORMAT = "kvconform-trace/1"
_UNWRITTEN = (("tlru_threshold", 0), ("fp8_dtype", "float8_e4m3fn"))
"""The defaults of config fields that a reader of the first release's traces does not know."""


class _Version(msgspec.Struct):
    format: str


class Header(_Version, forbid_unknown_fields=True, omit_defaults=True):
    component: str
    config: dict[str, Any]
    source: str = ""
    about: str = ""
    profile: str = DEFAULT_PROFILE
    steps: int | None = None
    fill: int | None = None
    indices: IndexForm = IndexForm()
    start: Any = None
    order: Order = "exact"

    def __post_init__(self) -> None:
        self.component, self.profile = self.component.lower(), self.profile.lower()


class TraceStep(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    op: str
    args: dict[str, Any] | UnsetType = UNSET
    name: str | None = msgspec.field(name="as", default=None)
    returns: Any = UNSET
    raises: Literal["illegal_call"] | None = None
    state: dict[str, Any] = {}
    seen: Any = None
    gives_up_inputs: bool = False

    def __post_init__(self) -> None:
        self.op = self.op.lower()


@dataclass(eq=False)
class _StoredSteps(Sequence[Call]):
    """Steps that are kept as text and parsed at each use. Text takes a tenth of the memory, and is quick to pickle."""

    opening: list[Call]
    lines: list[tuple[int, str]]
    component: Component
    order: Order

    def __len__(self) -> int:
        return len(self.opening) + len(self.lines)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at := range(len(self))[at], range):
            return [self[each] for each in at]
        if at < len(self.opening):
            return self.opening[at]
        number, text = self.lines[at - len(self.opening)]
        return _read_step(number, text, self.component, self.order)


def read_trace(path: Path, components: Mapping[str, Component], as_text: bool = False) -> Scenario:
    """Checks the form of every line. With `as_text`, the steps are not kept parsed, so a run parses them again."""
    lines = read_lines(path)
    number, text = next(lines, (1, ""))
    if not text:
        raise BadInputError("the file is empty", number)
    if (version := _read_version(number, text)) != FORMAT:
        raise BadInputError(f"unknown format {version!r}; this release reads {FORMAT}", number)
    header = parse(number, text, Header)
    try:
        component, config = _read_header(header, components)
        opening = [] if header.start is None else [Call(_read_start(header.start, component), line=number)]
    except BadInputError as error:
        raise BadInputError(str(error), number) from error

    kept: list[Any] = []
    for number, text in lines:
        call = _read_step(number, text, component, header.order)
        kept.append((number, text) if as_text else call)
    if not kept and not opening:
        raise BadInputError("the trace has no steps", number)
    if header.steps not in (None, len(kept)):
        cause = "the file is truncated" if len(kept) < (header.steps or 0) else "the file has extra steps"
        raise BadInputError(f"{cause}: the header says {header.steps}, and there are {len(kept)}", number)
    steps = _StoredSteps(opening, kept, component, header.order) if as_text else [*opening, *kept]
    return Scenario(component, config, steps, header.fill, header.indices, header.order)


def _read_version(number: int, text: str) -> str:
    try:
        return parse(number, text, _Version).format
    except BadInputError as error:
        if other := other_format(text):
            raise BadInputError(f"{error}: {other}. A trace has one JSON object on each line", number) from error
        raise


def _read_header(header: Header, components: Mapping[str, Component]) -> tuple[Component, Any]:
    if header.component not in components:
        raise BadInputError(f"unsupported component {header.component!r}; there are {', '.join(components)}")
    try:
        options_of(header.profile)
    except ValueError as error:
        raise BadInputError(str(error)) from error
    component = components[header.component]
    try:
        config = msgspec.convert(header.config, component.config_type)
    except msgspec.ValidationError as error:
        raise BadInputError(f"config: {error}") from error
    component.check_size(config)
    return component, with_profile(config, header.profile)


def _read_start(start: Any, component: Component) -> Operation:
    if component.start is None:
        raise BadInputError(f"{component.name} cannot begin from a `start` snapshot")
    try:
        return msgspec.convert(start, component.start)
    except msgspec.ValidationError as error:
        raise BadInputError(f"start: {error}") from error


def _read_step(line: int, text: str, component: Component, order: Order) -> Call:
    step = parse(line, text, TraceStep)
    if step.op not in component.operations:
        known = ", ".join(component.operations)
        raise BadInputError(f"unknown operation {step.op!r}; {component.name} has {known}", line)
    try:
        operation = msgspec.convert(step.args or {}, component.operations[step.op])
    except msgspec.ValidationError as error:
        raise BadInputError(f"args of {step.op}: {error}", line) from error
    owes_result = operation.returns and step.raises is None and order == "exact"
    if owes_result != (step.returns is not UNSET) and not (owes_result and step.seen):
        raise BadInputError(f"this {step.op} {'needs' if owes_result else 'cannot have'} `returns`", line)
    return Call(operation, step.returns, step.state, step.name, step.raises is not None, line, step.gives_up_inputs)


def write_trace(path: Path, run: Run, source: str, about: str) -> None:
    write_whole(path, encode_trace(run, source, about))


def encode_trace(run: Run, source: str, about: str, profile: str = DEFAULT_PROFILE) -> bytes:
    """Gives the calls of a run with what the reference gave."""
    scenario, calls = run.scenario, list(run.calls)
    start = calls.pop(0).operation if type(calls[0].operation) is scenario.component.start else None
    header = header_of(scenario.config, source, about, start, profile)
    header.steps = len(calls)
    header.fill, header.indices, header.order = scenario.fill, scenario.indices, scenario.order
    steps = [step_of(call) for call in calls]
    if run.failure is not None and steps:
        found = run.failure.difference
        steps[-1].seen = {"rule": run.failure.rule.id, "where": found.where, "value": found.seen}
    return msgspec.json.Encoder().encode_lines([header, *steps])


def header_of(
    config: Config, source: str, about: str, start: Operation | None, profile: str = DEFAULT_PROFILE
) -> Header:
    fields = {
        key: value
        for key, value in msgspec.to_builtins(config).items()
        if value is not None and not says_nothing(key, value, profile) and (key, value) not in _UNWRITTEN
    }
    return Header(FORMAT, config.component, fields, source, about, profile, start=start)


def step_of(call: Call) -> TraceStep:
    return TraceStep(
        call.operation.op,
        msgspec.to_builtins(call.operation),
        call.name,
        to_json(call.returns),
        "illegal_call" if call.illegal else None,
        to_json(dict(call.state), digest=True),
        gives_up_inputs=call.gives_up_inputs,
    )
