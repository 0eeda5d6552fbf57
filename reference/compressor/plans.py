"""The planners."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from kvconform.contract.compressor import C128SlotRule, DecodePlan, PrefillPlan, WritePadRule
from kvconform.reference.compressor.entries import (
    INVALID_COMPRESS,
    INVALID_WRITE,
    CompressEntry,
    DecodeEntry,
    WriteEntry,
    pack,
)
from kvconform.reference.compressor.layouts import INT32_MAX, Layout, RingPerRequest, paged_layout, window_of
from kvconform.reference.indices import as_list
from kvconform.reference.preconditions import require, require_same_length, require_within

Mode = Literal["host", "graph", "device"]
MAX_TOKENS = 65535  # `ragged_id` has 16 bits.
MAX_REQUESTS_ON_DEVICE = 1024


class CompressorDecodePlan(NamedTuple):
    compress_ratio: int
    plan_d: Tensor

    @staticmethod
    def generate(
        compress_ratio: int,
        req_pool_indices: Tensor,
        req_to_token: Tensor,
        full_to_state: Tensor,
        seq_lens: Tensor,
        swa_page_size: int,
        ring_size: int,
        *,
        c128_slot_rule: C128SlotRule | None = None,
    ) -> "CompressorDecodePlan":
        layout = paged_layout(compress_ratio, req_to_token, full_to_state, swa_page_size, ring_size, c128_slot_rule)
        return _plan_decode(compress_ratio, layout, req_pool_indices, seq_lens)

    @staticmethod
    def generate_legacy(compress_ratio: int, req_pool_indices: Tensor, seq_lens: Tensor) -> "CompressorDecodePlan":
        return _plan_decode(compress_ratio, RingPerRequest(window_of(compress_ratio)), req_pool_indices, seq_lens)

    @property
    def is_decode(self) -> bool:
        return True

    def copy_(self, other: DecodePlan) -> None:
        require(
            (self.compress_ratio, self.plan_d.shape) == (other.compress_ratio, other.plan_d.shape),
            "the plans differ in ratio or size",
        )
        self.plan_d.copy_(other.plan_d)


def _plan_decode(ratio: int, layout: Layout, req_pool_indices: Tensor, seq_lens: Tensor) -> CompressorDecodePlan:
    rows, lengths = as_list(req_pool_indices), as_list(seq_lens)
    require_same_length(req_pool_indices=rows, seq_lens=lengths)
    require(len(rows) > 0, "the batch is empty")
    require_within(lengths, 1, INT32_MAX, "seq_len")
    entries = []
    for row, seq_len in zip(rows, lengths, strict=True):
        position = seq_len - 1
        earlier = max(position - ratio, 0)
        slots = layout.slots(row, range(earlier, seq_len))
        entries.append(DecodeEntry(seq_len, slots[position], slots[earlier] // ratio, slots[position] // ratio))
    return CompressorDecodePlan(ratio, pack(DecodeEntry, entries, req_pool_indices.device))


class CompressorPrefillPlan(NamedTuple):
    compress_ratio: int
    plan_c: Tensor
    plan_w: Tensor
    pin_buffer: None = None  # SGLang's plan keeps a staging buffer alive here.

    @staticmethod
    def generate(
        compress_ratio: int,
        req_pool_indices: Tensor,
        seq_lens: Tensor,
        extend_lens: Tensor,
        req_to_token: Tensor,
        full_to_state: Tensor,
        swa_page_size: int,
        ring_size: int,
        num_q_tokens: int,
        use_cuda_graph: bool = False,
        *,
        on_device: bool = False,
        c128_slot_rule: C128SlotRule | None = None,
        write_pad_rule: WritePadRule | None = None,
    ) -> "CompressorPrefillPlan":
        layout = paged_layout(compress_ratio, req_to_token, full_to_state, swa_page_size, ring_size, c128_slot_rule)
        mode: Mode = "device" if on_device or not seq_lens.is_cpu else "graph" if use_cuda_graph else "host"
        requests = _read_batch(req_pool_indices, seq_lens, extend_lens, num_q_tokens, mode)
        pad = _write_pad(compress_ratio, ring_size, mode, write_pad_rule)
        compress, write = _walk(compress_ratio, layout, requests, swa_page_size, pad)
        return _finish(compress_ratio, compress, write, num_q_tokens, mode, req_pool_indices.device)

    @staticmethod
    def generate_legacy(
        compress_ratio: int,
        req_pool_indices: Tensor,
        seq_lens: Tensor,
        extend_lens: Tensor,
        num_q_tokens: int,
        device: torch.device,
        use_cuda_graph: bool = False,
    ) -> "CompressorPrefillPlan":
        layout = RingPerRequest(window_of(compress_ratio))
        require(seq_lens.is_cpu and extend_lens.is_cpu, "the legacy layout needs its lengths on the CPU")
        mode: Mode = "graph" if use_cuda_graph else "host"
        requests = _read_batch(req_pool_indices, seq_lens, extend_lens, num_q_tokens, mode)
        compress, write = _walk(compress_ratio, layout, requests, swa_page_size=None, pad=0)
        return _finish(compress_ratio, compress, write, num_q_tokens, mode, device)

    @property
    def is_decode(self) -> bool:
        return False

    def copy_(self, other: PrefillPlan) -> None:
        mine, theirs = ((plan.compress_ratio, plan.plan_c.shape, plan.plan_w.shape) for plan in (self, other))
        require(mine == theirs, "the plans differ in ratio or size")
        self.plan_c.copy_(other.plan_c)
        self.plan_w.copy_(other.plan_w)


class _Request(NamedTuple):
    row: int
    seq_len: int
    extend_len: int


def _read_batch(
    req_pool_indices: Tensor, seq_lens: Tensor, extend_lens: Tensor, num_q_tokens: int, mode: Mode
) -> list[_Request]:
    rows, lengths, extends = as_list(req_pool_indices), as_list(seq_lens), as_list(extend_lens)
    require_same_length(req_pool_indices=rows, seq_lens=lengths, extend_lens=extends)
    require(len(rows) > 0, "the batch is empty")
    require_within(lengths, 0, INT32_MAX, "seq_len")
    for seq_len, extend_len in zip(lengths, extends, strict=True):
        # In device mode, a request that only pads the batch may have no new token.
        require_within([extend_len], 0 if mode == "device" else 1, seq_len, "extend_len")
    require_within([num_q_tokens], len(rows), MAX_TOKENS, "num_q_tokens")
    if mode == "device":
        require_within([len(rows)], 1, MAX_REQUESTS_ON_DEVICE, "batch size")
        require(num_q_tokens >= sum(extends), f"num_q_tokens {num_q_tokens} is less than the {sum(extends)} new tokens")
    else:
        require(num_q_tokens == sum(extends), f"num_q_tokens {num_q_tokens} is not the {sum(extends)} new tokens")
    return [_Request(*request) for request in zip(rows, lengths, extends, strict=True)]


def _write_pad(ratio: int, ring_size: int, mode: Mode, rule: WritePadRule | None) -> int:
    """So many of a request's last tokens are saved in any case, so that rejected draft tokens can be rolled back."""
    require(rule in (None, "ring", "four_on_device"), f"unknown write_pad_rule {rule!r}")
    if ring_size <= window_of(ratio):
        return 0
    if rule == "four_on_device":
        return 4 if mode == "device" else 0
    return ring_size - window_of(ratio) + 2


def _walk(
    ratio: int, layout: Layout, requests: list[_Request], swa_page_size: int | None, pad: int
) -> tuple[list[CompressEntry], list[WriteEntry]]:
    """`swa_page_size` is None for the legacy layout."""
    window = window_of(ratio)
    compress, write = [], []
    ragged_id = 0
    for batch_index, (row, seq_len, extend_len) in enumerate(requests):
        prefix_len = seq_len - extend_len
        slots = layout.slots(row, range(max(prefix_len - ratio, 0), seq_len))
        next_window_start = seq_len // ratio * ratio - (window - ratio)
        for position in range(prefix_len, seq_len):
            if (position + 1) % ratio == 0:
                buffer_len = max(window - 1 - (position - prefix_len), 0)
                if buffer_len == 0 and swa_page_size is not None:
                    pages = (-1, batch_index)  # Nothing reads these, but they are part of the bytes.
                else:
                    pages = (slots[max(position - ratio, 0)] // ratio, slots[position] // ratio)
                compress.append(CompressEntry(position + 1, ragged_id, buffer_len, *pages))

            # With the end of each SWA page saved, a cached prefix that stops there can be continued.
            ends_page = ratio == 4 and swa_page_size is not None and position % swa_page_size >= swa_page_size - 4
            if position >= min(next_window_start, seq_len - pad) or ends_page:
                write.append(WriteEntry(ragged_id, slots[position]))
            ragged_id += 1
    return compress, write


def _finish(
    ratio: int,
    compress: list[CompressEntry],
    write: list[WriteEntry],
    num_q_tokens: int,
    mode: Mode,
    device: torch.device,
) -> CompressorPrefillPlan:
    if mode != "host":
        compress = compress + [INVALID_COMPRESS] * (num_q_tokens - len(compress))
        write = write + [INVALID_WRITE] * (num_q_tokens - len(write))
    return CompressorPrefillPlan(ratio, pack(CompressEntry, compress, device), pack(WriteEntry, write, device))
