"""Every 16-bit input of each quantizer, each tie under each scale, and the batches and memory forms of a write."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from random import Random
from typing import Any, get_args

import torch
from torch import Tensor

from kvconform.conformance.kit import Examples
from kvconform.conformance.pools import moves as pool_moves
from kvconform.conformance.pools.scaled import layout, moves
from kvconform.conformance.pools.scaled import operations as op
from kvconform.conformance.pools.scaled.components import MHA, MLA
from kvconform.conformance.pools.scaled.invariants import E2M1, E4M3
from kvconform.contract import Backend
from kvconform.contract.pools.scaled import KV_FORMATS, KvFormat, RowDtype, ScaledMhaConfig
from kvconform.engine.scenario import Case, Level, Move, Plan, Scenario, Session
from kvconform.engine.tensors import TensorRecord, bits

_QUANTIZED: tuple[KvFormat, ...] = ("mxfp8", "fp4_mx_block16", "fp4_e4m3_block16")
_TOKENS, _DIM = 256, 128
"""A sweep writes up to this many tokens at a time, each a K and a V of this many values."""
_INTERPRETED_BLOCKS = 256
_NO_SLOTS = [moves.Store([]), pool_moves.Shift([]), pool_moves.Backup([]), pool_moves.Restore(0, 1)]


def every_value(dtype: torch.dtype, size: int, shift: int = 0) -> Tensor:
    """Gives blocks that have each finite number once. A block has one mantissa, and up to `size` exponents in a row.

    So each mantissa is that of a peak, which tries each edge between two scales, and is rounded in each binade under
    the peak. `shift` moves the exponents through the blocks. Signs alternate.
    """
    mantissa_bits = 7 if dtype == torch.bfloat16 else 10
    num_exponents = (1 << 15 - mantissa_bits) - 1
    exponent = torch.arange(-shift, num_exponents + -(num_exponents + shift) % size)
    sign, mantissa = torch.arange(2)[:, None, None], torch.arange(1 << mantissa_bits)[:, None]
    patterns = (sign + exponent) % 2 << 15 | exponent << mantissa_bits | mantissa
    return (patterns * ((exponent >= 0) & (exponent < num_exponents))).to(torch.int16).view(dtype).view(-1, size)


def non_finite(dtype: torch.dtype, size: int) -> Tensor:
    """Gives a block of ones for each NaN and infinity, which has that number in it, and after each a sound block."""
    numbers = torch.arange(1 << 16).to(torch.int16).view(dtype)
    numbers = bits(numbers)[~numbers.isfinite()]
    blocks, at = torch.ones(len(numbers), 2, size, dtype=dtype), torch.arange(len(numbers))
    bits(blocks)[at, 0, at % size] = numbers
    return blocks.flatten(0, 1)


def _ties(dtype: torch.dtype, size: int) -> Tensor:
    """Gives the 4-bit ties under each e4m3fn scale, the peaks that are ties between scales, and their neighbours."""
    scales, midpoints = E4M3[1:127, None], (E2M1[:-1] + E2M1[1:]) / 2
    ties = torch.cat([midpoints, -midpoints, torch.tensor([6, -0.0])]) * scales
    peaks = torch.linspace(-1, 1, size) * 3 * (E4M3[:126] + E4M3[1:127])[:, None]
    exact = bits(torch.cat([ties, peaks]).to(dtype))
    return torch.cat([exact + step * (exact & 0x7FFF != 0) for step in (0, -1, 1)]).to(torch.int16).view(dtype)


class _StoreBlocks(Move, frozen=True):
    """Stores blocks as K and V from slot 1 on, and reads them back."""

    blocks: TensorRecord

    def play(self, session: Session) -> None:
        numbers = self.blocks.tensor().flatten()
        rows = torch.cat([numbers, numbers.new_zeros(-len(numbers) % (2 * _DIM))]).view(-1, 2, 1, _DIM)
        loc = list(range(1, len(rows) + 1))
        session.call(op.SetKv(0, loc, TensorRecord.of(rows[:, 0]), TensorRecord.of(rows[:, 1])))
        if layout.dequantizes(session.config):
            session.call(op.ReadKeys(0, loc))


_Blocks = Callable[[torch.dtype, int], Tensor]


def _quantizer_case(name: str, level: Level, kv_format: KvFormat, dtype: RowDtype, *makers: _Blocks) -> Case:
    shape: dict[str, Any] = {"size": _TOKENS, "page_size": 128, "layer_num": 1, "head_num": 1, "head_dim": _DIM}
    config = ScaledMhaConfig(kv_format=kv_format, dtype=dtype, **shape)
    size = layout.block_size(config)

    def build(random: Random, most: int | None = None) -> Scenario:
        blocks = torch.cat([make(getattr(torch, dtype), size) for make in makers])
        if most is not None:
            blocks = blocks[random.sample(range(len(blocks)), min(most, len(blocks)))]
        batches = torch.split(blocks, _TOKENS * 2 * _DIM // size)
        return Scenario(MHA, config, [_StoreBlocks(TensorRecord.of(batch)) for batch in batches])

    def fit(random: Random, target: Backend) -> Plan:
        if target.mode != "interpreted":
            return Plan([build(random)])
        most = _INTERPRETED_BLOCKS * (1 if level == "standard" else 64)
        return Plan([build(random, most)], fitted=[f"up to {most} of the blocks run, as the backend is interpreted"])

    return Case(f"{MHA.name}/quantize/{kv_format}-{dtype}-{name}", level, build, fit)


def cases() -> Iterator[Case]:
    for kv_format, dtype in product(_QUANTIZED, get_args(RowDtype)):
        ties = [_ties] * (kv_format == "fp4_e4m3_block16")
        yield _quantizer_case("every-value", "standard", kv_format, dtype, every_value, *ties)
        shifted = (partial(every_value, shift=shift) for shift in range(1, 32 if kv_format == "mxfp8" else 16))
        yield _quantizer_case("every-peak", "deep", kv_format, dtype, *shifted)
        yield _quantizer_case("every-nan", "standard" if dtype == "bfloat16" else "deep", kv_format, dtype, non_finite)

    mla = Examples(MLA, {"size": 8, "page_size": 4, "layer_num": 1, "kv_lora_rank": 32, "qk_rope_head_dim": 16}, fill=0)
    forms: tuple[pool_moves.Memory, ...] = ("heads-first", "every-other")
    yield mla.sweep("memory-forms", moves.Store([9, 0, 4], memory="every-other", other_form=True))
    yield mla.case("edge/no-slots", "standard", _NO_SLOTS)
    yield mla.sweep("batch-of-8300", *_large_batch(), level="deep", size=16600)
    for kv_format in KV_FORMATS:
        mha = Examples(MHA, {"kv_format": kv_format, "page_size": 128, "layer_num": 1, "head_dim": 128}, fill=0)
        level: Level = "standard" if kv_format in _QUANTIZED[:2] else "deep"
        stores = (moves.Store([200, 0, 131], seed=seed, memory=form) for seed, form in enumerate(forms))
        yield mha.sweep(f"memory-forms-{kv_format}", *stores, level=level, size=128, head_num=2)
        yield mha.case(f"edge/no-slots-{kv_format}", "standard", _NO_SLOTS, size=128, head_num=1)
        yield mha.sweep(f"batch-of-8300-{kv_format}", *_large_batch(), level="deep", size=16640, head_num=1)


def _large_batch() -> list[Move]:
    """SGLang copies to the CPU in chunks of 8,192 slots, and moves in chunks of up to 256."""
    low = list(range(1, 8301))
    shift = pool_moves.Shift([(slot + 8300, slot) for slot in low[:300]])
    return [moves.Store(low[:300]), shift, pool_moves.Backup(low), pool_moves.Restore(0, 16600)]
