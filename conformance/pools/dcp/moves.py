"""What a model and a scheduler do with the pools of all ranks. Pages and slots wrap around, so a move fits any pool."""

from typing import Any

import msgspec
import torch

from kvconform.conformance.pools import layout
from kvconform.conformance.pools.dcp import operations as op
from kvconform.conformance.pools.host import layout as host_layout
from kvconform.conformance.pools.moves import Memory, layer_id, make_rows, record
from kvconform.contract import MhaConfig
from kvconform.contract.configs import DtypeName
from kvconform.contract.pools.dcp import DcpDsaConfig, share_of
from kvconform.engine.scenario import Move, Session
from kvconform.engine.tensors import TensorRecord, pattern


def page_width(config: Any) -> int:
    """Counts the slots in a page of the allocator."""
    return int(config.page_size * share_of(config).span)


class Row(msgspec.Struct, frozen=True):
    """A request's slots, as the widened allocator hands them out: its pages, less `spare` slots at the end.

    Page numbers wrap around, so -1 is the last page. Repeats are left out.
    """

    pages: list[int]
    spare: int = 0

    def slots(self, config: Any) -> list[int]:
        width = page_width(config)
        pages = dict.fromkeys(page % (config.size // config.page_size) + 1 for page in self.pages)
        slots = [page * width + offset for page in pages for offset in range(width)]
        return slots[: max(len(slots) - self.spare, 0)]


class Store(Move, frozen=True):
    """One batch, which has each row's tokens from a position on, and then padding. A DSA pool gets index keys too."""

    pieces: list[tuple[Row, int]]
    layer: int = 0
    seed: int = 0
    padding: tuple[int, ...] = ()
    """Each is 0 or -1."""
    dtype: DtypeName | None = None
    """Of the rows. None is the pool's."""
    scale: float | None = None
    memory: Memory = "contiguous"

    def play(self, session: Session) -> None:
        config = session.config
        real = list(dict.fromkeys(slot for row, start in self.pieces for slot in row.slots(config)[start:]))
        if not (slots := [*real, *self.padding]):
            return
        dtype, layer = self.dtype or config.dtype, layer_id(config, self.layer)
        rows = [
            make_rows(f"{self.seed} {name}", slots, shape, getattr(torch, dtype), dtype == config.dtype)
            for name, shape in layout.row_shapes(config).items()
        ]
        if isinstance(config, MhaConfig):
            k, v = (record(part, self.memory) for part in rows)
            session.call(op.SetKv(layer, slots, k, v, self.scale, self.scale and 2 * self.scale))
            return
        nope, rope = torch.split(rows[0], [config.kv_lora_rank, config.qk_rope_head_dim], dim=-1)
        session.call(op.SetParts(layer, slots, record(nope, self.memory), record(rope, self.memory)))
        if isinstance(config, DcpDsaConfig) and real:
            keys = pattern(f"{self.seed} index", getattr(torch, config.fp8_dtype), (len(real), 128))
            scales = torch.tensor(real, dtype=torch.float32) + self.seed
            session.call(op.SetIndex(layer, real, TensorRecord.of(keys), TensorRecord.of(scales)))


class Attend(Move, frozen=True):
    """What attention asks before it reads these rows from a position on, and for MLA the read itself."""

    pieces: list[tuple[Row, int]]
    layer: int = 0

    def play(self, session: Session) -> None:
        config = session.config
        rows, starts = [row.slots(config) for row, _ in self.pieces], [start for _, start in self.pieces]
        slots = [slot for row, start in zip(rows, starts, strict=True) for slot in row[start:]]
        if not getattr(config, "dcp_replicated", False):
            session.call(op.Lens([len(row) for row in rows]))
            session.call(op.Lens([len(row[start:]) for row, start in zip(rows, starts, strict=True)], starts))
            session.call(op.OwnRows(slots))
        if not isinstance(config, MhaConfig):
            session.call(op.GetParts(layer_id(config, self.layer), slots))


class AskWriteRows(Move, frozen=True):
    row: Row

    def play(self, session: Session) -> None:
        if not isinstance(session.config, MhaConfig) and not getattr(session.config, "dcp_replicated", False):
            session.call(op.WriteRows([0, *reversed(self.row.slots(session.config))]))


class Shift(Move, frozen=True):
    """Moves a row's tokens from position `start` on back by some turns of the ranks, so targets are sources too."""

    row: Row
    start: int = 0
    turns: int = 1

    def play(self, session: Session) -> None:
        slots = self.row.slots(session.config)[self.start :]
        sources = slots[self.turns * share_of(session.config).span :]
        session.call(op.MoveSlots(slots[: len(sources)], sources))


class _Backups(list[int]):
    """The number of slots in each."""


class Retract(Move, frozen=True):
    row: Row

    def play(self, session: Session) -> None:
        backups, slots = session.memory(_Backups), self.row.slots(session.config)
        session.call(op.Backup(slots), f"b{len(backups)}")
        backups.append(len(slots))


class Resume(Move, frozen=True):
    """Loads a backup, counted from the latest, into pages that fall from this one."""

    first_page: int
    age: int = 0

    def play(self, session: Session) -> None:
        if backups := session.memory(_Backups):
            number = (-1 - self.age) % len(backups)
            slots = _falling(session.config, self.first_page, backups[number])
            session.call(op.Restore(f"b{number}", slots))


def _falling(config: Any, first_page: int, length: int) -> list[int]:
    return Row([first_page - at for at in range(-(-length // page_width(config)))]).slots(config)[:length]


class _Nodes(list[list[int]]):
    """The host slots of each node that is backed up."""


class Offload(Move, frozen=True):
    pages: list[int]

    def play(self, session: Session) -> None:
        device = Row(self.pages).slots(session.config)
        if device and (host := session.call(op.Alloc(len(device)))[op.name_of(0)]) is not None:
            session.call(op.ToHost(host.tensor.tolist(), device))
            session.memory(_Nodes).append(host.tensor.tolist())


class Reload(Move, frozen=True):
    node: int
    first_page: int

    def play(self, session: Session) -> None:
        if nodes := session.memory(_Nodes):
            host = nodes[self.node % len(nodes)]
            for layer in range(session.config.layer_num):
                session.call(op.ToDevice(host, _falling(session.config, self.first_page, len(host)), layer))


class Release(Move, frozen=True):
    node: int

    def play(self, session: Session) -> None:
        if nodes := session.memory(_Nodes):
            session.call(op.Free(nodes.pop(self.node % len(nodes))))


class Swap(Move, frozen=True):
    """Takes one widened page out as storage would, and puts another in."""

    source: int
    target: int

    def play(self, session: Session) -> None:
        config = session.config
        width, size = page_width(config), host_layout.num_slots(config) * config.dcp_size
        pages = session.call(op.GetPage(self.source * width % size))
        fetched = [
            pattern(f"{self.source} {rank}", page.tensor.dtype, page.tensor.shape) for rank, page in pages.items()
        ]
        session.call(op.SetPage(self.target * width % size, [*map(TensorRecord.of, fetched)]))


class Drain(Move, frozen=True):
    """Shows the order of the free host slots."""

    def play(self, session: Session) -> None:
        session.call(op.Alloc(session.state["available_size"][0]))
        session.call(op.Alloc(page_width(session.config)))
