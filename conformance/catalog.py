"""Every component, rule and case. They are found in the modules whose names end in `family` and in `rules`."""

from collections.abc import Iterable
from types import ModuleType

from kvconform.conformance.upstream import defect_cases
from kvconform.contract import rules
from kvconform.contract.discovery import modules_of
from kvconform.contract.rules import Rule
from kvconform.engine.component import Component
from kvconform.engine.scenario import Case

FOLDERS = ("allocators", "pools", "compressor", "caches", "lifecycle", "tiers")


def _rules_in(books: Iterable[ModuleType]) -> set[Rule]:
    return {rule for book in books for rule in vars(book).values() if isinstance(rule, Rule)}


_FAMILIES = [
    (folder, module.FAMILY)
    for folder in sorted(FOLDERS)
    for module in modules_of(f"kvconform.conformance.{folder}", "family")
]

COMMON_RULES = _rules_in([rules])
RULES_OF = {folder: _rules_in(modules_of(f"kvconform.conformance.{folder}", "rules")) for folder in FOLDERS}
RULES = {rule.id: rule for rule in sorted(COMMON_RULES.union(*RULES_OF.values()))}
COMPONENTS: dict[str, Component] = {each.name: each for _, family in _FAMILIES for each in family.components}
FOLDER_OF = {each.name: folder for folder, family in _FAMILIES for each in family.components}


def all_cases() -> list[Case]:
    return [*(case for _, family in _FAMILIES for case in family.cases()), *defect_cases(COMPONENTS)]
