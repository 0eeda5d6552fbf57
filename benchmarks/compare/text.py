"""Figures as Markdown."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Target(NamedTuple):
    work: str
    target: str
    measured: str
    met: bool | None
    """None if it could not be measured."""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def duration(seconds: float | str) -> str:
    if isinstance(seconds, str):
        return seconds
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:,.{0 if ratio >= 20 else 1 if ratio >= 2 else 2}f}x"


def faster(work: str, least: int, own: float, rival: float | str) -> Target:
    target = f"{least}x faster" if least > 1 else "no slower"
    if isinstance(rival, str):
        return Target(work, target, duration(own), None)
    return Target(
        work, target, f"{times(rival / own)}: {duration(own)} against {duration(rival)}", rival / own >= least
    )


def all_of(work: str, target: str, outcomes: dict[str, tuple[str, bool]]) -> Target:
    """One target over many jobs, each with its figure and whether that is good enough."""
    missed = [f"`{name}` {figure}" for name, (figure, met) in outcomes.items() if not met]
    measured = f"{len(outcomes) - len(missed)} of {len(outcomes)}" + (f"; not {', '.join(missed)}" if missed else "")
    return Target(work, target, measured if outcomes else "", not missed if outcomes else None)
