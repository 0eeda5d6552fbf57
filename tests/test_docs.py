"""The manual agrees with the code."""

import re
from pathlib import Path

import pytest

from kvconform import contract
from kvconform.conformance.catalog import COMPONENTS, RULES
from kvconform.conformance.upstream import DEFECTS
from kvconform.conformance.upstream.defect import LAST
from kvconform.faults import FAULTS
from scripts import defects_page, faults_page, rules_page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_page_of_defects_is_current():
    assert defects_page.PATH.read_text() == defects_page.page(), "run python -m scripts.defects_page"
    assert [name for name in DEFECTS if f"### {name}\n" not in defects_page.page()] == []


def test_the_readme_counts_sglangs_own_defects_and_the_kinds_from_reports():
    text = " ".join(PAGES[0].read_text().split())
    own = [defect for defect in DEFECTS.values() if defect.owner == "SGLang"]
    assert f"[{len(own)} real defects of SGLang]" in text
    assert f"{sum(defect.is_in(LAST) for defect in own)} of them are still in {LAST}" in text
    assert f"{sum(defect.device == 'npu' for defect in own)} only on the simulated NPU" in text
    assert FAULTS.keys() >= faults_page.REPORTED
    assert f"{len(faults_page.REPORTED)} kinds of bug from public reports" in text


def test_the_rules_page_is_current_and_has_every_rule():
    text = rules_page.PATH.read_text()
    assert text == rules_page.page(), "run python -m scripts.rules_page"
    assert [name for name in RULES if f"| `{name}` |" not in text] == []


def test_every_config_is_public():
    assert {each.config_type.__name__ for each in COMPONENTS.values()} <= set(contract.__all__)


def test_the_python_page_names_all_that_the_contract_exports():
    text = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in contract.__all__ if not name.endswith("Config") and f"`{name}`" not in text] == []


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {file}#{anchor}"
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/contract/*.md")), ids=lambda page: page.stem)
def test_the_examples_of_a_contract_page_run(page):
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert "assert " in examples[0], "a contract page starts with an example that checks its results"
    for example in examples:
        exec(example, {})
