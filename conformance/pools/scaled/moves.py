"""What a model does with a block-scaled pool. Each move makes the calls that SGLang makes for the pool's format."""

from typing import Any

import torch
from torch import Tensor

from kvconform.conformance.pools import moves, queries
from kvconform.conformance.pools.layout import row_shapes
from kvconform.conformance.pools.scaled import layout
from kvconform.conformance.pools.scaled import operations as op
from kvconform.conformance.pools.scaled.invariants import E2M1, E4M3
from kvconform.contract import MlaConfig
from kvconform.engine.scenario import Move, Session
from kvconform.engine.tensors import pattern


def _bytes(key: str, numbers: list[int], shape: tuple[int, int]) -> Tensor:
    """A row depends on its number alone."""
    return torch.cat([pattern(f"{key} {number}", torch.uint8, (1, *shape)) for number in numbers or [0]])[
        : len(numbers)
    ]


def _rows(key: str, numbers: list[int], shape: tuple[int, int], config: Any, scale: float | None) -> Tensor:
    """Draws rows whose blocks differ widely in size. One block in 20 is zeros, except in nvfp4's exact rows."""
    size = layout.block_size(config)
    choices = _bytes(f"{key} blocks", numbers, (shape[0], shape[1] // size)).long().repeat_interleave(size, dim=-1)
    if config.kv_format.startswith("nvfp4"):
        codes = _bytes(key, numbers, shape).long()
        codes[..., 5::size] |= 7
        signs = torch.where((codes & 8 > 0) & (codes & 7 > 0), -1, 1)
        rows = signs * E2M1[codes & 7] * E4M3[8 + choices % 119] * (scale or 1)
    else:
        rows = moves.make_rows(key, numbers, shape, torch.float32, any_bits=False) * 2.0 ** (choices % 20 - 12)
        rows *= choices % 20 != 0
    return rows.to(getattr(torch, config.dtype))


class Store(Move, frozen=True):
    slots: list[int]
    layer: int = 0
    seed: int = 0
    k_scale: float | None = None
    v_scale: float | None = None
    """Only the fp4 formats get these two."""
    tensor_scales: bool = False
    memory: moves.Memory = "contiguous"
    override: bool = False
    other_form: bool = False
    """An MLA pool gets rows in two parts. An mxfp8 pool gets them quantized, as it always does if not interleaved."""
    poisoned: bool = False
    """Each padding row is all NaN, and each other row has a NaN or an infinity."""

    def play(self, session: Session) -> None:
        config = session.config
        where = moves.layer_id(config, self.layer), moves.targets(config, self.slots)
        if config.kv_format == "mxfp8" and (self.other_form or not layout.is_interleaved(config)):
            shapes = layout.byte_shapes(config)
            k, k_scale, v, v_scale = (_bytes(f"{self.seed} {name}", self.slots, shapes[name]) for name in shapes)
            given = k.view(torch.float8_e4m3fn), v.view(torch.float8_e4m3fn), k_scale, v_scale
            k_and_v, of_k_and_v = ([moves.record(each, self.memory) for each in two] for two in (given[:2], given[2:]))
            session.call(op.SetQuantized(*where, k_and_v[0], k_and_v[1], of_k_and_v[0], of_k_and_v[1], self.override))
            return
        scales = (None, None) if config.kv_format == "mxfp8" else (self.k_scale, self.v_scale)
        rows = [
            self._with_poison(_rows(f"{self.seed} {name}", self.slots, shape, config, scale), where[1])
            for (name, shape), scale in zip(row_shapes(config).items(), scales, strict=False)
        ]
        if not isinstance(config, MlaConfig):
            keys, values = (moves.record(each, self.memory) for each in rows)
            session.call(op.SetKv(*where, keys, values, *scales, self.tensor_scales, self.override))
        elif self.other_form:
            nope, rope = torch.split(rows[0], [config.kv_lora_rank, config.qk_rope_head_dim], dim=-1)
            session.call(op.SetParts(*where, moves.record(nope, self.memory), moves.record(rope, self.memory)))
        else:
            session.call(op.SetRow(*where, moves.record(rows[0], self.memory)))

    def _with_poison(self, rows: Tensor, targets: list[int]) -> Tensor:
        for row, slot in zip(rows.flatten(1), targets, strict=True) if self.poisoned else ():
            row[7 * slot % len(row) if slot else slice(None)] = (torch.nan, torch.inf, -torch.inf)[slot % 3]
        return rows


class Read(Move, frozen=True):
    slots: list[int]
    layer: int = 0
    getter: int = 0
    """0 reads the keys, 1 keys and values, and 2 the scales or an MLA row's two parts."""

    def play(self, session: Session) -> None:
        config = session.config
        where = moves.layer_id(config, self.layer), [moves.real_slot(config, number) for number in self.slots]
        third = op.GetParts(*where, config.dtype) if isinstance(config, MlaConfig) else op.ReadScales(*where)
        session.call((op.ReadKeys(*where), op.Read(*where), third)[self.getter % 3])


class Inspect(Move, frozen=True):
    def play(self, session: Session) -> None:
        for operation in (op.SizeBytes(), op.Infos(), queries.LayerWaits(moves.layer_id(session.config, -1))):
            session.call(operation)
