"""The cases that a profile requires: those of the standard level that do not go against its options.

The list is a file, so that a change to it shows in review. `python -m kvconform.verdict.required` rewrites it.
"""

from collections.abc import Iterator

from kvconform.conformance.catalog import all_cases
from kvconform.contract.profiles import PROFILES, options_of
from kvconform.fixtures import TRACES

PATH = TRACES.parent / "required-cases.txt"
_HEADER = "# kvconform-required-cases/2: a case id, then the option values that a profile must have to require it"


def required_cases(profile: str) -> set[str]:
    rows = (line.split() for line in PATH.read_text().splitlines()[1:])
    values = {f"{name}={value}" for name, value in options_of(profile).items()}
    return {case for case, *pinned in rows if values.issuperset(pinned)}


def from_catalog() -> str:
    return "".join(f"{line}\n" for line in (_HEADER, *sorted(_lines())))


def _lines() -> Iterator[str]:
    for case in all_cases():
        if case.level != "deep":
            config = case.scenario(0).config
            pinned = {name: value for name in config.options() if (value := getattr(config, name))}
            if any(pinned.items() <= options.items() for options in PROFILES.values()):
                yield " ".join([case.id, *(f"{name}={value}" for name, value in pinned.items())])


if __name__ == "__main__":
    PATH.write_text(from_catalog())
