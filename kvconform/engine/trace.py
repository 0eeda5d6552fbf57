"""Traces on disk. docs/traces.md has the format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from kvconform.contract.profiles import DEFAULT_PROFILE, PROFILES, with_profile
from kvconform.engine.component import Component
from kvconform.engine.context import IndexForm
from kvconform.engine.errors import BadInputError
from kvconform.engine.jsonl import parse, read_lines, write_whole
from kvconform.engine.runner import Run
from kvconform.engine.scenario import Call, Order, Scenario
from kvconform.engine.values import to_json

FORMAT = "kvconform-trace/1"


class _Version(msgspec.Struct):
    format: str


class _Header(_Version, forbid_unknown_fields=True, omit_defaults=True):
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


class _Step(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    op: str
    args: dict[str, Any] | UnsetType = UNSET
    name: str | None = msgspec.field(name="as", default=None)
    returns: Any = UNSET
    raises: Literal["illegal_call"] | None = None
    state: dict[str, Any] = {}
    seen: Any = None


def read_trace(path: Path, components: Mapping[str, Component]) -> Scenario:
    lines = read_lines(path)
    number, text = next(lines, (1, ""))
    if not text:
        raise BadInputError("the file is empty", number)
    if (version := parse(number, text, _Version).format) != FORMAT:
        raise BadInputError(f"unknown format {version!r}; this release reads {FORMAT}", number)
    header = parse(number, text, _Header)
    try:
        component, config = _read_header(header, components)
        opening = [] if header.start is None else component.steps_to(config, header.start)
    except BadInputError as error:
        raise BadInputError(str(error), number) from error

    calls = [_read_step(parse(line, text, _Step), component, header.order, line) for line, text in lines]
    if not calls:
        raise BadInputError("the trace has no steps", number)
    if header.steps not in (None, len(calls)):
        cause = "the file is truncated" if len(calls) < (header.steps or 0) else "the file has extra steps"
        raise BadInputError(f"{cause}: the header says {header.steps}, and there are {len(calls)}", calls[-1].line)
    steps = [*(Call(operation, line=number) for operation in opening), *calls]
    return Scenario(component, config, steps, header.fill, header.indices, header.order)


def _read_header(header: _Header, components: Mapping[str, Component]) -> tuple[Component, Any]:
    if header.component not in components:
        raise BadInputError(f"unsupported component {header.component!r}; there are {', '.join(components)}")
    if header.profile not in PROFILES:
        raise BadInputError(f"unknown profile {header.profile!r}; there are {', '.join(PROFILES)}")
    component = components[header.component]
    try:
        config = msgspec.convert(header.config, component.config_type)
    except msgspec.ValidationError as error:
        raise BadInputError(f"config: {error}") from error
    component.check_size(config)
    return component, with_profile(config, header.profile)


def _read_step(step: _Step, component: Component, order: Order, line: int) -> Call:
    if step.op not in component.operations:
        known = ", ".join(component.operations)
        raise BadInputError(f"unknown operation {step.op!r}; {component.name} has {known}", line)
    try:
        operation = msgspec.convert(step.args or {}, component.operations[step.op])
    except msgspec.ValidationError as error:
        raise BadInputError(f"args of {step.op}: {error}", line) from error
    owes_result = operation.returns and step.raises is None and order == "exact"
    if owes_result != (step.returns is not UNSET):
        raise BadInputError(f"this {step.op} {'needs' if owes_result else 'cannot have'} `returns`", line)
    return Call(operation, step.returns, step.state, step.name, step.raises is not None, line)


def write_trace(path: Path, run: Run, source: str, about: str) -> None:
    """Writes the calls of a run with what the reference gave."""
    scenario = run.scenario
    config = {key: value for key, value in msgspec.to_builtins(scenario.config).items() if value is not None}
    header = _Header(
        FORMAT,
        scenario.component.name,
        config,
        source,
        about,
        steps=len(run.calls),
        fill=scenario.fill,
        indices=scenario.indices,
        order=scenario.order,
    )
    steps = [
        _Step(
            call.operation.op,
            msgspec.to_builtins(call.operation),
            call.name,
            to_json(call.returns),
            "illegal_call" if call.illegal else None,
            to_json(dict(call.state), digest=True),
        )
        for call in run.calls
    ]
    if run.failure is not None:
        found = run.failure.difference
        steps[-1].seen = {"rule": run.failure.rule.id, "where": found.where, "value": found.seen}
    write_whole(path, msgspec.json.Encoder().encode_lines([header, *steps]))
