"""Puts the watch and the served classes into SGLang's scheduler."""

import logging
import pkgutil
import tempfile
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from packaging.version import Version

from kvconform.live.plugin import SERVE, WATCH, refusal

_OLDEST = Version("0.5.19")


class RefusedError(Exception):
    """The server is set up in a way that the plug-in cannot watch or serve. It stops the scheduler as that starts."""


def find(name: str) -> Any:
    """Gives `module:name` below `sglang.srt`."""
    return pkgutil.resolve_name(f"sglang.srt.{name}")


def release() -> Version:
    return Version(pkgutil.resolve_name("sglang:__version__"))


def install_after_other_plugins(folder: str, backend: str) -> None:
    """The hooks wait for the others, as a platform's plug-in may be what makes SGLang's scheduler importable.

    They do not go through SGLang's registry, which only logs a hook that it cannot apply.
    """
    if (0, 1) <= release().release < _OLDEST.release:  # A checkout with no tags calls itself 0.0.0.
        raise ValueError(f"the plug-in needs SGLang {_OLDEST} or later, and this is {release()}")
    if folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    registry = find("plugins.hook_registry:HookRegistry")
    apply_hooks = vars(registry)["apply_hooks"]

    def apply_and_install() -> None:
        registry.apply_hooks = apply_hooks
        registry.apply_hooks()
        try:
            _install(folder, backend)
        except Exception as error:
            raise refusal(error) from error

    registry.apply_hooks = apply_and_install


def _install(folder: str, backend: str) -> None:
    logging.getLogger("kvconform").setLevel(logging.INFO)  # An `Engine` shows only errors by default.
    if backend:
        from kvconform.live.serving import Serving

        Serving(backend, is_watched=bool(folder)).install()
    if folder:
        from kvconform.live import watching

        watching.install(Path(folder).resolve())


def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Replaces a function of a class or a module. `hook` gets the original, and then the call's arguments."""
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: hook(original, *args, **kwargs)))


_NEITHER: dict[str, Callable[[Any], bool]] = {
    "--disaggregation-mode": lambda args: args.disaggregation_mode != "null",
    "--pp-size above 1": lambda args: args.pp_size > 1,
    "--dcp-size above 1": lambda args: getattr(args, "dcp_size", 1) > 1,
}
_FLAGS_OF_NEITHER = (
    *("enable_hierarchical_cache", "enable_lmcache", "enable_flexkv", "enable_unified_cache_external_linker"),
    *("enable_hisparse", "enable_unified_memory", "enable_streaming_session", "enable_pdmux", "dllm_algorithm"),
    *("enable_pd_role_switch", "enable_kv_cache_sharding"),
)
"""With each of these, something other than a running request or the tree holds pages, rows or locks."""
_FLAGS_NOT_SERVED = (
    *("enable_session_radix_cache", "enable_memory_saver", "enable_page_major_kv_layout", "kv_events_config"),
    *("radix_cache_backend", "radix_eviction_policy_config", "prefill_only_disable_kv_cache"),
)


def check_arguments(variable: str, args: Any) -> None:
    """Raises RefusedError for server arguments that the variable does not go with."""
    flags = _FLAGS_OF_NEITHER + _FLAGS_NOT_SERVED * (variable == SERVE)
    found = [f"--{flag.replace('_', '-')}" for flag in flags if getattr(args, flag, None)]
    found += [name for name, is_set in _NEITHER.items() if is_set(args)]
    if variable != WATCH and args.schedule_policy == "dfs-weight":
        found.append("--schedule-policy dfs-weight")
    if found:
        raise RefusedError(f"kvconform: {variable} does not work with {', '.join(found)}")
