"""Counts and lists in a sentence."""

from collections.abc import Iterable


def counted(number: int, noun: str) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{number} {noun if number == 1 else plural}"


def listed(items: Iterable[object], most: int | None = None) -> str:
    """Names the first `most` items, and counts the rest."""
    names = [str(item) for item in items]
    if most is not None and len(names) > most + 1:
        names[most:] = [f"{len(names) - most} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
