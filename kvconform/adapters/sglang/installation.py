"""Imports SGLang as a server's worker would: platform, plug-ins, then settings."""

import importlib.util
import logging
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from packaging.version import InvalidVersion, Version

from kvconform.adapters.sglang import ascend_stand_ins
from kvconform.contract import BackendUnavailableError
from kvconform.devices import simulation

_INIT_NPU = "hardware_backend.npu.utils:init_npu_backend"
_PUBLISH = "server_args:set_global_server_args_for_scheduler"
_SEARCHED_FOLDERS = ("mem_cache", "managers")
_DEFINITION = re.compile(rb"^(?:class|def) (\w+)", re.MULTILINE)


class Installation:
    def __init__(self, device: torch.device) -> None:
        spec = importlib.util.find_spec("sglang")
        if spec is None or spec.origin is None:  # Any folder called sglang has a spec.
            raise BackendUnavailableError("SGLang is not installed in this Python environment")
        self._source = Path(spec.origin).parent / "srt"
        self.moved: dict[str, str] = {}
        """For each class or function that was found in another module, the name that it has in this SGLang."""
        self.simulated = simulation(device) is not None
        if self.simulated:
            if device.type != "npu":
                raise BackendUnavailableError(
                    "SGLang's CUDA kernels are compiled for a GPU and have no stand-ins; use --device cpu or sim-npu"
                )
            ascend_stand_ins.install()
        if device.type == "cpu" or self.simulated:
            os.environ.setdefault("TRITON_INTERPRET", "1")
        # SGLang compiles its page hash with ninja, which a venv that is not activated hides.
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
        self.device = device
        self.on_rocm = device.type == "cuda" and torch.version.hip is not None
        self.interpreted = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
        self.version = _version(pkgutil.resolve_name("sglang:__version__"))
        self.platform: Any = None
        self.hooked: list[str] = []
        """The dotted names of what plug-ins have patched."""
        with _no_logged_failure():
            if self.has("plugins:load_plugins"):
                self.find("plugins:load_plugins")()
                self.hooked = sorted(getattr(self.find("plugins:HookRegistry"), "_patched", ()))
                self.platform = self.find("platforms:current_platform")
        if device.index is not None and device.type != "cpu":
            # A server selects its card, and gives its classes the bare type. They look that name up in tables.
            torch.get_device_module(device).set_device(device)
        if device.type == "npu" and self.has(_INIT_NPU):
            self.find(_INIT_NPU)()
        elif self.platform is not None and self.platform.is_out_of_tree():
            self.platform.init_backend()
        self._settings: Any = None
        self.configure()
        if self.has("runtime_context:ParallelContext.override_permanently"):  # A server learns it from its group.
            self.find("runtime_context:get_parallel")().override_permanently(attn_dcp_rank=0)

    def find(self, name: str) -> Any:
        """`module:name` below `sglang.srt`, or with its full name.

        Releases move their classes and functions. So if it is not there, the one module that defines it is asked.
        """
        try:
            return _resolve(self.moved.get(name, name))
        except (ModuleNotFoundError, AttributeError):
            module, _, member = name.partition(":")
            homes = self._definitions.get(member, []) if module.startswith(_SEARCHED_FOLDERS) else []
            if len(homes) != 1 or homes == [module]:
                raise
        found = _resolve(f"{homes[0]}:{member}")
        self.moved[name] = f"{homes[0]}:{member}"
        return found

    @cached_property
    def _definitions(self) -> dict[str, list[str]]:
        homes: dict[str, list[str]] = {}
        for path in (path for folder in _SEARCHED_FOLDERS for path in (self._source / folder).rglob("*.py")):
            module = ".".join(path.relative_to(self._source).with_suffix("").parts).removesuffix(".__init__")
            for name in set(_DEFINITION.findall(path.read_bytes())):
                homes.setdefault(name.decode(), []).append(module)
        return homes

    def first(self, *names: str) -> Any:
        """Finds the first of these that exists, for what a release has renamed."""
        return self.find(next(filter(self.has, names), names[0]))

    def has(self, name: str) -> bool:
        """A package that SGLang needs and lacks is still an error."""
        try:
            self.find(name)
        except ModuleNotFoundError as error:
            if not (error.name or "").startswith("sglang."):
                raise
            return False
        except AttributeError:
            return False
        return True

    def configure(self, **server_args: Any) -> None:
        """Publishes these server arguments in place of the last ones. SGLang keeps one set for the process."""
        if self._settings == server_args:
            return
        fields = {"device": self.device.type, "attention_backend": self._attention_backend(), **server_args}
        if self.has("runtime_context:RuntimeContext.override_server_args"):
            self.find("runtime_context:get_context")().override_server_args(**fields).install()
        elif self.has(_PUBLISH):  # With this model's name, the record checks nothing and loads nothing.
            settings = self.find("server_args:ServerArgs")(model_path="dummy")
            vars(settings).update(fields)
            self.find(_PUBLISH)(settings)
        self._settings = server_args

    def handed_over(self, hook: str) -> Any:
        """The platform's paged allocator or its pool of this kind. None where SGLang would use its own."""
        platform = self.platform
        by_kind = hasattr(platform, "get_kv_pool_cls")
        if platform is None or not (by_kind or platform.is_out_of_tree()):
            return None
        with suppress(NotImplementedError):
            if hook == "paged":
                return platform.get_paged_allocator_cls()
            return platform.get_kv_pool_cls(kind=hook) if by_kind else getattr(platform, f"get_{hook}_kv_pool_cls")()
        return None

    def _attention_backend(self) -> str:
        """It decides which pools a platform hands over, and whether Triton kernels use the request table."""
        platform = self.platform
        if platform is not None and (platform.is_out_of_tree() or platform.device_type == self.device.type):
            with suppress(NotImplementedError):
                return str(platform.get_default_attention_backend())
        return "ascend" if self.device.type == "npu" else "triton"


def _resolve(name: str) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of each quantization method that the device lacks.
        return pkgutil.resolve_name(name if name.startswith("sglang.") else f"sglang.srt.{name}")


def _version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        return Version("0")


class _Failures(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage() + (f" ({record.exc_info[1]!r})" if record.exc_info else ""))


@contextmanager
def _no_logged_failure() -> Iterator[None]:
    """SGLang only logs a plug-in that fails, and goes on with its own classes. A run would then pass for the port."""
    failures, loggers = _Failures(), [logging.getLogger(f"sglang.srt.{name}") for name in ("plugins", "platforms")]
    for logger in loggers:
        logger.addHandler(failures)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(failures)
    if failures.messages:
        cause = "; ".join(failures.messages)
        raise BackendUnavailableError(f"{cause}; repair that plug-in, or leave it out with SGLANG_PLUGINS")
