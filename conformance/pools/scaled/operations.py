"""The calls of the block-scaled pools that a plain pool lacks, or whose results need the scales to be understood."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools import queries
from kvconform.conformance.pools.fields import Fields, ListBuffers
from kvconform.conformance.pools.scaled import layout, rules
from kvconform.contract import IllegalCallError
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError
from kvconform.engine.tensors import TensorRecord, bits
from kvconform.engine.values import Value


def rows_of(write: pool_op.Write) -> dict[str, Tensor]:
    """Gives the whole rows that a write brings for each field of values."""
    return {name: torch.cat([part.tensor() for part, _ in parts], -1) for name, parts in write.sources().items()}


def spoiled_blocks(rows: Tensor, config: Any) -> Tensor:
    """Marks the blocks `[tokens, heads, blocks]` that have a NaN or an infinity."""
    return ~torch.unflatten(rows.isfinite(), 2, (-1, layout.block_size(config))).all(dim=-1)


def _clear_spoiled_blocks(write: pool_op.Write, pool: Any, config: Any) -> None:
    """The contract leaves the bytes of such a block open, so the suite makes them zeros before it compares."""
    live = [row for row, slot in enumerate(write.loc) if slot > 0]
    for name, rows in rows_of(write).items():
        if (spoiled := spoiled_blocks(rows[live], config)).any():
            for field in (name, f"{name}_scale"):
                view = layout.fields(pool, config)[field].views[write.layer_id - config.start_layer]
                at = layout.at_slots(view, [write.loc[row] for row in live])
                kept = (~spoiled).repeat_interleave(view.shape[-1] // spoiled.shape[-1], dim=-1)
                view[at] = (view[at].cpu() * kept).to(view.device)


class SetKv(pool_op.SetKv, frozen=True):
    rule = rules.LAYOUT

    def run(self, subject: Any, context: Context) -> None:
        super().run(subject, context)
        _clear_spoiled_blocks(self, subject, context.config)


class SetRow(pool_op.SetRow, frozen=True):
    rule = rules.FP4_MX

    def run(self, subject: Any, context: Context) -> None:
        super().run(subject, context)
        _clear_spoiled_blocks(self, subject, context.config)


class SetParts(pool_op.SetParts, frozen=True):
    rule = rules.FP4_MX

    def run(self, subject: Any, context: Context) -> None:
        super().run(subject, context)
        _clear_spoiled_blocks(self, subject, context.config)


class SetQuantized(pool_op.Write, frozen=True):
    """An mxfp8 `set_kv_buffer` whose rows are quantized already. The trace has their e8m0fnu scales as uint8."""

    op, calls_op, rule = "set_quantized_kv_buffer", "set_kv_buffer", rules.AS_GIVEN
    cache_k: TensorRecord
    cache_v: TensorRecord
    k_scale: TensorRecord
    v_scale: TensorRecord
    override: bool = False

    def run(self, subject: Any, context: Context) -> None:
        if context.config.kv_format != "mxfp8" or {self.k_scale.dtype, self.v_scale.dtype} != {"uint8"}:
            raise BadInputError("only mxfp8 takes quantized rows, and their scales must be uint8")
        layer = SimpleNamespace(layer_id=self.layer_id + self.override)
        keywords = {"layer_id_override": self.layer_id} if self.override else {}
        rows = (context.data(name, getattr(self, name)) for name in ("cache_k", "cache_v"))
        scales = (context.data(name, getattr(self, name)).view(torch.float8_e8m0fnu) for name in ("k_scale", "v_scale"))
        subject.set_kv_buffer(layer, context.slots("loc", self.loc), *rows, *scales, **keywords)


def settled(rows: Tensor, scales: Tensor, config: Any) -> Tensor:
    """Gives dequantized rows with zeros in place of what the contract leaves open.

    That is the sign of a zero, and each block whose scale is a NaN or so small that a device may flush its products.
    """
    is_open = (scales < 2) | (scales == 255) if config.kv_format == "fp4_mx_block16" else scales % 128 == 127
    return rows.masked_fill(is_open.repeat_interleave(16, dim=-1)[..., : rows.shape[-1]] | (rows == 0), 0)


class Read(Operation, frozen=True):
    """These rows of `get_kv_buffer`: bfloat16 numbers where the format dequantizes, and bytes where it does not."""

    op, rule, returns = "read", rules.READ, True
    layer_id: Int
    loc: list[Int]

    def views(self, subject: Any) -> dict[str, Tensor]:
        return dict(zip("kv", subject.get_kv_buffer(self.layer_id), strict=True))

    def run(self, subject: Any, context: Context) -> Value:
        config, seen = context.config, {}
        self.check(config)
        for name, view in self.views(subject).items():
            rows = bits(view).reshape(config.size + config.page_size, -1, view.shape[-1])[self.loc].cpu()
            if layout.dequantizes(config):
                rows = settled(rows.view(view.dtype), self.scales(subject, config, name), config)
            seen[name] = pool_op.rows_of(self.loc, rows if layout.dequantizes(config) else rows.view(torch.uint8))
        return seen

    def check(self, config: Any) -> None:
        pool_op.check_size(config, 1, self.loc)
        if outside := [slot for slot in self.loc if not 0 < slot < config.size + config.page_size]:
            raise IllegalCallError(f"slot {outside[0]} is padding, or outside the pool")

    def scales(self, subject: Any, config: Any, name: str) -> Tensor:
        fields = layout.fields(subject, config)
        field = fields.get(f"{name}_scale") or fields["kv_scale"]
        return field.views[field.layer_ids.index(self.layer_id)][self.loc].cpu()


class ReadKeys(Read, frozen=True):
    op = "get_key_buffer"

    def views(self, subject: Any) -> dict[str, Tensor]:
        return {"k": subject.get_key_buffer(self.layer_id)}


class ReadScales(Read, frozen=True):
    op = "get_kv_scale_buffer"

    def run(self, subject: Any, context: Context) -> Value:
        self.check(context.config)
        buffers = zip(("k_scale", "v_scale"), subject.get_kv_scale_buffer(self.layer_id), strict=True)
        views = {name: layout.by_slot(buffer, context.config, name) for name, buffer in buffers}
        return {name: pool_op.rows_of(self.loc, view[layout.at_slots(view, self.loc)]) for name, view in views.items()}


class GetParts(pool_op.GetParts, frozen=True):
    rule = rules.READ

    def run(self, subject: Any, context: Context) -> Value:
        config, read = context.config, Read(self.layer_id, self.loc)
        read.check(config)
        parts, scales = super().run(subject, context), read.scales(subject, config, "kv")
        starts = {"nope": 0, "rope": config.kv_lora_rank // 16}
        return {
            name: pool_op.rows_of(self.loc, settled(parts[name].tensor.cpu(), scales[..., start:], config))
            for name, start in starts.items()
        }


class ReadBytes(Operation, frozen=True):
    """A run of bytes as they lie in one layer's buffer, in hexadecimal. `field` is "k", "k_scale" and so on."""

    op, rule, returns = "read_bytes", rules.LAYOUT, True
    field: str
    layer_id: Int
    start: Int
    count: Int

    def run(self, subject: Any, context: Context) -> Value:
        config, layer = context.config, self.layer_id - context.config.start_layer
        if self.field not in layout.byte_shapes(config) or not 0 <= layer < config.layer_num:
            raise BadInputError(f"the pool has no field {self.field!r} in layer {self.layer_id}")
        memory = getattr(subject, f"{self.field}_buffer")[layer].view(torch.uint8).view(-1)
        return memory[self.start :][: self.count].cpu().numpy().tobytes().hex(" ")


class SizeBytes(queries.SizeBytes, frozen=True):
    rule = rules.SIZES


class Infos(ListBuffers, frozen=True):
    op, rule = "get_contiguous_buf_infos", rules.BUFFER_INFOS

    def fields(self, subject: Any, config: Any) -> Fields:
        return layout.fields(subject, config)


class ScaleInfos(Infos, frozen=True):
    op = "get_kv_scale_buf_infos"
