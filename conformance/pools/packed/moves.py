"""What a model and a scheduler do with these pools. Slots, pages and layers wrap around, so a move fits any pool."""

from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor

from kvconform.conformance.pools import mapping, queries
from kvconform.conformance.pools import moves as pool_moves
from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools.packed import layout
from kvconform.conformance.pools.packed import operations as op
from kvconform.contract.configs import DtypeName
from kvconform.contract.pools.dsa import DsaConfig, HiSparseDsaConfig
from kvconform.contract.pools.dsv4 import Dsv4Config
from kvconform.engine.scenario import Move, Session
from kvconform.engine.tensors import TensorRecord, pattern

Part = Literal["key", "swa", "c4", "c128"]
_WRITES = {"key": (op.SetPack, op.SetFused), "swa": (op.SetWindowPack, op.SetWindowFused)}


def _layer_id(session: Session, part: str, number: int) -> int | None:
    ids = layout.layer_ids(session.config).get(part)
    return ids[number % len(ids)] if ids else None


def _targets(session: Session, part: str, numbers: list[int]) -> list[int] | None:
    """Where the part translates, these are keys of the mapping. There are none before one is registered."""
    if not layout.translates(session.config, part):
        return pool_moves.targets(layout.part_config(session.config, part), numbers)
    keys = len(mapping.entries(session))
    return pool_moves.targets(SimpleNamespace(size=keys, page_size=0), numbers) if keys > 1 else None


def _any_bits(key: str, numbers: list[int], width: int, dtype: torch.dtype) -> Tensor:
    return pool_moves.make_rows(key, numbers, (1, width), dtype, any_bits=True)[:, 0]


def _to_quantize(key: str, numbers: list[int], width: int, dtype: DtypeName, exact: bool) -> Tensor:
    """Each 128 values have a size of their own, down to below both floors. `exact` values need no rounding."""
    sizes = 2.0 ** -(_any_bits(f"{key} sizes", numbers, width, torch.uint8)[:, ::128] % (9 if exact else 36)).float()
    if exact:
        values = (_any_bits(key, numbers, width, torch.int8) & ~0x40 | 0x10).view(torch.float8_e4m3fn).float()
        values[:, ::64] = 448
    else:
        values = pool_moves.make_rows(key, numbers, (1, width), torch.float32, any_bits=False)[:, 0]
    return (values * sizes.repeat_interleave(128, dim=1)[:, :width]).to(getattr(torch, dtype))


def _record(rows: Tensor, strided: bool) -> TensorRecord:
    """Strided rows are every other element of a wider tensor."""
    return TensorRecord.of(rows, [4 * rows.shape[-1]] * (rows.dim() - 1) + [2] if strided else None)


class Attach(Move, frozen=True):
    entries: int

    def play(self, session: Session) -> None:
        session.call(op.Register(max(self.entries, 1)))


class Remap(Move, frozen=True):
    pairs: list[tuple[int, int]]

    def play(self, session: Session) -> None:
        config = session.config
        own = layout.part_config(config, "c4" if getattr(config, "enable_hisparse", False) else "swa")
        if len(mapping.entries(session)) > 1:
            mapping.remap(session, self.pairs, own.size + own.page_size)


class Translate(Move, frozen=True):
    slots: list[int]

    def play(self, session: Session) -> None:
        if not (keys := len(mapping.entries(session))):
            return
        loc = [*(slot % keys for slot in self.slots), -1]
        if not isinstance(session.config, Dsv4Config):
            full = loc if isinstance(session.config, DsaConfig) else [*(slot % (4 * keys) for slot in self.slots), -1]
            for operation in (op.Compress(full), op.FullToDevice(full), op.ToDevice(loc), op.ToDeviceWide(loc)):
                session.call(operation)
        elif not session.config.enable_hisparse:
            session.call(op.ToWindow(loc))


class StoreRows(Move, frozen=True):
    """To a DSA pool. One that is not packed reads them back."""

    slots: list[int]
    layer: int = 0
    seed: int = 0
    dtype: DtypeName = "bfloat16"
    whole: bool = False
    strided: bool = False
    exact: bool = False

    def play(self, session: Session) -> None:
        config, loc = session.config, _targets(session, "kv", self.slots)
        if loc is None:
            return
        layer_id, widths = pool_moves.layer_id(config, self.layer), [config.kv_lora_rank, config.qk_rope_head_dim]
        rows = _to_quantize(str(self.seed), self.slots, sum(widths), self.dtype, self.exact)[:, None]
        if self.whole and not config.packed:
            session.call(pool_op.SetRow(layer_id, loc, _record(rows, self.strided)))
        else:
            nope, rope = (_record(part, self.strided) for part in torch.split(rows, widths, dim=-1))
            session.call(op.SetParts(layer_id, loc, nope, rope))
        if not config.packed:
            held = mapping.entries(session) if layout.translates(config, "kv") else range(max(loc, default=0) + 1)
            session.call(pool_op.GetParts(layer_id, [slot for slot in loc if held[slot]]))


class StoreKeys(Move, frozen=True):
    """To a packed page: rows of this `dtype` to quantize, or with None, any packed bytes."""

    slots: list[int]
    part: Part
    layer: int = 0
    seed: int = 0
    dtype: DtypeName | None = None
    strided: bool = False

    def play(self, session: Session) -> None:
        layer_id, loc = _layer_id(session, self.part, self.layer), _targets(session, self.part, self.slots)
        if layer_id is None or loc is None:
            return
        packed, fused = _WRITES.get(self.part, (op.SetExtraPack, op.SetExtraFused))
        if self.dtype is None:
            kinds = ((448, getattr(torch, session.config.fp8_dtype)), (64, torch.bfloat16), (7, torch.uint8))
            parts = (_any_bits(f"{self.seed} {width}", self.slots, width, dtype) for width, dtype in kinds)
            session.call(packed(layer_id, loc, *(_record(part, self.strided) for part in parts)))
        else:
            rows = _to_quantize(str(self.seed), self.slots, 512, self.dtype, exact=False)
            session.call(fused(layer_id, loc, _record(rows, self.strided)))


class StorePeaks(Move, frozen=True):
    """Quantizes one group for each of these bfloat16 bit patterns, which is then the group's largest magnitude."""

    peaks: list[int]

    def play(self, session: Session) -> None:
        config = session.config
        per_row, size = (4, 128) if isinstance(config, DsaConfig) else (7, 64)
        count = min(-(-len(self.peaks) // per_row), config.size)
        peaks = torch.tensor((self.peaks + [0] * per_row)[: count * per_row], dtype=torch.int16).view(torch.bfloat16)
        shares = pattern("shares", torch.int8, (len(peaks), size)).float() / 128
        shares[torch.arange(len(peaks)), torch.arange(len(peaks)) % size] = -1
        _quantize(session, (peaks.float()[:, None] * shares).bfloat16().view(count, per_row * size))


class StoreEveryValue(Move, frozen=True):
    """Quantizes each finite value of a 16-bit dtype. Each group also has the limit, so most are stored unscaled."""

    dtype: Literal["bfloat16", "float16"]

    def play(self, session: Session) -> None:
        config = session.config
        per_row, size = (4, 128) if isinstance(config, DsaConfig) else (7, 64)
        values = torch.arange(1 << 16).short().view(getattr(torch, self.dtype))
        values = values[values.isfinite()]
        others = torch.cat([values, values.new_zeros(-len(values) % (per_row * (size - 1)))]).view(-1, size - 1)
        groups = torch.cat([others, others.new_full((len(others), 1), layout.quantized_as(config)[1])], dim=1)
        _quantize(session, groups.view(-1, per_row * size)[: config.size])


def _quantize(session: Session, nope: Tensor) -> None:
    """Stores rows with these values to quantize, from slot 1 on."""
    config, loc, rope = session.config, list(range(1, len(nope) + 1)), nope[:, :64]
    if not isinstance(config, DsaConfig):
        session.call(op.SetFused(0, loc, TensorRecord.of(torch.cat([nope, rope], dim=1))))
    elif config.packed:
        session.call(op.SetParts(config.start_layer, loc, *(TensorRecord.of(x[:, None]) for x in (nope, rope))))


class StoreIndex(Move, frozen=True):
    slots: list[int]
    layer: int = 0
    seed: int = 0
    flat_scales: bool = False
    strided: bool = False

    def play(self, session: Session) -> None:
        if (layer_id := _layer_id(session, "index", self.layer)) is not None:
            keys = _any_bits(f"{self.seed} keys", self.slots, 128, getattr(torch, session.config.fp8_dtype))
            scales = _any_bits(f"{self.seed} scales", self.slots, 1, torch.float32)
            given = (_record(rows, self.strided) for rows in (keys, scales[:, 0] if self.flat_scales else scales))
            loc = pool_moves.targets(layout.part_config(session.config, "index"), self.slots)
            session.call(op.SetIndex(layer_id, loc, *given))


def _pages(config: Any, first: int, count: int) -> list[int]:
    """A falling run."""
    return [int((first - at) % (config.size // config.page_size) + 1) for at in range(count)]


class ReadIndex(Move, frozen=True):
    """Each request is a length and its first page. The table has page 0 past a request's end."""

    requests: list[tuple[int, int]]
    layer: int = 0
    apart: bool = False
    """A DSA pool also gives the first request's keys alone, and its scales alone."""

    def play(self, session: Session) -> None:
        layer_id, own = _layer_id(session, "index", self.layer), layout.part_config(session.config, "index")
        if layer_id is None or not self.requests:
            return
        lens = [length for length, _ in self.requests]
        rows = [_pages(own, first, -(-length // own.page_size)) for length, first in self.requests]
        width = max(map(len, rows)) + 1
        session.call(op.GetIndex(layer_id, lens, [(row + [0] * width)[:width] for row in rows]))
        if self.apart and isinstance(session.config, DsaConfig):
            for kind in (op.GetIndexKeys, op.GetIndexScales):
                session.call(kind(layer_id, lens[0], rows[0]))


class Shift(Move, frozen=True):
    """Of `(target, source)` pairs. With `rows_only`, a HiSparse pool leaves the index alone."""

    pairs: list[tuple[int, int]]
    rows_only: bool = False

    def play(self, session: Session) -> None:
        pairs = ([pool_moves.real_slot(session.config, number) for number in pair] for pair in self.pairs)
        slots = {pair[0]: pair[1] for pair in pairs}
        kind = op.Transfer if self.rows_only and isinstance(session.config, HiSparseDsaConfig) else op.MoveSlots
        session.call(kind(list(slots), list(slots.values())))


class Retract(Move, frozen=True):
    """Backs up a row, lets another request write over it, and restores it to other pages."""

    length: int
    first_page: int
    shift: int

    def play(self, session: Session) -> None:
        config, size = session.config, session.config.page_size
        length = min(self.length, config.size)
        old, new = (
            [page * size + at for page in _pages(config, first, -(-length // size)) for at in range(size)][:length]
            for first in (self.first_page, self.first_page + self.shift)
        )
        session.call(pool_op.Backup(old), "b")
        StoreRows(old[:2], exact=True).play(session)
        StoreIndex(old[:2]).play(session)
        session.call(op.Restore("b", new))


class ClearRing(Move, frozen=True):
    row: int

    def play(self, session: Session) -> None:
        if rings := session.config.c128_state_pool_size // (256 if session.config.speculative else 128):
            session.call(op.ClearRing(self.row % rings))


class Inspect(Move, frozen=True):
    def play(self, session: Session) -> None:
        is_dsa = isinstance(session.config, DsaConfig)
        for probe in (op.Infos(), op.StateInfos(), queries.SizeBytes() if is_dsa else op.RingInfos()):
            session.call(probe)
        for layer_id in {ids[-1] for ids in layout.layer_ids(session.config).values()}:
            session.call(op.LayerWaits(layer_id))
