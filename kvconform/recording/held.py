"""The pages that are still held at the end of a recording, and the step that allocated each."""

from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import Any

from kvconform.conformance.allocators.components import PAGED, SWA, TOKEN
from kvconform.conformance.allocators.snapshot import Start
from kvconform.contract import IllegalCallError
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError
from kvconform.engine.scenario import Call
from kvconform.engine.trace import read_trace
from kvconform.reference.backend import REFERENCE

_NOUNS = ("page", "window page")


def audit(path: Path) -> tuple[list[str], bool]:
    """Plays the recording on the reference. Gives the lines to print, and whether every page came back."""
    scenario = read_trace(path, {component.name: component for component in (TOKEN, PAGED, SWA)}, as_text=True)
    allocator = REFERENCE.create(config := scenario.config)
    context, pools = Context(config, REFERENCE.device, scenario.indices), _pools(allocator)
    origins: list[dict[int, str]] = [{} for _ in pools]
    lines, step = [], 0
    for call in scenario.steps:
        assert isinstance(call, Call)
        step += not isinstance(call.operation, Start)
        where = f"step {step} (line {call.line}, {call.operation.op})"
        try:
            result: Any = call.operation.run(allocator, context)
        except IllegalCallError as error:
            if call.illegal:
                continue
            lines.append(f"{path}: {where} is illegal, so the audit ends before it: {error}")
            break
        if call.operation.op.startswith("alloc") and result is not None:
            if isinstance(call.returns, list) and call.returns != result.tensor.tolist():
                lines.append(f"{path}: {where} is not the reference's, so the audit ends there; replay the file")
                return lines, False
            _note_origins(allocator, result.tensor, origins, where)
    if step == 0:
        raise BadInputError("nothing was recorded")
    for noun, pool, origin in zip(_NOUNS, pools, origins, strict=False):
        by_step: defaultdict[str, list[int]] = defaultdict(list)
        in_use = _held(allocator, pool)
        for page in in_use - origin.keys():
            by_step["before the recording's snapshot"].append(page)
        for page in filter(in_use.__contains__, origin):
            by_step[f"in {origin[page]}"].append(page)
        lines += [f"{noun}{'s' * (len(held) > 1)} {_runs(held)}: allocated {when}" for when, held in by_step.items()]
    count = sum(len(_held(allocator, pool)) for pool in pools)
    return [
        *lines,
        f"{path}: {count or 'no'} page{' is' if count == 1 else 's are'} still held after {step} steps",
    ], not lines


def _pools(allocator: Any) -> list[Any]:
    return [allocator.full, allocator.window] if hasattr(allocator, "window") else [allocator]


def _held(allocator: Any, pool: Any) -> set[int]:
    """A page that an open free group holds has been given back."""
    slots = (
        [] if pool is allocator else allocator.held_slots() if pool is allocator.full else allocator.held_window_slots()
    )
    return set(pool.pages.in_use) - {slot // pool.page_size for slot in slots}


def _note_origins(allocator: Any, slots: Any, origins: list[dict[int, str]], where: str) -> None:
    """An allocation takes the pages whose first slots it gives. Each dict stays in the order of allocation."""
    pools = [slots, allocator.full_to_swa_index_mapping[slots]] if len(origins) == 2 else [slots]
    for origin, given in zip(origins, pools, strict=True):
        for slot in given[given % allocator.page_size == 0].tolist():
            origin.pop(slot // allocator.page_size, None)
            origin[slot // allocator.page_size] = where


def _runs(pages: list[int]) -> str:
    """Writes 1, 2, 3, 4, 7 as "1-4, 7"."""
    runs = [[page for _, page in run] for _, run in groupby(enumerate(sorted(pages)), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
