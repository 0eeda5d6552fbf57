"""The compress step: checks, then one kernel that compresses and one that saves tokens."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.compressor import DecodePlan, PrefillPlan
from kvconform.optimized.checks import check, check_unique
from kvconform.optimized.compressor.choice import default_kernels
from kvconform.optimized.compressor.limits import check_between, on_host, window_size
from kvconform.optimized.kernels.compressor import WINDOW, CompressorKernels, Entries

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def compress_forward(
    kv_score_buffer: Tensor,
    kv_score_input: Tensor,
    ape: Tensor,
    plan: DecodePlan | PrefillPlan,
    *,
    head_dim: int,
    compress_ratio: int,
    out: Tensor | None = None,
    kernels: CompressorKernels | None = None,
    debug: bool = False,
) -> Tensor:
    pool, tokens = kv_score_buffer, kv_score_input
    check(plan.compress_ratio == compress_ratio, f"the plan is for ratio {plan.compress_ratio}, not {compress_ratio}")
    compresses, writes = _read_plan(pool, tokens, plan, head_dim, debug)
    _check_tensor("ape", ape, (WINDOW[compress_ratio], head_dim), pool.device)
    if out is None:
        out = tokens.new_empty(len(compresses.fields), head_dim)
    _check_tensor("out", out, (len(compresses.fields), head_dim), pool.device)
    if debug:
        check_unique(writes.fields[writes.fields[:, 0] != -1, 1], "write slot")

    kernels = kernels or default_kernels(pool.device.type)
    if writes.is_decode and len(writes.fields):
        kernels.write(pool, tokens, writes)
    if len(compresses.fields):
        kernels.compress(pool, tokens, compresses, ape.to(tokens.dtype), out)
    if not writes.is_decode and len(writes.fields):
        kernels.write(pool, tokens, writes)
    return out


def gather_windows(
    kv_score_buffer: Tensor,
    kv_score_input: Tensor,
    plan: DecodePlan | PrefillPlan,
    *,
    head_dim: int,
    kernels: CompressorKernels | None = None,
    debug: bool = False,
) -> Tensor:
    pool, tokens = kv_score_buffer, kv_score_input
    entries, _ = _read_plan(pool, tokens, plan, head_dim, debug)
    windows = tokens.new_empty(len(entries.fields), WINDOW[plan.compress_ratio], 2, head_dim)
    if len(windows):
        (kernels or default_kernels(pool.device.type)).gather(pool, tokens, entries, windows)
    return windows


def _read_plan(pool: Tensor, tokens: Tensor, plan: Any, head_dim: int, debug: bool) -> tuple[Entries, Entries]:
    """Checks a plan, and gives its entries that compress and those that write. A decode entry does both."""
    ratio = plan.compress_ratio
    check(head_dim > 0, f"head_dim must be positive, not {head_dim}")
    row_size = 2 * window_size(ratio) // ratio * head_dim
    _check_tensor("kv_score_buffer", pool, (*pool.shape[:1], ratio, row_size), pool.device)
    _check_tensor("kv_score_input", tokens, (*tokens.shape[:1], row_size), pool.device)
    if hasattr(plan, "plan_d"):
        compresses = writes = Entries(_fields(plan.plan_d, 16, pool.device), True)
        check(len(tokens) >= len(writes.fields), f"{len(writes.fields)} requests have {len(tokens)} input rows")
    else:
        compresses = Entries(_fields(plan.plan_c, 16, pool.device), False)
        writes = Entries(_fields(plan.plan_w, 8, pool.device), False)
    if debug or pool.is_cpu:
        _check_entries(compresses, writes, len(pool), ratio, len(tokens))
    return compresses, writes


def _check_tensor(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if tensor.shape != shape or tensor.dtype not in _FLOATS or tensor.device != device:
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise IllegalCallError(f"{name} must be float32, bfloat16 or float16 {list(shape)} on {device}, not {found}")


def _fields(plan: Tensor, size: int, device: torch.device) -> Tensor:
    if plan.dtype != torch.uint8 or plan.shape[1:] != (size,) or plan.device != device:
        found = f"{plan.dtype} {list(plan.shape)} on {plan.device}"
        raise IllegalCallError(f"a plan must be uint8 with {size} bytes per entry on {device}, not {found}")
    if plan.stride() != (size, 1) or plan.storage_offset() % 4:
        plan = plan.new_empty(plan.shape).copy_(plan)
    return plan.view(torch.int32)


def _check_entries(compresses: Entries, writes: Entries, num_pages: int, ratio: int, num_tokens: int) -> None:
    saved, rows = on_host(writes.fields), on_host(compresses.fields)
    if writes.is_decode:
        reads_pool = rows[:, 0] % ratio == 0
    else:
        saved, rows = saved[saved[:, 0] != -1], rows[rows[:, 0] != -1]
        buffer_lens, last = np.divmod(rows[:, 1] & 0xFFFFFFFF, 1 << 16)
        check_between(buffer_lens, 0, WINDOW[ratio] + 1, "buffer_len")
        first = last + 1 - (WINDOW[ratio] - buffer_lens)
        check_between(
            np.concatenate([saved[:, 0], first[first <= last], last[first <= last]]), 0, num_tokens, "input row"
        )
        reads_pool = buffer_lens > 0
    check_between(saved[:, 1], 0, num_pages * ratio, "write slot")
    check_between(rows[reads_pool, 2 if ratio == 4 else 3 :], 0, num_pages, "read page")
