"""The steps of scripts/gpu, with programs in place of Python and NVIDIA's tools that only log their calls."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import msgspec
import pytest

ROOT = Path(__file__).parents[1]
STEPS = ["suite", "suite-torch", "memcheck", "racecheck", "synccheck", "benchmarks", "targets"]
LOGGER = """#!/usr/bin/env bash
if [[ $1 == -c ]]; then
    for package in "${@:3}"; do [[ $package != "$LACKS" ]] || echo "$package"; done
    exit 0
fi
call="${0##*/} $*"
echo "$call" >>calls
[[ $call != *"$FAILS"* ]]
"""


@pytest.fixture
def gpu(tmp_path):
    """Runs the script with a PATH that has no real tool of NVIDIA's. A call fails if it contains `fails`."""
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("bash", "cat", "dirname", "env", "mkdir", "mktemp", "rm", "tee"):
        (programs / name).symlink_to(shutil.which(name))
    for name in ("python", "nvidia-smi", "compute-sanitizer"):
        (programs / name).write_text(LOGGER)
        (programs / name).chmod(0o755)

    def run(*words, python="python", fails="nothing", lacks="nothing"):
        settings = os.environ | {"PATH": str(programs), "FAILS": fails, "LACKS": lacks}
        command = [ROOT / "scripts/gpu", "--python", python, *words]
        return subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)

    return run


def outcomes(done):
    return dict(re.findall(r"^([\w -]+): (passed|FAILED|not run)", done.stdout, re.MULTILINE))


def test_every_step_runs_and_the_summary_is_printed_and_kept(gpu, tmp_path):
    done = gpu("--level", "standard", "my results")
    assert (done.returncode, outcomes(done)) == (0, dict.fromkeys(STEPS, "passed"))
    assert done.stdout.endswith((tmp_path / "my results/summary.txt").read_text())
    calls = (tmp_path / "calls").read_text()
    for backend in ("triton", "torch"):
        assert f"python -m kvconform run --backend {backend} --device cuda --level standard --report" in calls
    assert "--against sglang" in calls


def test_the_run_goes_on_after_a_failed_step(gpu):
    done = gpu(fails="--tool memcheck")
    assert (done.returncode, outcomes(done)) == (1, dict.fromkeys(STEPS, "passed") | {"memcheck": "FAILED"})


@pytest.mark.parametrize("step", ["suite", "suite-torch"])
def test_a_failed_suite_leaves_no_timings(gpu, tmp_path, step):
    earlier = tmp_path / "out/benchmarks.json"
    earlier.parent.mkdir()
    earlier.write_text("{}")
    done = gpu("out", fails="--backend triton --device cuda --level deep" if step == "suite" else "--backend torch")
    changed = {step: "FAILED", "benchmarks": "not run", "targets": "not run"}
    assert (done.returncode, outcomes(done)) == (1, dict.fromkeys(STEPS, "passed") | changed)
    assert not earlier.exists()


def test_named_steps_run_alone_and_their_timings_carry_a_warning(gpu, tmp_path):
    done = gpu("--step", "benchmarks", "--step", "racecheck")
    changed = {"racecheck": "passed", "benchmarks": "passed"}
    assert (done.returncode, outcomes(done)) == (0, dict.fromkeys(STEPS, "not run") | changed)
    assert "These timings count only if the step suite passes" in done.stdout
    assert (tmp_path / "calls").read_text().count("-m kvconform") == 2


def test_sglang_is_never_installed_into_the_users_python(gpu, tmp_path):
    done = gpu(lacks="sglang")
    assert "targets against SGLang: not run (SGLang is not installed)" in done.stdout
    calls = (tmp_path / "calls").read_text()
    assert "--against none" in calls
    assert "-m pip" not in calls


def test_a_missing_sanitizer_is_a_failure_only_if_its_step_was_named(gpu, tmp_path):
    (tmp_path / "bin/compute-sanitizer").unlink()
    for words, status in [((), 0), (("--step", "memcheck"), 1)]:
        done = gpu(*words)
        assert done.returncode == status
        assert "memcheck: not run (compute-sanitizer is not on PATH)" in done.stdout


def test_a_dry_run_needs_no_gpu_but_does_need_the_comparison_to_be_written(gpu, tmp_path):
    (tmp_path / "bin/nvidia-smi").unlink()
    assert "nvidia-smi is not on PATH" in gpu().stderr
    assert gpu("--dry-run").returncode == 0
    assert "--device cuda" not in (tmp_path / "calls").read_text()
    assert outcomes(gpu("--dry-run", fails="kvconform compare"))["targets"] == "FAILED"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--step", "sweet"], "there is no step sweet"),
        (["--step"], "--step needs a value"),
        (["--level", "all"], "there is no level all"),
        (["--wheels", "nowhere"], "there is no wheel in nowhere"),
        (["--python", "python9"], "there is no program python9"),
        (["one", "two"], "unexpected argument two"),
    ],
)
def test_bad_arguments_are_named_before_anything_runs(gpu, tmp_path, words, message):
    done = gpu(*words)
    assert done.returncode == 2
    assert message in done.stderr
    assert [each.name for each in tmp_path.iterdir()] == ["bin"]


def test_missing_packages_are_named_and_wheels_supply_them(gpu, tmp_path):
    bare = tmp_path / "bare"
    subprocess.run([sys.executable, "-m", "venv", bare], check=True)
    with zipfile.ZipFile(tmp_path / "msgspec-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("msgspec.py", "")
        wheel.writestr("msgspec-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: msgspec\nVersion: 1\n")
        wheel.writestr("msgspec-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("msgspec-1.dist-info/RECORD", "")

    def lacking(*words):
        done = gpu(*words, python=bare / "bin/python")
        assert done.returncode == 2
        return set(re.search(r"lacks these packages: (.*)", done.stderr)[1].split())

    project = msgspec.toml.decode((ROOT / "pyproject.toml").read_bytes())["project"]
    needed = {re.match(r"[\w-]+", each)[0] for each in project["dependencies"]} | {"triton"}
    assert lacking("--wheels", ".") == needed - {"msgspec"}
    assert lacking() == needed
