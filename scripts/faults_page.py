"""Rewrites the matrix at the end of docs/faults.md: `kvconform faults --json | python -m scripts.faults_page`."""

import json
import sys
from pathlib import Path
from typing import Any

from kvconform.faults import kinds

PAGE = Path(__file__).parents[1] / "docs" / "faults.md"
HEADING = "## The matrix\n"
REPORTED = {fault.name for fault in kinds.FAULTS} | {
    "state-under-a-shorter-key",
    "padding-slot-minus-one",
    "fn-bytes-on-fnuz",
    "transfer-of-virtual-slots",
    "global-slots-on-one-rank",
}
"""The faults that each model one public bug report."""
_KIND_COLUMNS = "| fault | what is planted | caught by | level | steps |\n| --- | --- | --- | --- | --- |\n"


def _kind(row: dict[str, Any]) -> str:
    change = f"Nearest equivalent: {row['change']}" if row["stands_in_for"] else row["change"]
    return f"| `{row['fault']}` | {change} | `{row['rule']}` | {row['level']} | {row['steps']} |\n"


def _rule(row: dict[str, Any]) -> str:
    return f"| `{row['rule']}` | {row['change']} | {'yes' * row['alone']} | {row['level']} | {row['steps']} |\n"


def main() -> None:
    report = json.load(sys.stdin)
    if report["caught"] != report["faults"]:
        sys.exit("not every fault was caught")
    rows = report["rows"]
    reported = [row for row in rows if row["fault"] in REPORTED]
    for_rules = [row for row in rows if row["fault"] == row["rule"]]
    for_components = [row for row in rows if row not in reported + for_rules]
    matrix = [
        f"\nThe gate holds with seed {report['seed']}: {len(reported)} faults from public bug reports, ",
        f"{len(for_components)} written for a component and {len(for_rules)} written for a rule are all caught.\n",
        f"Of the first group, {len(report['need_hardware'])} are stand-ins for kinds that need hardware. ",
        f"The median shrunk trace has {report['median_steps']:g} steps.\n",
        "`kvconform faults --json | python -m scripts.faults_page` writes this section.\n",
        "\n### Kinds from public bug reports\n\n",
        _KIND_COLUMNS,
        *map(_kind, reported),
        "\n### Faults written for a component\n\n",
        _KIND_COLUMNS,
        *map(_kind, for_components),
        "\n### Faults written for a rule\n\n",
        "| fault and rule | what is planted | run alone | level | steps |\n| --- | --- | --- | --- | --- |\n",
        *map(_rule, for_rules),
    ]
    PAGE.write_text("".join([PAGE.read_text().partition(HEADING)[0], HEADING, *matrix]))


if __name__ == "__main__":
    main()
