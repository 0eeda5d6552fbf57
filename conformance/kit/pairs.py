"""A few configs that together have every legal pair of a component's option values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, product
from random import Random
from typing import Any

import msgspec

from kvconform.contract import Backend
from kvconform.contract.configs import DTYPE_NAMES, Config, literal_fields
from kvconform.contract.profiles import VALUES

Choices = Mapping[str, Sequence[Any]]
"""The values of each option."""
Row = dict[str, Any]

_TRIES = 200
"""A pair counts as illegal once this many random choices of the other options have all been refused."""


def options_of(config_type: type[Config], more: Choices) -> Choices:
    """Each flag and each literal of the config is an option, and `more` adds others."""
    literals = literal_fields(config_type)
    own = {
        field.name: literals.get(field.name, (False, True))
        for field in msgspec.structs.fields(config_type)
        if field.type is bool or field.name in literals
    }
    return {**own, **more}


def first_row(options: Choices) -> Row:
    """Gives each option its first value, and leaves those that a profile sets to the profile."""
    return {name: values[0] for name, values in options.items() if name not in VALUES}


def within_limits(options: Choices, target: Backend) -> Choices:
    """Keeps the values that `target` takes. If it declares page sizes, those replace the usual ones.

    The fnuz formats have cases of their own, so they are values only for a target that lacks one of the usual dtypes.
    """
    choices = dict(options)
    for name, taken in target.field_limits().items():
        if name == "page_size" and name in choices:
            choices[name] = sorted(taken)
        elif name in choices:
            choices[name] = [value for value in choices[name] if value in taken]
    if set(choices.get("dtype", ())) >= set(DTYPE_NAMES):
        choices["dtype"] = DTYPE_NAMES
    if "float8_e4m3fn" in choices.get("fp8_dtype", ()):
        del choices["fp8_dtype"]
    fixed = [*([] if target.checks_calls else ["debug"]), *target.fixed_options()]
    return {name: values for name, values in choices.items() if name not in fixed}


def covering_rows(choices: Choices, is_legal: Callable[[Row], bool], together: int = 2) -> Iterator[Row]:
    """Each row starts from a pair that no earlier row has, and then takes the values that add the most pairs.

    If `together` is 1, the rows cover single values in place of pairs.
    """
    if not all(choices.values()):
        return
    together = min(together, len(choices))

    def gain(row: Row, name: str, value: Any) -> int:
        """Counts the missing pairs that `row` would have with this value, among those that hold the value."""
        others = combinations([each for each in row.items() if each[0] != name], together - 1)
        return sum(frozenset([(name, value), *rest]) in missing for rest in others)

    random = Random(0)
    settings = [[(name, value) for value in values] for name, values in choices.items()]
    settings.sort(key=len, reverse=True)
    groups = combinations(settings, together)
    missing = dict.fromkeys(frozenset(pair) for group in groups for pair in product(*group))
    while missing:
        del missing[pair := next(iter(missing))]
        tries = ({name: random.choice(values) for name, values in choices.items()} | dict(pair) for _ in range(_TRIES))
        if (row := next(filter(is_legal, tries), None)) is None:
            continue
        for name in [name for name in choices if name not in dict(pair)] * 2:
            ranked = sorted(choices[name], key=lambda value: -gain(row, name, value))
            row[name] = next(value for value in ranked if value == row[name] or is_legal(row | {name: value}))
        for each in combinations(row.items(), together):
            missing.pop(frozenset(each), None)
        yield row
