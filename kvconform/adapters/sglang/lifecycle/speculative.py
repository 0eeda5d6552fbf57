"""SGLang's index functions for speculative decoding. Each is looked up by name, and left out where it is missing."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any
from unittest import mock

from torch import Tensor

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part
from kvconform.contract.lifecycle.speculative import SpeculativeConfig, SpeculativeIndices
from kvconform.engine.errors import UnsupportedError

_HOMES = (
    "sglang.srt.mem_cache.allocation",
    "sglang.kernels.ops.speculative.cache_locs",
    "sglang.kernels.ops.speculative.eagle",
    "sglang.srt.speculative.triton_ops.cache_locs",
    "sglang.srt.speculative.spec_utils",
    "sglang.srt.speculative.eagle_worker_common",
    "sglang.srt.speculative.eagle_info_v2",
)
_OPERATIONS = [name for name in vars(SpeculativeIndices) if not name.startswith("_")]
_BY_DEVICE = ("assign_extend_cache_locs_func", "assign_extend_cache_locs_uniform_func")
"""These have a branch for each kind of device, and none for a CPU without sgl_kernel."""
_DEVICE_FLAGS = ("_is_cuda", "_is_hip", "_is_musa", "_is_xpu", "_is_npu", "_is_cpu")
_FREEING = (
    *("get_src_tgt_cache_loc", "get_target_cache_loc"),
    *("align_evict_mask_to_page_size", "filter_finished_cache_loc_kernel"),
)
"""SGLang 0.5.19 has these and no longer calls them, so they need not work with another vendor's Triton."""


class _MissingMemberError(UnsupportedError, AttributeError):
    """It is an AttributeError too, so that `getattr` with a default works on a stand-in."""


class _StandIn:
    """Has only the members that the known releases read. A call that reads another is unsupported."""

    def __init__(self, **members: Any) -> None:
        vars(self).update(members)

    def __getattr__(self, name: str) -> Any:
        raise _MissingMemberError(f"this SGLang's speculative functions read {name}, which the adapter does not have")


class _SlotsAssignedError(Exception):
    pass


class _DraftInput(_StandIn):
    """`prepare_for_draft` first writes to this once it has the slots. The rest of it needs a model."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise _SlotsAssignedError


def _prepare_draft(
    prepare: Any, pool: Any, rows: Tensor, table: Tensor, seq_lens: Tensor, topk: int, num_steps: int, page_size: int
) -> Any:
    batch = _StandIn(
        forward_mode=_StandIn(is_idle=lambda: False),
        token_to_kv_pool_allocator=_StandIn(page_size=page_size),
        req_pool_indices=rows,
        seq_lens=seq_lens,
        device=table.device,
    )
    runner = _StandIn(token_to_kv_pool=_pool(pool), model_config=_StandIn(model_is_mrope=False))
    with suppress(_SlotsAssignedError):
        prepare(_DraftInput(), _StandIn(req_to_token=table), batch, None, runner, topk, num_steps)
    return batch.out_cache_loc


def _pool(pool: Any) -> _StandIn:
    return _StandIn(move_kv_cache=pool.move_kv_cache)


def _copy_tails(function: Any, pool: Any, *arguments: Any) -> None:
    function(_pool(pool), *arguments)


def _move(function: Any, batch: Any, accept_index: Tensor, num_correct: Tensor, allocator: Any) -> None:
    table = _StandIn(req_to_token=batch.req_to_token_pool.req_to_token)
    members = {name: getattr(batch, name) for name in ("req_pool_indices", "seq_lens", "out_cache_loc")}
    owner = _StandIn(get_kvcache=partial(_pool, allocator.get_kvcache()))
    function(_StandIn(req_to_token_pool=table, **members), accept_index, num_correct, owner)


def _uncompiled(function: Any, *arguments: Any) -> Any:
    """`torch.compile` would take longer than all the cases."""
    return getattr(function, "_torchdynamo_orig_callable", function)(*arguments)


def _upper(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _launch_contiguous(kernel: Any, rows: Tensor, table: Tensor, seq_lens: Tensor, out: Tensor, *tree: int) -> None:
    kernel[(len(rows),)](rows, table, seq_lens, out, table.shape[1], *tree)


def _launch_split(kernel: Any, *arguments: Any) -> None:
    batch_size, width = len(arguments[2]), arguments[-1]
    kernel[(batch_size,)](*arguments, _upper(width), _upper(batch_size))


def _launch_align(kernel: Any, seq_lens: Tensor, mask: Tensor, page_size: int, width: int) -> None:
    """The lengths go as int64, as in a server. With int32 ones, the kernel's arithmetic would be unsigned."""
    kernel[(len(seq_lens),)](seq_lens.long(), mask, page_size, width, _upper(width))


def _launch_filter(kernel: Any, out: Tensor, targets: Tensor, num_correct: Tensor, num_kept: Tensor) -> None:
    upper_bounds = _upper(len(num_correct)), _upper(int(num_correct.max()) + 1)
    kernel[(len(num_correct),)](out, targets, num_correct, num_kept, *upper_bounds)


_CALLERS: dict[str, tuple[str, int, Callable[..., Any]]] = {
    "assign_draft_cache_locs_contiguous_func": ("assign_draft_cache_locs_contiguous", 7, _launch_contiguous),
    "prepare_draft_cache_locs": ("prepare_for_draft", 7, _prepare_draft),
    "get_target_cache_loc": ("get_target_cache_loc", 8, _launch_split),
    "align_evict_mask_to_page_size": ("align_evict_mask_to_page_size", 5, _launch_align),
    "filter_finished_cache_loc_kernel": ("filter_finished_cache_loc_kernel", 6, _launch_filter),
}
"""Where SGLang has no function with the contract's arguments: its own name, its number of arguments, and the caller."""
_WRAPPERS: dict[str, Callable[..., Any]] = {
    "duplicate_prefix_tail_to_draft_branches": _copy_tails,
    "move_accept_tokens_to_target_kvcache": _move,
    "get_src_tgt_cache_loc": _uncompiled,
}


@cache
def _modules(sglang: Installation) -> tuple[list[Any], list[str]]:
    """Gives the modules that exist, and a note for each that fails to load. No other component needs them."""
    modules, notes = [], []
    for name in _HOMES:
        try:
            modules += [sglang.find(name)] if sglang.has(name) else []
        except Exception as error:
            notes.append(f"{name} does not load ({type(error).__name__}: {error})")
    return modules, notes


def _find(sglang: Installation, name: str, num_arguments: int) -> Any:
    """Gives the function or kernel of this name, if it takes so many arguments."""
    found: Any = next((vars(module)[name] for module in _modules(sglang)[0] if name in vars(module)), None)
    with suppress(TypeError):
        inspect.signature(getattr(found, "fn", found)).bind(*range(num_arguments))
        return found
    return None


def _function(sglang: Installation, operation: str) -> Callable[..., Any] | None:
    num_arguments = len(inspect.signature(getattr(SpeculativeIndices, operation)).parameters) - 1
    if found := _find(sglang, operation, num_arguments):
        if operation in _BY_DEVICE and _needs_a_branch(sglang):
            return partial(_on_the_triton_branch, sglang, found)
        return partial(_WRAPPERS[operation], found) if operation in _WRAPPERS else found
    if operation in _CALLERS and (found := _find(sglang, *_CALLERS[operation][:2])):
        return partial(_CALLERS[operation][2], found)
    return None


def _flags(sglang: Installation) -> set[str]:
    return {flag for module in _modules(sglang)[0] for flag in _DEVICE_FLAGS if vars(module).get(flag)}


def _has_ported_code(sglang: Installation) -> bool:
    """Says whether a platform or a plug-in supplies one of the functions."""
    names = {*_OPERATIONS, *(name for name, _, _ in _CALLERS.values())}
    handed_over = getattr(sglang.platform, "get_speculative_cache_locs_fn", lambda: None)
    return any(target.rpartition(".")[2] in names for target in sglang.hooked) or handed_over() is not None


def _needs_a_branch(sglang: Installation) -> bool:
    return sglang.device.type == "cpu" and sglang.interpreted and not _flags(sglang)


def _on_the_triton_branch(sglang: Installation, function: Any, *arguments: Any) -> Any:
    """The branch for Intel's GPUs is plain Triton, which the interpreter runs. 0.5.14 has it for MUSA's."""
    names = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())
    flag = "_is_musa" if "_is_musa" in names and "_is_xpu" not in names else "_is_xpu"
    with ExitStack() as stack:
        for module in _modules(sglang)[0]:
            if flag in vars(module):
                stack.enter_context(mock.patch.object(module, flag, True))
        return function(*arguments)


class Functions:
    """SGLang's functions under the contract's names. Those that `port` has take their place."""

    def __init__(self, sglang: Installation, port: Any, config: SpeculativeConfig) -> None:
        if config.widths != "server" and (_flags(sglang) & {"_is_cpu", "_is_npu"} or _has_ported_code(sglang)):
            raise UnsupportedError("a vendor's operator need take only the integer widths that a server passes")
        for operation in _OPERATIONS:
            if function := getattr(port, operation, None) or _function(sglang, operation):
                setattr(self, operation, function)


def _left_out(sglang: Installation) -> list[str]:
    unfit = [*_BY_DEVICE] if sglang.simulated else []  # Ascend's operator has no stand-in.
    unfit += [] if sglang.device.type in ("cpu", "cuda") else _FREEING
    missing = [name for name in _OPERATIONS if name in unfit or not _function(sglang, name)]
    # A release without the function for fronts takes the move's targets from the request table.
    reads_the_table = {"fill_front_out_cache_loc_func", "move_accept_tokens_to_target_kvcache"} & {*missing}
    return missing + ["move_after_row_reuse"] * bool(reads_the_table)


def _obstacle(sglang: Installation) -> str | None:
    if {*_OPERATIONS} <= {*_left_out(sglang)}:
        return "; ".join(["this SGLang has none of the speculative functions", *_modules(sglang)[1]])
    if not (_flags(sglang) or _needs_a_branch(sglang) or _has_ported_code(sglang)):
        return "SGLang's speculative functions have no branch for this device, and no plug-in supplies one"
    return None


def _caveat(sglang: Installation) -> str:
    forced = ["the Triton branch is forced where a CPU has none"] * _needs_a_branch(sglang)
    ported = ["a platform or a plug-in supplies some functions"] * _has_ported_code(sglang)
    return "; ".join([*forced, *ported, *_modules(sglang)[1]])


PARTS = {
    SpeculativeConfig.component: Part("speculative", Functions, obstacle=_obstacle, left_out=_left_out, caveat=_caveat)
}
