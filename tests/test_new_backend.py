"""`kvconform new-backend`, and backends that other packages register."""

import subprocess
import sys

import pytest
import torch

from kvconform.backends import with_kernels


def test_the_package_installs_passes_and_fails_once_its_kernel_is_wrong(kvconform, tmp_path, monkeypatch):
    assert kvconform("new-backend", "ports/My Chip")[0] == 0
    install = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index", "--target", "site"]
    subprocess.run([*install, "./ports/My Chip"], check=True, stdout=subprocess.DEVNULL)
    monkeypatch.syspath_prepend(tmp_path / "site")
    check = ("run", "--backend", "my-chip", "--level", "smoke", "-k", "allocator.paged/ or allocator.token/trace")
    code, output = kvconform(*check)
    assert code == 0
    assert "0 failed, 1 unsupported" in output

    source = tmp_path / "site/kvconform_my_chip.py"
    source.write_text(source.read_text().replace("cumsum(0) - 1", "cumsum(0)"))
    code, output = kvconform(*check, "-x")
    assert code == 1
    assert "alloc_decode" in output


@pytest.mark.parametrize(
    ("name", "cause"), [(".", "not empty"), ("Torch", "cannot be one of"), ("kept/x", "directory")]
)
def test_a_folder_that_cannot_be_used_is_left_as_it_is(kvconform, tmp_path, name, cause):
    (tmp_path / "kept").write_text("mine")
    code, output = kvconform("new-backend", name)
    assert code == 2
    assert cause in output
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


def test_a_misspelt_kernel_or_component_is_named():
    with pytest.raises(ValueError, match=r"unknown kernel 'extned'; there are .*extend"):
        with_kernels("mine", torch.device("cpu"), extned=print)
    with pytest.raises(ValueError, match=r"has no 'allocator\.pages'"):
        with_kernels("mine", torch.device("cpu")).only("allocator.pages")
