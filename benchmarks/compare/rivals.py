"""Keeps Triton's interpreter out of every time."""

import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor

from kvconform.contract import Backend
from kvconform.engine.errors import UnsupportedError

_MEMORY_LAYER = "sglang.srt.mem_cache"
_EXTENDING = ("allocator.paged", "multi_ended_allocator", "kv.alloc.chain")


class InterpretedError(UnsupportedError):
    pass


@contextmanager
def without_interpreter(rival: Backend | None) -> Iterator[None]:
    """An interpreted launch raises InterpretedError. Where SGLang also has PyTorch code for a kernel, that runs."""
    with ExitStack() as stack:
        if interpreter := sys.modules.get("triton.runtime.interpreter"):
            stack.enter_context(patch.object(interpreter.GridExecutor, "__call__", side_effect=InterpretedError))
        if rival is not None and (rival.name, rival.mode) == ("sglang", "interpreted"):
            stack.enter_context(patch.dict(os.environ, SGLANG_NATIVE_MOVE_KV_CACHE="1"))
            for target, stand_in in _pytorch_paths().items():
                stack.enter_context(patch(f"{_MEMORY_LAYER}.{target}", stand_in))
        yield


def _pytorch_paths() -> dict[str, Any]:
    """Gives a stand-in for each kernel that this release has, with PyTorch code of its own for the same call."""
    paths: dict[str, Any] = {
        "memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup": lambda pool: None
    }  # It is unused.
    if extend := _find("allocator.paged.alloc_extend_naive"):
        paths |= {f"{module}.alloc_extend_kernel": _AsKernel(extend) for module in _EXTENDING}
    if last_loc := _find("allocation.get_last_loc_torch"):
        paths["allocation.get_last_loc_triton"] = last_loc
    return {target: stand_in for target, stand_in in paths.items() if _find(target)}


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"{_MEMORY_LAYER}.{name}")
    except (AttributeError, ImportError):
        return None


class _AsKernel:
    """SGLang's PyTorch extend, called as its kernel is."""

    def __init__(self, extend: Callable[..., None]) -> None:
        self._extend = extend

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self._launch

    def _launch(
        self,
        prefix_lens: Tensor,
        seq_lens: Tensor,
        last_loc: Tensor,
        pages: Tensor,
        out: Tensor,
        _: int,
        page_size: int,
    ) -> None:
        self._extend(prefix_lens, seq_lens, last_loc, pages, out, page_size, out.device)
