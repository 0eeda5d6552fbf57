"""The compress step.

A row of the input or the pool is values, then scores. At ratio 4 each of the two is an overlap part, then an own
part: a token is in the second half of one window with its own part, and in the first half of the next.
"""

import math
from typing import cast as as_type

import torch
from torch import Tensor

from kvconform.contract.compressor import DecodePlan, PrefillPlan
from kvconform.reference.compressor.entries import INVALID, CompressEntry, DecodeEntry, WriteEntry, unpack
from kvconform.reference.compressor.layouts import window_of
from kvconform.reference.pools.cast import cast
from kvconform.reference.preconditions import require, require_distinct, require_within

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def compress_forward(
    kv_score_buffer: Tensor,
    kv_score_input: Tensor,
    ape: Tensor,
    plan: DecodePlan | PrefillPlan,
    *,
    head_dim: int,
    compress_ratio: int,
    out: Tensor | None = None,
) -> Tensor:
    require(plan.compress_ratio == compress_ratio, f"the plan is for ratio {plan.compress_ratio}, not {compress_ratio}")
    step = _Step(kv_score_buffer, kv_score_input, plan, head_dim)
    _require_floats("ape", ape, step.window, head_dim)
    if out is None:
        out = kv_score_input.new_zeros(step.num_entries, head_dim)
    _require_floats("out", out, step.num_entries, head_dim)
    require_distinct([entry.write_loc for entry in step.writes], "write slot")

    bias = ape.to(kv_score_input.dtype).float()
    if step.is_decode:
        step.write()
    for index, entry in step.compresses.items():
        values, scores = step.gather(entry).float().unbind(dim=1)
        z = scores + bias
        weights = torch.exp(z - z.amax(dim=0))
        out[index] = (weights * values).sum(dim=0) / weights.sum(dim=0)
    if not step.is_decode:
        step.write()
    return out


def gather_windows(
    kv_score_buffer: Tensor, kv_score_input: Tensor, plan: DecodePlan | PrefillPlan, *, head_dim: int
) -> Tensor:
    step = _Step(kv_score_buffer, kv_score_input, plan, head_dim)
    windows = kv_score_input.new_zeros(step.num_entries, step.window, 2, head_dim)
    for index, entry in step.compresses.items():
        windows[index] = step.gather(entry)
    return windows


class _Step:
    """A plan's valid entries, checked against the pool and the input."""

    def __init__(self, pool: Tensor, tokens: Tensor, plan: DecodePlan | PrefillPlan, head_dim: int) -> None:
        self.pool, self.tokens, self.head_dim = pool, tokens, head_dim
        self.ratio, self.window = plan.compress_ratio, window_of(plan.compress_ratio)
        require(head_dim > 0, f"head_dim must be positive, not {head_dim}")
        row_size = (4 if self.ratio == 4 else 2) * head_dim
        _require_floats("kv_score_buffer", pool, None, self.ratio, row_size)
        _require_floats("kv_score_input", tokens, None, row_size)

        self.is_decode = hasattr(plan, "plan_d")
        if self.is_decode:
            requests = unpack(DecodeEntry, as_type(DecodePlan, plan).plan_d)
            self.num_entries = len(requests)
            self.writes = [WriteEntry(index, entry.write_loc) for index, entry in enumerate(requests)]
            self.compresses = {
                index: CompressEntry(entry.seq_len, index, self.window, entry.read_page_0, entry.read_page_1)
                for index, entry in enumerate(requests)
                if entry.seq_len % self.ratio == 0
            }
        else:
            plan = as_type(PrefillPlan, plan)
            entries = unpack(CompressEntry, plan.plan_c)
            self.num_entries = len(entries)
            self.writes = [entry for entry in unpack(WriteEntry, plan.plan_w) if entry.ragged_id != INVALID]
            self.compresses = {index: entry for index, entry in enumerate(entries) if entry.seq_len != INVALID}
        self._check_entries()

    def _check_entries(self) -> None:
        last_token, last_page = len(self.tokens) - 1, len(self.pool) - 1
        require_within([entry.ragged_id for entry in self.writes], 0, last_token, "input row")
        require_within([entry.write_loc for entry in self.writes], 0, len(self.pool) * self.ratio - 1, "write slot")
        for entry in self.compresses.values():
            require_within([entry.buffer_len], 0, self.window, "buffer_len")
            if entry.buffer_len < self.window:
                first_token = entry.ragged_id - (self.window - 1) + entry.buffer_len
                require_within([first_token, entry.ragged_id], 0, last_token, "input row")
            if entry.buffer_len > 0:
                require_within(self._pages(entry), 0, last_page, "read page")

    def _pages(self, entry: CompressEntry) -> list[int]:
        return [entry.read_page_0, entry.read_page_1] if self.ratio == 4 else [entry.read_page_1]

    def write(self) -> None:
        for ragged_id, slot in self.writes:
            self.pool[slot // self.ratio, slot % self.ratio] = cast(self.tokens[ragged_id], self.pool.dtype)

    def gather(self, entry: CompressEntry) -> Tensor:
        """`[window, 2, head_dim]`: the value and the score of each token, oldest first."""
        pages = self._pages(entry)
        saved = [self.pool[pages[i // self.ratio], i % self.ratio] for i in range(entry.buffer_len)]
        new = self.tokens[entry.ragged_id - (self.window - 1) + len(saved) : entry.ragged_id + 1]
        rows = torch.cat([cast(torch.stack(saved), new.dtype), new]) if saved else new
        if self.ratio == 128:
            return rows.reshape(128, 2, self.head_dim)

        overlap, own = rows.reshape(8, 2, 2, self.head_dim).unbind(dim=2)
        window = torch.cat([overlap[:4], own[4:]])
        if entry.seq_len == 4:  # No token comes before the first. This score gives a weight of zero.
            window[:4, 0] = 0
            window[:4, 1] = -math.inf
        return window


def _require_floats(name: str, tensor: Tensor, *shape: int | None) -> None:
    """None stands for any size."""
    require(tensor.dtype in _DTYPES, f"{name} must be float32, bfloat16 or float16, not {tensor.dtype}")
    fits = tensor.dim() == len(shape) and all(
        due in (None, size) for due, size in zip(shape, tensor.shape, strict=True)
    )
    due_shape = ", ".join("any" if size is None else str(size) for size in shape)
    require(fits, f"{name} must have shape [{due_shape}], not {list(tensor.shape)}")
