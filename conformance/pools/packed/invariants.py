"""What was written reads back, and nothing else changes. Quantized bytes are worked out by PyTorch's own cast."""

from typing import Any

import torch
from torch import Tensor

from kvconform.conformance.pools import casts, mapping, rules
from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools.expectation import Expectation, FieldInvariants, Rows, one_layer
from kvconform.conformance.pools.packed import layout
from kvconform.conformance.pools.packed import operations as op
from kvconform.contract.pools.dsv4 import HiSparseC4Config
from kvconform.engine.component import Operation
from kvconform.engine.errors import expect
from kvconform.engine.values import Data, Value

_INDEX = ("index_k", "index_scale")


def _fp8(values: Tensor, config: Any) -> Tensor:
    dtype, limit = layout.quantized_as(config)
    return values.clamp(-limit, limit).to(dtype).flatten(1)


def _rows(values: Tensor) -> Rows:
    """Of one layer, from `[tokens, width]`."""
    return Rows.exactly(values[None, :, None])


def _side_by_side(*parts: Rows) -> Rows:
    return Rows(*(torch.cat(columns, dim=-1) for columns in zip(*parts, strict=True)))


def _bytes(rows: Rows) -> Rows:
    flat = rows.values.flatten().clone(memory_format=torch.contiguous_format)
    known = rows.known.repeat_interleave(flat.itemsize, dim=-1)
    return Rows(flat.view(torch.int8).view(known.shape), known)


def _dsa_row(write: pool_op.Write, config: Any) -> Rows:
    given = [record for record, _ in write.sources()["kv"]]
    if not config.packed:
        return _side_by_side(*(Rows.cast(record, config.dtype) for record in given))
    groups = given[0].tensor().float().view(len(write.loc), 4, 128)
    scales = groups.abs().amax(-1) / layout.quantized_as(config)[1]
    values = _fp8((groups * scales.reciprocal()[..., None]).where(groups != 0, groups), config)
    return _side_by_side(_rows(values), _bytes(_rows(scales)), _bytes(Rows.cast(given[1], "bfloat16")))


def _dsv4_row(write: op.SetFused, config: Any) -> list[Rows]:
    nope, rope = torch.split(write.cache_k.tensor(), [448, 64], dim=1)
    groups = nope.double().view(len(nope), 7, 64)
    powers = 2.0 ** torch.arange(-127, 128, dtype=torch.float64)
    peaks = groups.abs().amax(-1).float().clamp(min=config.scale_floor).double()
    codes = torch.searchsorted(layout.quantized_as(config)[1] * powers, peaks)
    halves, known = casts.by_pytorch(rope, torch.bfloat16, None)
    values = _fp8((groups / powers[codes][..., None]).float(), config)
    return [_rows(values), _rows(halves)._replace(known=known[None, :, None]), _rows(codes.to(torch.uint8))]


class PackedInvariants(FieldInvariants):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self._config = config
        self._backups: dict[str | None, dict[str, Rows]] = {}

    def _where(self, part: str, layer_id: int, loc: list[int]) -> tuple[list[int], slice]:
        slots = self.mapped(loc) if layout.translates(self._config, part) else loc
        return slots, one_layer(layout.layer_ids(self._config)[part].index(layer_id))

    def _slots_of(self, pages: list[int]) -> list[int]:
        size = layout.part_config(self._config, "index").page_size
        return [page * size + offset for page in pages for offset in range(size)]

    def _backed_up(self, row: list[int], due: Expectation) -> dict[str, list[int]]:
        pages = [slot // self._config.page_size for slot in row[:: self._config.page_size]]
        return {"kv": row} | {field: self._slots_of(pages) for field in _INDEX if field in due}

    def predict(self, operation: Operation, name: str | None, result: Value, due: Expectation) -> None:
        config = self._config
        match operation:
            case pool_op.Write(layer_id, loc):
                self._write(due, "kv", layer_id, loc, {"kv": _dsa_row(operation, config)})
            case op.SetIndex(layer_id, loc, keys, scales):
                given = _rows(keys.tensor()), _rows(scales.tensor().view(len(loc), 1))
                self._write(due, "index", layer_id, loc, dict(zip(_INDEX, given, strict=True)))
            case op.SetPack() | op.SetFused():
                self._write_keys(operation, due)
            case op.MoveSlots(targets, sources):
                for field in ("kv", *_INDEX):
                    if field in due:
                        due.write(field, targets, due.read(field, sources))
            case op.Transfer(targets, sources):
                due.write("kv", targets, due.read("kv", sources))
            case pool_op.Backup(row):
                self._backups[name] = {field: due.read(field, at) for field, at in self._backed_up(row, due).items()}
            case op.Restore(backup, row):
                for field, slots in self._backed_up(row, due).items():
                    due.write(field, slots, self._backups[backup][field])
            case op.ClearRing(row) if "c128_state" in due:
                ring, dtype = 256 if config.speculative else 128, getattr(torch, config.state_dtype)
                cleared = torch.tensor([0, -torch.inf], dtype=dtype).repeat_interleave(512).expand(ring, -1)
                due.write("c128_state", list(range(row * ring, (row + 1) * ring)), _rows(cleared))
            case _:
                self._check_result(operation, result, due)

    def _write(self, due: Expectation, part: str, layer_id: int, loc: list[int], rows: dict[str, Rows]) -> None:
        slots, layer = self._where(part, layer_id, loc)
        for field in rows:
            due.write(field, slots, rows[field], layer)

    def _write_keys(self, write: op.SetPack | op.SetFused, due: Expectation) -> None:
        if isinstance(write, op.SetFused):
            rows = _dsv4_row(write, self._config)
        else:
            rows = [_rows(record.tensor()) for record in (write.nope, write.rope, write.scales)]
        part = write.part(self._config)
        names = (f"{part}_{name}" for name in ("nope", "rope", "scales"))
        self._write(due, part, write.layer_id, write.loc, dict(zip(names, rows, strict=True)))

    def _check_result(self, operation: Operation, result: Value, due: Expectation) -> None:
        match operation:
            case op.GetIndex(layer_id, seq_lens, table):
                requests = zip(seq_lens, table, strict=True)
                slots = [slot for length, pages in requests for slot in self._slots_of(pages)[:length]]
                for field, seen in zip(_INDEX, (result["k"], result["scale"]), strict=True):
                    _bytes(due.read(field, *self._where("index", layer_id, slots))).check(operation.rule, field, seen)
            case op.GetIndexKeys(layer_id, length, pages):
                where = self._where("index", layer_id, self._slots_of(pages)[:length])
                rows = due.read(_INDEX[isinstance(operation, op.GetIndexScales)], *where)
                _bytes(rows).check(operation.rule, "result", result)
            case pool_op.GetParts(layer_id, loc, None):
                seen = Data(torch.cat([part.tensor.view(torch.uint8) for part in result.values()], dim=-1))
                _bytes(due.read("kv", *self._where("kv", layer_id, loc))).check(rules.READ, "result", seen)
            case mapping.Translate(loc):
                if isinstance(self._config, HiSparseC4Config) and isinstance(operation, op.Compress | op.FullToDevice):
                    loc = [(slot + 1) // 4 - 1 for slot in loc if (slot + 1) % 4 == 0]
                slots = loc if isinstance(operation, op.Compress) else self.mapped(loc)
                expect(operation.rule, "result", slots, result.tensor.tolist())
