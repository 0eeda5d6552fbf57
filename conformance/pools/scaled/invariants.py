"""What was written reads back, and nothing else changes. Quantized bytes are worked out by a search in tables."""

from typing import Any

import torch
from torch import Tensor

from kvconform.conformance.pools import casts
from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools import rules as pool_rules
from kvconform.conformance.pools.expectation import Expectation, Rows, one_layer
from kvconform.conformance.pools.layout import row_shapes
from kvconform.conformance.pools.scaled import layout, rules
from kvconform.conformance.pools.scaled import operations as op
from kvconform.contract.rules import Rule
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import expect
from kvconform.engine.values import Value

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E4M3 = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).double()
E8M0 = 2.0 ** torch.arange(-127, 129, dtype=torch.float64)
"""Each of these three has the number that each code stands for."""

_QUANTIZERS = {"mxfp8": rules.MXFP8, "fp4_mx_block16": rules.FP4_MX, "fp4_e4m3_block16": rules.FP4_E4M3}


def rule_of(operation: Operation, config: Any, field: str) -> Rule:
    """Gives the rule that says what an operation leaves in a field, in the slots that it writes."""
    if isinstance(operation, op.SetKv | op.SetRow | op.SetParts):
        is_spoiled = any(not rows.isfinite().all() for rows in op.rows_of(operation).values())
        return rules.NON_FINITE if is_spoiled else _QUANTIZERS.get(config.kv_format, rules.NVFP4)
    of_scales = {pool_rules.MOVE: rules.MOVE, pool_rules.BACKUP: rules.BACKUP} if field.endswith("_scale") else {}
    return of_scales.get(operation.rule, operation.rule)


def _nearest(magnitudes: Tensor, table: Tensor, ties_away: bool = False) -> Tensor:
    midpoints = (table[:-1] + table[1:]) / 2
    low, high = (torch.searchsorted(midpoints, magnitudes.contiguous(), right=side) for side in (False, True))
    return high if ties_away else torch.where(low % 2 == 0, low, high)


def _quantized(rows: Tensor, config: Any, scale: float | None) -> tuple[Tensor, Tensor]:
    """Gives the value bytes and the scale bytes, with zeros for each spoiled block."""
    kv_format, spoiled = config.kv_format, op.spoiled_blocks(rows, config)[..., None]
    if kv_format.startswith("nvfp4") and scale is not None:
        rows = rows.float() / torch.tensor(scale, dtype=torch.float64).float()
    blocks = torch.unflatten(rows.double(), 2, (-1, layout.block_size(config))).masked_fill(spoiled, 0)
    peaks = blocks.abs().amax(dim=-1, keepdim=True)
    if kv_format == "mxfp8":
        scales = torch.searchsorted(448 * E8M0, peaks).clamp(min=127 - 108)
        values = _nearest(blocks.abs() / E8M0[scales], E4M3[:127]) + 128 * blocks.signbit()
    else:
        is_mx = kv_format == "fp4_mx_block16"
        scales = torch.searchsorted(6 * E8M0, peaks).clamp(min=127 - 33) if is_mx else _nearest(peaks / 6, E4M3[:127])
        scales = scales.clamp(min=1)
        codes = _nearest(blocks.abs() / (E8M0 if is_mx else E4M3)[scales], E2M1, ties_away=is_mx)
        codes += 8 * ((blocks < 0) & ((codes > 0) | is_mx))
        values = codes[..., 0::2] | codes[..., 1::2] << 4
    return values.flatten(2).to(torch.uint8), scales.masked_fill(spoiled, 0).flatten(2).to(torch.uint8)


def _dequantized(values: Tensor, scales: Tensor, config: Any) -> Tensor:
    """Takes the bytes as signed integers."""
    values, scales = values.long() & 255, scales.long() & 255
    numbers = torch.cat([E2M1, -E2M1])[torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)]
    factors = (E8M0 if config.kv_format == "fp4_mx_block16" else E4M3)[scales].repeat_interleave(16, dim=-1)
    return op.settled((numbers * factors).bfloat16(), scales, config)


class ScaledInvariants:
    def __init__(self, config: Any) -> None:
        self._config, self._fields = config, list(layout.byte_shapes(config))
        self._backups: dict[str | None, list[Rows]] = {}

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        due, config = Expectation(before, after), self._config
        match operation:
            case op.SetQuantized(layer_id, loc, k, v, k_scale, v_scale):
                self._write(
                    due, loc, [Rows.exactly(each.tensor()[None]) for each in (k, k_scale, v, v_scale)], layer_id
                )
            case pool_op.Write(layer_id, loc):
                scales = (parts[0][1] for parts in operation.sources().values())
                pairs = map(_quantized, op.rows_of(operation).values(), [config] * 2, scales)
                self._write(due, loc, [Rows.exactly(each[None]) for pair in pairs for each in pair], layer_id)
            case pool_op.MoveSlots(targets, sources):
                self._write(due, targets, [due.read(field, sources) for field in self._fields])
            case pool_op.Backup(slots):
                self._backups[name] = [due.read(field, slots) for field in self._fields]
            case pool_op.Restore(backup, slots):
                self._write(due, slots, self._backups[backup])
            case op.Read() | op.GetParts():
                self._check_read(operation, result, due)
            case op.SizeBytes():
                sizes = [layout.num_bytes(config, field, f"{field}_scale") for field in row_shapes(config)]
                expect(rules.SIZES, "result", sizes if len(sizes) > 1 else sizes[0], result)
            case op.Infos():
                self._check_infos(isinstance(operation, op.ScaleInfos), result)
        due.settle(rule_of(operation, config, self._fields[-1]))

    def _layer(self, layer_id: int | None) -> slice:
        return slice(None) if layer_id is None else one_layer(layer_id - self._config.start_layer)

    def _write(self, due: Expectation, slots: list[int], rows: list[Rows], layer_id: int | None = None) -> None:
        for field, each in zip(self._fields, rows, strict=True):
            due.write(field, slots, each, self._layer(layer_id))

    def _check_read(self, read: op.Read | op.GetParts, result: Value, due: Expectation) -> None:
        config = self._config
        for name, seen in result.items():
            field = name if name in self._fields else "kv"
            rows = due.read(field, read.loc, self._layer(read.layer_id))
            if layout.dequantizes(config) and not field.endswith("_scale"):
                scales = due.read(f"{field}_scale", read.loc, self._layer(read.layer_id))
                numbers = _dequantized(rows.values, scales.values, config)
                start = config.kv_lora_rank if name == "rope" else 0
                numbers, known = casts.by_pytorch(
                    numbers[..., start:][..., : seen.tensor.shape[-1]], seen.tensor.dtype, None
                )
                rows = Rows.exactly(numbers.masked_fill(numbers == 0, 0))._replace(known=known & rows.known[..., :1])
            rows.check(rules.READ, f"result, {name}", seen)

    def _check_infos(self, of_scales: bool, result: Value) -> None:
        config, layers = self._config, range(self._config.layer_num)
        buffers = [
            (field, layer) for field in self._fields if field.endswith("_scale") == of_scales for layer in layers
        ]
        lens = [layout.num_bytes(config, field) // config.layer_num for field, _ in buffers]
        due = {
            "starts": [f"{field} {config.start_layer + layer}" for field, layer in buffers],
            "lens": lens,
            "item_lens": [length // (config.size // config.page_size + 1) for length in lens],
        }
        expect(rules.BUFFER_INFOS, "result", due, result)
