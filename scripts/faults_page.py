"""Rewrites the matrix at the end of docs/faults.md: `kvconform faults --json | python -m scripts.faults_page`."""

import json
import sys
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "faults.md"
HEADING = "## The matrix\n"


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
    matrix = [
        f"\n{report['caught']} of {report['faults']} faults are caught with seed {report['seed']}. ",
        f"The median shrunk trace has {report['median_steps']:g} steps.\n",
        "`kvconform faults --json | python -m scripts.faults_page` writes this section.\n",
        "\n### Kinds from bug reports\n\n",
        "| fault | what is planted | caught by | level | steps |\n| --- | --- | --- | --- | --- |\n",
        *(_kind(row) for row in rows if row["fault"] != row["rule"]),
        "\n### One for each other rule\n\n",
        "| fault and rule | what is planted | run alone | level | steps |\n| --- | --- | --- | --- | --- |\n",
        *(_rule(row) for row in rows if row["fault"] == row["rule"]),
    ]
    PAGE.write_text("".join([PAGE.read_text().partition(HEADING)[0], HEADING, *matrix]))


if __name__ == "__main__":
    main()
