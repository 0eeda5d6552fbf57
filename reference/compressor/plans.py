"""The planners, which say for a batch what tokens finish a row and what tokens are saved in the state pool."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from kvconform.contract.compressor import C128SlotRule, DecodePlan, PrefillPlan, WritePadRule
from kvconform.reference.compressor import preconditions
from kvconform.reference.compressor.entries import (
    INVALID_COMPRESS,
    INVALID_WRITE,
    CompressEntry,
    DecodeEntry,
    WriteEntry,
    pack,
)
from kvconform.reference.compressor.layouts import Layout, RingPerRequest, paged_layout, window_of
from kvconform.reference.indices import as_list

Mode = Literal["host", "graph", "device"]
"""A prefill is planned on the host, on the host and padded for a CUDA graph, or on the device."""


class CompressorDecodePlan(NamedTuple):
    """The plan for a batch with one new token per request."""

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
        """Plans a decode in the paged layout. Rules: compressor.decode-entry."""
        layout = paged_layout(compress_ratio, req_to_token, full_to_state, swa_page_size, ring_size, c128_slot_rule)
        return _plan_decode(compress_ratio, layout, req_pool_indices, seq_lens)

    @staticmethod
    def generate_legacy(compress_ratio: int, req_pool_indices: Tensor, seq_lens: Tensor) -> "CompressorDecodePlan":
        """Plans a decode in the legacy layout, which has one window of slots per request.

        Rules: compressor.decode-entry.
        """
        return _plan_decode(compress_ratio, RingPerRequest(window_of(compress_ratio)), req_pool_indices, seq_lens)

    @property
    def is_decode(self) -> bool:
        return True

    def copy_(self, other: DecodePlan) -> None:
        """Overwrites this plan in place with another of its ratio and size, for a graph. Rules: compressor.copy."""
        preconditions.copy_decode_plan(self, other)
        self.plan_d.copy_(other.plan_d)


def _plan_decode(ratio: int, layout: Layout, req_pool_indices: Tensor, seq_lens: Tensor) -> CompressorDecodePlan:
    rows, lengths = as_list(req_pool_indices), as_list(seq_lens)
    preconditions.decode_batch(rows, lengths)
    entries = []
    for row, seq_len in zip(rows, lengths, strict=True):
        position = seq_len - 1
        earlier = max(position - ratio, 0)
        slots = layout.slots(row, range(earlier, seq_len))
        entries.append(DecodeEntry(seq_len, slots[position], slots[earlier] // ratio, slots[position] // ratio))
    return CompressorDecodePlan(ratio, pack(DecodeEntry, entries, req_pool_indices.device))


class CompressorPrefillPlan(NamedTuple):
    """The plan for a batch with any number of new tokens.

    `plan_c` has its compress entries, and `plan_w` its writes.
    """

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
        """Plans a prefill in the paged layout. Rules: compressor.compress-entry, compressor.write-entry."""
        layout = paged_layout(compress_ratio, req_to_token, full_to_state, swa_page_size, ring_size, c128_slot_rule)
        mode: Mode = "device" if on_device or not seq_lens.is_cpu else "graph" if use_cuda_graph else "host"
        requests = _read_batch(req_pool_indices, seq_lens, extend_lens, num_q_tokens, mode)
        pad = _write_pad(compress_ratio, ring_size, mode, write_pad_rule)
        compress, write = _list_entries(compress_ratio, layout, requests, swa_page_size, pad)
        return _pack_plan(compress_ratio, compress, write, num_q_tokens, mode, req_pool_indices.device)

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
        """Plans a prefill in the legacy layout, which has one window of slots per request.

        Rules: compressor.compress-entry, compressor.write-entry.
        """
        layout = RingPerRequest(window_of(compress_ratio))
        preconditions.legacy_lengths(seq_lens, extend_lens)
        mode: Mode = "graph" if use_cuda_graph else "host"
        requests = _read_batch(req_pool_indices, seq_lens, extend_lens, num_q_tokens, mode)
        compress, write = _list_entries(compress_ratio, layout, requests, swa_page_size=None, pad=0)
        return _pack_plan(compress_ratio, compress, write, num_q_tokens, mode, device)

    @property
    def is_decode(self) -> bool:
        return False

    def copy_(self, other: PrefillPlan) -> None:
        """Overwrites this plan in place with another of its ratio and size, for a graph. Rules: compressor.copy."""
        preconditions.copy_prefill_plan(self, other)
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
    preconditions.prefill_batch(rows, lengths, extends, num_q_tokens, mode)
    return [_Request(*request) for request in zip(rows, lengths, extends, strict=True)]


def _write_pad(ratio: int, ring_size: int, mode: Mode, rule: WritePadRule | None) -> int:
    """Counts a request's last tokens that are saved in any case, so that rejected drafts can be rolled back."""
    preconditions.write_pad_rule(rule)
    spare_slots = ring_size - window_of(ratio)
    if spare_slots <= 0:
        return 0
    return _pad_of_four(mode) if rule == "four_on_device" else _pad_of_ring(spare_slots)


def _pad_of_four(mode: Mode) -> int:
    """In SGLang 0.5.14, where `write_pad_rule` is "four_on_device", only device mode has a pad."""
    return 4 if mode == "device" else 0


def _pad_of_ring(spare_slots: int) -> int:
    """In later releases, where `write_pad_rule` is "ring", every mode saves all that the ring can roll back."""
    return spare_slots + 2


def _list_entries(
    ratio: int, layout: Layout, requests: list[_Request], swa_page_size: int | None, pad: int
) -> tuple[list[CompressEntry], list[WriteEntry]]:
    """Goes through the new tokens one by one, and lists their entries. The legacy layout has no `swa_page_size`.

    Rules: compressor.every-row, compressor.continues.
    """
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


def _pack_plan(
    ratio: int,
    compress: list[CompressEntry],
    write: list[WriteEntry],
    num_q_tokens: int,
    mode: Mode,
    device: torch.device,
) -> CompressorPrefillPlan:
    """Makes the plan's tensors. Except in host mode, invalid entries fill them up. Rules: compressor.padding."""
    if mode != "host":
        compress = compress + [INVALID_COMPRESS] * (num_q_tokens - len(compress))
        write = write + [INVALID_WRITE] * (num_q_tokens - len(write))
    return CompressorPrefillPlan(ratio, pack(CompressEntry, compress, device), pack(WriteEntry, write, device))
