"""Imports SGLang as a server's worker would: platform, plug-ins, then settings."""

import importlib.util
import logging
import os
import pkgutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from packaging.version import InvalidVersion, Version

from kvconform.adapters.sglang import ascend_stand_ins
from kvconform.contract import BackendUnavailableError
from kvconform.devices import simulation

_INIT_NPU = "hardware_backend.npu.utils:init_npu_backend"


class Installation:
    def __init__(self, device: torch.device) -> None:
        spec = importlib.util.find_spec("sglang")
        if spec is None or spec.origin is None:  # Any folder called sglang has a spec.
            raise BackendUnavailableError("SGLang is not installed in this Python environment")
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
        """`module:name` below `sglang.srt`, or with its full name."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of each quantization method that the device lacks.
            return pkgutil.resolve_name(name if name.startswith("sglang.") else f"sglang.srt.{name}")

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
        if self._settings == server_args or not self.has("runtime_context:RuntimeContext.override_server_args"):
            return
        fields = {"device": self.device.type, "attention_backend": self._attention_backend(), **server_args}
        self.find("runtime_context:get_context")().override_server_args(**fields).install()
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
