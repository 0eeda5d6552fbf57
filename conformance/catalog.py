"""Every component, rule and case. Each folder has a module `rules`, and each family a module `family`."""

import pkgutil

from kvconform import conformance
from kvconform.conformance.upstream import defect_cases
from kvconform.contract import rules
from kvconform.contract.rules import Rule
from kvconform.engine.component import Component
from kvconform.engine.scenario import Case

FOLDERS = ("allocators", "pools", "compressor", "caches", "lifecycle", "tiers")
_FAMILIES = [
    (folder, pkgutil.resolve_name(f"{module.name}:FAMILY"))
    for module in pkgutil.walk_packages(conformance.__path__, "kvconform.conformance.")
    if (folder := module.name.split(".")[2]) in FOLDERS and module.name.endswith("family")
]
_RULEBOOKS = [rules, *(pkgutil.resolve_name(f"kvconform.conformance.{folder}.rules") for folder in FOLDERS)]

RULES = dict(sorted((rule.id, rule) for book in _RULEBOOKS for rule in vars(book).values() if isinstance(rule, Rule)))
COMPONENTS: dict[str, Component] = {each.name: each for _, family in _FAMILIES for each in family.components}
FOLDER_OF = {each.name: folder for folder, family in _FAMILIES for each in family.components}


def all_cases() -> list[Case]:
    return [*(case for _, family in _FAMILIES for case in family.cases()), *defect_cases(COMPONENTS)]
