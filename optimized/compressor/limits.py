"""What the planners refuse.

Values on the host are always checked. Reading those on a device means a wait, so that needs `debug`.
"""

from typing import get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.compressor import C128SlotRule
from kvconform.optimized.checks import check
from kvconform.optimized.kernels.compressor import WINDOW, Layout

Numbers = NDArray[np.int64]
INT32_STOP = 1 << 31
MAX_TOKENS = (1 << 16) - 1
MAX_DEVICE_BATCH = 1024


def on_host(values: Tensor) -> Numbers:
    return values.cpu().numpy().astype(np.int64, copy=False)


def check_between(values: Numbers, low: int, stop: int, noun: str) -> None:
    if values.size and (values.min() < low or values.max() >= stop):
        raise IllegalCallError(f"{noun} {values[(values < low) | (values >= stop)][0]} is not in [{low}, {stop})")


def window_size(ratio: int) -> int:
    check(ratio in WINDOW, f"compress_ratio must be 4 or 128, not {ratio}")
    return WINDOW[ratio]


def paged_layout(
    ratio: int, rows: Tensor, tables: tuple[Tensor, Tensor], page: int, ring: int, rule: C128SlotRule | None
) -> Layout:
    window_size(ratio)
    check(ring > 0 and not ring % ratio, f"ring_size {ring} is not a positive multiple of compress_ratio {ratio}")
    check(
        0 < page < INT32_STOP and not page % ring,
        f"swa_page_size {page} is not a positive int32 multiple of ring_size {ring}",
    )
    check(rule is None or rule in get_args(C128SlotRule), f"unknown c128_slot_rule {rule!r}")
    if ratio == 128 and rule != "tables":
        return Layout(ratio, ring, page)
    for name, table, dim in zip(("req_to_token", "full_to_state"), tables, (2, 1), strict=True):
        if table.dim() != dim or table.dtype not in (torch.int32, torch.int64) or table.device != rows.device:
            found = f"{table.dtype} {list(table.shape)} on {table.device}"
            raise IllegalCallError(f"{name} must be a {dim}-D integer tensor on {rows.device}, not {found}")
    return Layout(ratio, ring, page, tables)


def check_batch_size(batch_size: int, num_q_tokens: int, on_device: bool) -> None:
    check(batch_size, "the batch is empty")
    check(
        batch_size <= num_q_tokens <= MAX_TOKENS,
        f"num_q_tokens {num_q_tokens} is not between the batch size, {batch_size}, and {MAX_TOKENS}",
    )
    if on_device:
        check(batch_size <= MAX_DEVICE_BATCH, f"batch size {batch_size} is past device mode's {MAX_DEVICE_BATCH}")


def check_lengths(seq_lens: Numbers, extend_lens: Numbers, num_q_tokens: int, on_device: bool) -> None:
    check_between(seq_lens, 0, INT32_STOP, "seq_len")
    least = 0 if on_device else 1
    if (wrong := (extend_lens < least) | (extend_lens > seq_lens)).any():
        raise IllegalCallError(f"extend_len {extend_lens[wrong][0]} is not in [{least}, {seq_lens[wrong][0]}]")
    total = int(extend_lens.sum())
    fits = total <= num_q_tokens if on_device else total == num_q_tokens
    check(fits, f"num_q_tokens {num_q_tokens} does not fit the {total} new tokens")


def check_slots(layout: Layout, rows: Numbers, seq_lens: Numbers, extend_lens: Numbers | int) -> None:
    """Checks that each request has a slot for its new tokens, and for the `ratio` tokens before them."""
    if layout.tables is None:
        check_between(rows, 0, INT32_STOP // layout.ring_size, "slots must fit in int32: request row")
        return
    req_to_token, full_to_state = layout.tables
    check_between(rows, 0, len(req_to_token), "request row")
    check_between(seq_lens, 0, req_to_token.shape[1] + 1, "req_to_token is too narrow: seq_len")
    counts = np.minimum(extend_lens + layout.ratio, seq_lens)
    positions = np.arange(counts.sum()) + (seq_lens - counts.cumsum()).repeat(counts)
    full_slots = _read(req_to_token, rows.repeat(counts), positions)
    check_between(full_slots, 0, len(full_to_state), "full slot")
    check_between(_read(full_to_state, full_slots), 0, INT32_STOP, "window slot")


def _read(table: Tensor, *index: Numbers) -> Numbers:
    if table.is_cpu:
        return table.numpy()[index].astype(np.int64, copy=False)
    return on_host(table[tuple(torch.from_numpy(part).to(table.device) for part in index)])
