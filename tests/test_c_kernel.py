"""The porting guide's C kernel builds and passes, and a fault in it is found."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from kvconform.verdict.model import read_report

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "c_kernel"
GUIDE = (ROOT / "docs" / "porting.md").read_text()


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
@pytest.mark.parametrize(("step", "code"), [("next++", 0), ("next", 1)])
def test_the_example_is_judged_by_its_c_code(kvconform, tmp_path, monkeypatch, step, code):
    shutil.copy(EXAMPLE / "c_port.py", tmp_path)
    (tmp_path / "decode.c").write_text((EXAMPLE / "decode.c").read_text().replace("next++", step))
    subprocess.run(re.search(r"^cc .*", GUIDE, re.MULTILINE)[0].split(), check=True)
    monkeypatch.syspath_prepend(tmp_path)
    options = ["--backend", "c_port:backend", "--device", "cpu", "--level", "smoke", "--report", "report", "-x"]
    seen, output = kvconform("run", *options, "-k", "(allocator.paged/ or allocator.swa/) and not /debug/")
    assert (seen, "allocator.decode" in output) == (code, bool(code)), output
    (backend,) = read_report(tmp_path / "report" / "report.json").backends
    assert "1 kernel (decode)" in backend.scope


def test_the_guide_quotes_the_example():
    section = GUIDE.partition("### A kernel in C")[2].partition("\n### ")[0]
    quotes = dict(re.findall(r"```(c|python)\n(.*?)```", section, re.DOTALL))
    assert quotes["c"] in (EXAMPLE / "decode.c").read_text()
    assert quotes["python"] in (EXAMPLE / "c_port.py").read_text()
