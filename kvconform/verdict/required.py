"""The cases that a profile requires: those of the standard level that do not go against its options.

The list is a file, so that a change to it shows in review. `python -m kvconform.verdict.required` rewrites it.
"""

from collections.abc import Iterator

from kvconform.conformance.catalog import all_cases
from kvconform.contract.profiles import PROFILES
from kvconform.fixtures import TRACES

PATH = TRACES.parent / "required-cases.txt"
_HEADER = "# kvconform-required-cases/1: a case id, then the profiles that require it, if not all do"


def required_cases(profile: str) -> set[str]:
    rows = (line.split() for line in PATH.read_text().splitlines()[1:])
    return {case for case, *profiles in rows if not profiles or profile in profiles}


def from_catalog() -> str:
    return "".join(f"{line}\n" for line in (_HEADER, *sorted(_lines())))


def _lines() -> Iterator[str]:
    for case in all_cases():
        if case.level != "deep":
            config = case.scenario(0).config
            pinned = {name: value for name in config.options() if (value := getattr(config, name))}
            profiles = [name for name, options in PROFILES.items() if pinned.items() <= options.items()]
            if profiles:
                yield " ".join([case.id, *(profiles if len(profiles) < len(PROFILES) else [])])


if __name__ == "__main__":
    PATH.write_text(from_catalog())
