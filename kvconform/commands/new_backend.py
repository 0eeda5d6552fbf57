"""`kvconform new-backend`: a package with one kernel, to start from."""

import argparse
import re
import shlex
import sys
import tempfile
from pathlib import Path
from string import Template

from kvconform.backends import NAMES

_TEMPLATES = Path(__file__).parent / "templates"


def main(options: argparse.Namespace) -> int:
    folder: Path = options.folder
    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).strip("-")
    try:
        if not name or name in NAMES:
            raise ValueError(f"its name needs a letter or a digit of ASCII, and cannot be one of {', '.join(NAMES)}")
        if folder.exists() and any(folder.iterdir()):
            raise ValueError("the folder is not empty")
        module = _write(folder, name)
    except (OSError, ValueError) as error:
        print(f"kvconform: {folder}: {getattr(error, 'strerror', None) or error}", file=sys.stderr)
        return 2
    print(f"The backend is in {folder / module}. Next:")
    print(f"    pip install --editable {shlex.quote(str(folder.resolve()))}")
    print(f"    kvconform run --backend {name}")
    return 0


def _write(folder: Path, name: str) -> str:
    module = f"kvconform_{name.replace('-', '_')}"
    files = {"pyproject.toml": "pyproject.toml.in", f"{module}.py": "backend.py.in"}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as staging:  # So that a full disk leaves no half of a package.
        for file, template in files.items():
            text = Template((_TEMPLATES / template).read_text()).substitute(name=name, module=module)
            Path(staging, file).write_text(text)
        for file in files:
            Path(staging, file).rename(folder / file)
    return f"{module}.py"
