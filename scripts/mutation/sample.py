"""A seeded sample of cosmic-ray's mutants."""

import ast
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code
from cosmic_ray.operators.provider import OperatorProvider

_PROVIDER = OperatorProvider()
_OPERATORS = {name: _PROVIDER[name]() for name in _PROVIDER if not _PROVIDER[name].arguments()}


class Mutant(NamedTuple):
    file: str
    line: int
    before: str
    after: str
    source: str

    @property
    def id(self) -> str:
        """It has no line number, so it outlasts changes elsewhere in the file."""
        return f"{self.file}: {self.after}"


def sample(root: Path, seed: int, size: int) -> list[Mutant]:
    """Draws places, then one mutant for each. So a `+` with its eleven replacements counts no more than a `not`.

    A place's lot is a hash of its line's text. An edit therefore changes the sample only where it changes the code.
    """
    places: dict[bytes, list[tuple[str, int, str, int]]] = defaultdict(list)
    for path in sorted((root / "optimized").rglob("*.py")):
        file, source = path.relative_to(root).as_posix(), path.read_text()
        lines = source.splitlines()
        for (line, column), name, occurrence in _positions(source):
            lot = _hash(seed, file, lines[line - 1].strip(), len(lines[line - 1]) - column)
            places[lot].append((file, line, name, occurrence))
    mutants: list[Mutant] = []
    for lot in sorted(places):
        choices = sorted(places[lot], key=lambda choice: _hash(lot, choice[2]))
        if mutant := next(filter(None, (_mutant(root, *choice) for choice in choices)), None):
            mutants.append(mutant)
        if len(mutants) == size:
            break
    return sorted(mutants)


def _hash(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _positions(source: str) -> Iterator[tuple[tuple[int, int], str, int]]:
    """Type annotations are left out: nothing runs them."""
    nodes: list[Any] = list(ast_nodes(get_ast(source)))
    hints = [getattr(node, field, None) for node in ast.walk(ast.parse(source)) for field in ("annotation", "returns")]
    spans = [((each.lineno, each.col_offset), (each.end_lineno, each.end_col_offset)) for each in hints if each]
    for name, operator in _OPERATORS.items():
        starts = (start for node in nodes for start, _ in operator.mutation_positions(node))
        for occurrence, start in enumerate(starts):
            if not any(first <= start < last for first, last in spans):
                yield start, name, occurrence


def _mutant(root: Path, file: str, line: int, name: str, occurrence: int) -> Mutant | None:
    source = (root / file).read_text()
    mutated = mutate_code(source, _OPERATORS[name], occurrence)
    try:
        if ast.dump(ast.parse(mutated)) == ast.dump(ast.parse(source)):
            return None
    except SyntaxError:
        return None
    pairs = zip(source.splitlines(), mutated.splitlines(), strict=False)
    before, after = next((old, new) for old, new in pairs if old != new)
    return Mutant(file, line, before.strip(), " ".join(after.split()), mutated)
