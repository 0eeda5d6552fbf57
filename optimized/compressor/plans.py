"""The planners: checks and counts on the host, entries on the device."""

from typing import NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from kvconform.contract.compressor import C128SlotRule, DecodePlan, PrefillPlan, WritePadRule
from kvconform.optimized.checks import check, check_vectors
from kvconform.optimized.compressor import limits
from kvconform.optimized.compressor.choice import default_kernels
from kvconform.optimized.device import has_stock_operators, to_device, upload
from kvconform.optimized.kernels.compressor import WINDOW, CompressorKernels, Layout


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
        kernels: CompressorKernels | None = None,
        debug: bool = False,
    ) -> "CompressorDecodePlan":
        tables = (req_to_token, full_to_state)
        layout = limits.paged_layout(compress_ratio, req_pool_indices, tables, swa_page_size, ring_size, c128_slot_rule)
        return _plan_decode(layout, req_pool_indices, seq_lens, kernels, debug)

    @staticmethod
    def generate_legacy(
        compress_ratio: int,
        req_pool_indices: Tensor,
        seq_lens: Tensor,
        *,
        kernels: CompressorKernels | None = None,
        debug: bool = False,
    ) -> "CompressorDecodePlan":
        layout = Layout(compress_ratio, limits.window_size(compress_ratio))
        return _plan_decode(layout, req_pool_indices, seq_lens, kernels, debug)

    @property
    def is_decode(self) -> bool:
        return True

    def copy_(self, other: DecodePlan) -> None:
        """Refills a plan that a CUDA graph has captured."""
        _copy(self.compress_ratio == other.compress_ratio, (self.plan_d, other.plan_d))


class CompressorPrefillPlan(NamedTuple):
    compress_ratio: int
    plan_c: Tensor
    plan_w: Tensor
    pin_buffer: None = None  # PyTorch itself keeps pinned memory until a copy from it is done.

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
        kernels: CompressorKernels | None = None,
        debug: bool = False,
    ) -> "CompressorPrefillPlan":
        tables = (req_to_token, full_to_state)
        layout = limits.paged_layout(compress_ratio, req_pool_indices, tables, swa_page_size, ring_size, c128_slot_rule)
        check(write_pad_rule in (None, *get_args(WritePadRule)), f"unknown write_pad_rule {write_pad_rule!r}")
        on_device = on_device or not seq_lens.is_cpu
        if (spare := ring_size - WINDOW[compress_ratio]) > 0:
            layout = layout._replace(pad=4 * on_device if write_pad_rule == "four_on_device" else spare + 2)
        batch = _Batch(layout, req_pool_indices, seq_lens, extend_lens, num_q_tokens)
        return batch.plan_on_device(kernels, debug) if on_device else batch.plan(use_cuda_graph, kernels, debug)

    @staticmethod
    def generate_legacy(
        compress_ratio: int,
        req_pool_indices: Tensor,
        seq_lens: Tensor,
        extend_lens: Tensor,
        num_q_tokens: int,
        device: torch.device,
        use_cuda_graph: bool = False,
        *,
        kernels: CompressorKernels | None = None,
        debug: bool = False,
    ) -> "CompressorPrefillPlan":
        layout = Layout(compress_ratio, limits.window_size(compress_ratio))
        batch = _Batch(layout, to_device(req_pool_indices, torch.device(device)), seq_lens, extend_lens, num_q_tokens)
        return batch.plan(use_cuda_graph, kernels, debug)

    @property
    def is_decode(self) -> bool:
        return False

    def copy_(self, other: PrefillPlan) -> None:
        """Refills a plan that a CUDA graph has captured."""
        _copy(self.compress_ratio == other.compress_ratio, (self.plan_c, other.plan_c), (self.plan_w, other.plan_w))


def _plan_decode(
    layout: Layout, rows: Tensor, seq_lens: Tensor, kernels: CompressorKernels | None, debug: bool
) -> CompressorDecodePlan:
    check_vectors(rows, seq_lens)
    check(len(rows), "the batch is empty")
    if debug or seq_lens.is_cpu:
        lengths = limits.on_host(seq_lens)
        limits.check_between(lengths, 1, limits.INT32_STOP, "seq_len")
        if debug or rows.is_cpu:
            limits.check_slots(layout, limits.on_host(rows), lengths, 1)
    entries = (kernels or default_kernels(rows.device.type)).plan_decode(layout, rows, to_device(seq_lens, rows.device))
    return CompressorDecodePlan(layout.ratio, entries.view(torch.uint8))


class _Batch(NamedTuple):
    layout: Layout
    rows: Tensor
    seq_lens: Tensor
    extend_lens: Tensor
    num_q_tokens: int

    def plan(self, padded: bool, kernels: CompressorKernels | None, debug: bool) -> CompressorPrefillPlan:
        """Plans in host or graph mode. The host counts the entries, so one upload and one kernel make both plans."""
        check(self.seq_lens.is_cpu and self.extend_lens.is_cpu, "the host modes need their lengths on the CPU")
        self._check_sizes(on_device=False)
        seq_lens, extend_lens = self._check_values(debug, on_device=False)
        summary = np.zeros((4, len(seq_lens) + 1), dtype=np.int64)
        np.cumsum([extend_lens, *self.layout.count_entries(seq_lens, extend_lens)], axis=1, out=summary[:3, 1:])
        summary[3, :-1] = seq_lens
        sizes = [self.num_q_tokens] * 2 if padded else summary[1:3, -1].tolist()
        kernels = kernels or default_kernels(self.rows.device.type)
        return self._expand(kernels, upload(summary, self.rows.device), *sizes)

    def plan_on_device(self, kernels: CompressorKernels | None, debug: bool) -> CompressorPrefillPlan:
        self._check_sizes(on_device=True)
        if checked := debug or (self.seq_lens.is_cpu and self.extend_lens.is_cpu):
            self._check_values(debug, on_device=True)
        kernels = kernels or default_kernels(self.rows.device.type)
        lengths = (to_device(each, self.rows.device) for each in (self.seq_lens, self.extend_lens))
        summary = kernels.summarize(self.layout, *lengths)
        if not checked and has_stock_operators(summary):  # The device refuses, with no wait.
            torch._assert_async(summary[0, -1] <= self.num_q_tokens, "num_q_tokens is less than the new tokens")
        return self._expand(kernels, summary, self.num_q_tokens, self.num_q_tokens)

    def _check_sizes(self, on_device: bool) -> None:
        check_vectors(self.rows, self.seq_lens, self.extend_lens)
        limits.check_batch_size(len(self.rows), self.num_q_tokens, on_device)

    def _check_values(self, debug: bool, on_device: bool) -> tuple[limits.Numbers, limits.Numbers]:
        seq_lens, extend_lens = limits.on_host(self.seq_lens), limits.on_host(self.extend_lens)
        limits.check_lengths(seq_lens, extend_lens, self.num_q_tokens, on_device)
        if debug or self.rows.is_cpu:
            limits.check_slots(self.layout, limits.on_host(self.rows), seq_lens, extend_lens)
        return seq_lens, extend_lens

    def _expand(self, kernels: CompressorKernels, summary: Tensor, num_c: int, num_w: int) -> CompressorPrefillPlan:
        compress, write = kernels.plan_prefill(self.layout, self.rows, summary, num_c, num_w)
        return CompressorPrefillPlan(self.layout.ratio, compress.view(torch.uint8), write.view(torch.uint8))


def _copy(same_ratio: bool, *pairs: tuple[Tensor, Tensor]) -> None:
    check(same_ratio and all(mine.shape == theirs.shape for mine, theirs in pairs), "the plans differ in ratio or size")
    for mine, theirs in pairs:
        mine.copy_(theirs)
