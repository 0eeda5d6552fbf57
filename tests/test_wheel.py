"""The package as users install it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_has_one_import_name_and_runs_outside_the_checkout(tmp_path):
    source, site, elsewhere = tmp_path / "source", tmp_path / "site", tmp_path / "elsewhere"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["kvconform"]

    elsewhere.mkdir()
    (elsewhere / "conftest.py").write_text("raise SystemExit('the folder has a pytest set-up of its own')")
    command = [sys.executable, "-m", "kvconform", "run", "--level", "smoke", "--backend", "torch", "-k", "trace"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(command, cwd=elsewhere, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"rootdir: {site}" in done.stdout
    assert [path.name for path in elsewhere.iterdir()] == ["conftest.py"]
    command = [sys.executable, "-m", "kvconform", "bench", "--backend", "torch", "--in-process", "-k", "paged/decode"]
    done = subprocess.run(
        [*command, "--benchmark-disable"], cwd=elsewhere, env=environment, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout + done.stderr
