"""What makes a call of a planner or the compress step legal. Each function raises IllegalCallError or does nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kvconform.contract.compressor import C128SlotRule, DecodePlan, PrefillPlan, WritePadRule
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.preconditions import require, require_distinct, require_same_length, require_within

if TYPE_CHECKING:
    from kvconform.reference.compressor.plans import Mode
    from kvconform.reference.compressor.step import Step

INT32_MAX = 2**31 - 1
MAX_TOKENS = 65535  # `ragged_id` has 16 bits.
MAX_REQUESTS_ON_DEVICE = 1024

# Layouts


def compress_ratio(ratio: int) -> None:
    require(ratio in (4, 128), f"compress_ratio must be 4 or 128, not {ratio}")


def paged_layout(ratio: int, swa_page_size: int, ring_size: int, c128_slot_rule: C128SlotRule | None) -> None:
    """A ring is whole groups of `ratio` tokens, and an SWA page is whole rings."""
    compress_ratio(ratio)
    require(
        ring_size > 0 and ring_size % ratio == 0,
        f"ring_size {ring_size} is not a positive multiple of compress_ratio {ratio}",
    )
    require(
        0 < swa_page_size <= INT32_MAX and swa_page_size % ring_size == 0,
        f"swa_page_size {swa_page_size} is not a positive int32 multiple of ring_size {ring_size}",
    )
    require(c128_slot_rule in (None, "request_row", "tables"), f"unknown c128_slot_rule {c128_slot_rule!r}")


def ring_of_row(row: int, ring_size: int) -> None:
    require(row >= 0, f"request row {row} is negative")
    require((row + 1) * ring_size - 1 <= INT32_MAX, f"the slots of request row {row} do not fit in int32")


def tables(req_to_token: Tensor, full_to_state: Tensor) -> None:
    require(req_to_token.dim() == 2 and full_to_state.dim() == 1, "req_to_token must be 2-D and full_to_state 1-D")


def table_entries(req_to_token: Tensor, full_to_state: Tensor, row: int, positions: range) -> None:
    """The row has a full slot at each of these positions, and each of those has a window slot that fits int32."""
    num_rows, width = req_to_token.shape
    require_within([row], 0, num_rows - 1, "request row")
    require(positions.stop <= width, f"seq_len {positions.stop} is more than req_to_token's {width} columns")
    full_slots = as_list(req_to_token[row, positions.start : positions.stop])
    require_within(full_slots, 0, len(full_to_state) - 1, "full slot")
    require_within(as_list(full_to_state[as_tensor(full_slots)]), 0, INT32_MAX, "window slot")


# Planners


def decode_batch(rows: list[int], seq_lens: list[int]) -> None:
    require_same_length(req_pool_indices=rows, seq_lens=seq_lens)
    require(len(rows) > 0, "the batch is empty")
    require_within(seq_lens, 1, INT32_MAX, "seq_len")


def prefill_batch(rows: list[int], seq_lens: list[int], extends: list[int], num_q_tokens: int, mode: Mode) -> None:
    """Each request has new tokens, and `num_q_tokens` counts them. In device mode, both may be padded."""
    require_same_length(req_pool_indices=rows, seq_lens=seq_lens, extend_lens=extends)
    require(len(rows) > 0, "the batch is empty")
    require_within(seq_lens, 0, INT32_MAX, "seq_len")
    for seq_len, extend_len in zip(seq_lens, extends, strict=True):
        require_within([extend_len], 0 if mode == "device" else 1, seq_len, "extend_len")
    require_within([num_q_tokens], len(rows), MAX_TOKENS, "num_q_tokens")
    if mode == "device":
        require_within([len(rows)], 1, MAX_REQUESTS_ON_DEVICE, "batch size")
        require(num_q_tokens >= sum(extends), f"num_q_tokens {num_q_tokens} is less than the {sum(extends)} new tokens")
    else:
        require(num_q_tokens == sum(extends), f"num_q_tokens {num_q_tokens} is not the {sum(extends)} new tokens")


def legacy_lengths(seq_lens: Tensor, extend_lens: Tensor) -> None:
    require(seq_lens.is_cpu and extend_lens.is_cpu, "the legacy layout needs its lengths on the CPU")


def write_pad_rule(rule: WritePadRule | None) -> None:
    require(rule in (None, "ring", "four_on_device"), f"unknown write_pad_rule {rule!r}")


def copy_decode_plan(target: DecodePlan, source: DecodePlan) -> None:
    mine, theirs = ((plan.compress_ratio, plan.plan_d.shape) for plan in (target, source))
    require(mine == theirs, "the plans differ in ratio or size")


def copy_prefill_plan(target: PrefillPlan, source: PrefillPlan) -> None:
    mine, theirs = ((plan.compress_ratio, plan.plan_c.shape, plan.plan_w.shape) for plan in (target, source))
    require(mine == theirs, "the plans differ in ratio or size")


# The compress step


def plan_bytes(plan: Tensor, entry_size: int) -> None:
    require(
        plan.dtype == torch.uint8 and plan.shape[1:] == (entry_size,),
        f"a plan must be uint8 with {entry_size} bytes per entry, not {plan.dtype} {list(plan.shape)}",
    )


def entries_in_bounds(step: Step) -> None:
    """The state pool and the input have rows of one size, and every valid entry stays inside them."""
    require(step.head_dim > 0, f"head_dim must be positive, not {step.head_dim}")
    row_size = (4 if step.ratio == 4 else 2) * step.head_dim
    _floats("kv_score_buffer", step.pool, None, step.ratio, row_size)
    _floats("kv_score_input", step.tokens, None, row_size)

    last_token, last_page = len(step.tokens) - 1, len(step.pool) - 1
    require_within([entry.ragged_id for entry in step.writes], 0, last_token, "input row")
    require_within([entry.write_loc for entry in step.writes], 0, len(step.pool) * step.ratio - 1, "write slot")
    for entry in step.compresses.values():
        require_within([entry.buffer_len], 0, step.window, "buffer_len")
        if entry.buffer_len < step.window:
            first_token = entry.ragged_id - (step.window - 1) + entry.buffer_len
            require_within([first_token, entry.ragged_id], 0, last_token, "input row")
        if entry.buffer_len > 0:
            require_within(step.read_pages(entry), 0, last_page, "read page")


def compress_forward(step: Step, ratio: int, ape: Tensor, out: Tensor | None) -> None:
    require(step.ratio == ratio, f"the plan is for ratio {step.ratio}, not {ratio}")
    _floats("ape", ape, step.window, step.head_dim)
    if out is not None:
        _floats("out", out, step.num_entries, step.head_dim)
    require_distinct([entry.write_loc for entry in step.writes], "write slot")


def _floats(name: str, tensor: Tensor, *shape: int | None) -> None:
    """The tensor has a dtype that the step computes with, and this shape. None stands for any size."""
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    require(tensor.dtype in dtypes, f"{name} must be float32, bfloat16 or float16, not {tensor.dtype}")
    fits = tensor.dim() == len(shape) and all(
        due in (None, size) for due, size in zip(shape, tensor.shape, strict=True)
    )
    due_shape = ", ".join("any" if size is None else str(size) for size in shape)
    require(fits, f"{name} must have shape [{due_shape}], not {list(tensor.shape)}")
