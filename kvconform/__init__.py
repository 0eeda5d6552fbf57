"""Conformance suite for the KV-cache memory layer of LLM servers.

The public names are listed in docs/python.md. This module imports torch only on demand, so the command line
starts fast.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvconform.recording.recorder import record

__all__ = ["__version__", "record"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name != "record":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvconform.recording.recorder import record

    return record
