"""The compress step, which follows a plan entry by entry.

A row of the input or of the state pool has values, then scores. At ratio 4 each of the two has an overlap part, then an
own part. A token is in the second half of one window with its own part, and in the first half of the next window with
its overlap part.
"""

import math
from typing import cast as as_type

import torch
from torch import Tensor

from kvconform.contract.compressor import DecodePlan, PrefillPlan
from kvconform.reference.compressor import preconditions
from kvconform.reference.compressor.entries import INVALID, CompressEntry, DecodeEntry, WriteEntry, unpack
from kvconform.reference.compressor.layouts import window_of
from kvconform.reference.pools.cast import cast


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
    """Saves tokens in the state pool, and gives the softmax-weighted mean of each entry's window.

    A decode saves before it reads, as its new token is read from the pool. A prefill saves afterwards, as its writes
    may reuse slots that its windows need.

    Rules: compressor.output-bound, compressor.cuts, compressor.saved.
    """
    step = Step(kv_score_buffer, kv_score_input, plan, head_dim)
    preconditions.compress_forward(step, compress_ratio, ape, out)
    if out is None:
        out = kv_score_input.new_zeros(step.num_entries, head_dim)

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
    """Gives the window that each entry would compress, and changes nothing. Rules: compressor.window."""
    step = Step(kv_score_buffer, kv_score_input, plan, head_dim)
    windows = kv_score_input.new_zeros(step.num_entries, step.window, 2, head_dim)
    for index, entry in step.compresses.items():
        windows[index] = step.gather(entry)
    return windows


class Step:
    """A plan's valid entries, with the state pool and the input that they refer to."""

    def __init__(self, pool: Tensor, tokens: Tensor, plan: DecodePlan | PrefillPlan, head_dim: int) -> None:
        self.pool, self.tokens, self.head_dim = pool, tokens, head_dim
        self.ratio, self.window = plan.compress_ratio, window_of(plan.compress_ratio)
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
        preconditions.entries_in_bounds(self)

    def read_pages(self, entry: CompressEntry) -> list[int]:
        """Gives the pages of the state pool that hold the entry's window, oldest first."""
        return [entry.read_page_0, entry.read_page_1] if self.ratio == 4 else [entry.read_page_1]

    def write(self) -> None:
        """Copies each written token to its slot, cast to the pool's dtype. Rules: compressor.saved."""
        for ragged_id, slot in self.writes:
            self.pool[slot // self.ratio, slot % self.ratio] = cast(self.tokens[ragged_id], self.pool.dtype)

    def gather(self, entry: CompressEntry) -> Tensor:
        """Gives each token's value and score, oldest first, as `[window, 2, head_dim]`. Rules: compressor.window."""
        pages = self.read_pages(entry)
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
