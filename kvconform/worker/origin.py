"""Which code and which machine a run is about: the port's own parts, their version, and the device's driver."""

import hashlib
import platform
import re
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import msgspec
import torch

from kvconform.backends import registered
from kvconform.contract import Backend
from kvconform.contract.backend import is_a_ports, name_of
from kvconform.devices import simulation

_NVIDIA = "/proc/driver/nvidia/version", r"Kernel Module.*? (\d+\.[\d.]+)"
_AMD = "/sys/module/amdgpu/version", r"(\S+)"
_ASCEND = "/usr/local/Ascend/driver/version.info", r"Version=(\S+)"


class Port(msgspec.Struct, frozen=True, omit_defaults=True):
    """The code that a port supplied."""

    version: str
    kernels: list[str] = []
    classes: list[str] = []
    """The components that have a class or a factory of the port's."""
    other_code: str = "kvconform"


def port_of(backend: Backend, given_as: str) -> Port:
    factories = {component: name_of(each) for component, each in backend.factories.items() if is_a_ports(each)}
    classes = sorted({*backend.own_classes, *factories})
    version = backend.version
    if not version:
        entry_point = None if ":" in given_as else registered().get(given_as)
        modules = [(entry_point.value if entry_point else given_as).rpartition(":")[0]]
        modules += [factories.get(each) or backend.implementations.get(each, "") for each in classes]
        packages = dict.fromkeys(name.partition(".")[0] for name in modules if name) or [backend.other_code.lower()]
        released = {modules[0].partition(".")[0]: entry_point.dist.version} if entry_point and entry_point.dist else {}
        version = "; ".join(_version_of(package, released.get(package)) for package in packages)
    return Port(version, sorted(backend.own_kernels), classes, backend.other_code)


def _version_of(package: str, version: str | None) -> str:
    """Gives the installed version and the commit of a top-level module, or else a checksum of its file."""
    module = sys.modules.get(package)
    file = Path(getattr(module, "__file__", None) or "")
    version = version or getattr(module, "__version__", None)
    with suppress(metadata.PackageNotFoundError):
        version = version or metadata.version(package)
    found = [str(version)] if version else []
    if file.is_file():
        found += _commit_of(file)
        found = found or [f"sha256 {hashlib.sha256(file.read_bytes()).hexdigest()[:12]} of {file.name}"]
    return f"{package} {', '.join(found) or 'of an unknown version'}"


def _commit_of(file: Path) -> list[str]:
    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=file.parent, capture_output=True, text=True, check=True).stdout

    try:
        git("ls-files", "--error-unmatch", file.name)  # A venv may lie in a repository that is not the port's.
        changed = git("--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
        return [f"commit {git('rev-parse', '--short=12', 'HEAD').strip()}{' with changes' * bool(changed)}"]
    except (OSError, subprocess.CalledProcessError):
        return []


def device_name(device: torch.device) -> str:
    if name_of_device := getattr(torch.get_device_module(device), "get_device_name", None):
        return str(name_of_device(device))
    return _read("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()


def driver_of(device: torch.device) -> str:
    if simulation(device):
        return "none, as the device is simulated"
    if device.type == "cpu":
        return f"none; the system is {platform.system()} {platform.release()}"
    if device.type == "cuda" and torch.version.hip:
        return f"amdgpu {_read(*_AMD) or 'of an unknown version'}, with ROCm {torch.version.hip}"
    if device.type == "cuda":
        return f"NVIDIA {_read(*_NVIDIA) or 'of an unknown version'}, with CUDA {torch.version.cuda}"
    with suppress(AttributeError, RuntimeError):
        return str(torch.get_device_module(device).get_device_properties(device).driver_version)
    return _read(*_ASCEND) if device.type == "npu" else ""


def _read(file: str, pattern: str) -> str:
    with suppress(OSError):
        if found := re.search(pattern, Path(file).read_text(errors="replace")):
            return found[1]
    return ""
