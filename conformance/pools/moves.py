"""What a model and a scheduler do with a KV pool. Slots and layers wrap around, so a move fits a pool of any size."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from kvconform.conformance.kit import SLOT_16
from kvconform.conformance.pools import layout, queries
from kvconform.conformance.pools import operations as op
from kvconform.contract import MlaConfig
from kvconform.contract.configs import DtypeName
from kvconform.engine.scenario import Move, Session
from kvconform.engine.tensors import TensorRecord, bits, pattern

Memory = Literal["contiguous", "fused", "heads-first", "every-other"]


LARGE = SLOT_16 + 1024
"""A pool of this many slots has its used slots past 16 bits."""
HUGE = (1 << 20) + 8192
"""With rows of 4,096 bytes, a pool of this many slots has its observed slots past byte 2**32."""


def real_slot(config: Any, number: int) -> int:
    return int((number - 1) % (config.size + config.page_size - 1) + 1)


def used_slots(num_slots: int) -> range:
    """Traffic in a large pool stays in its last slots, whose numbers and offsets overflow a narrow integer."""
    return range(num_slots - 200 if num_slots > SLOT_16 else 0, num_slots)


def targets(config: Any, numbers: list[int]) -> list[int]:
    """0 stays padding, and a slot that would repeat becomes padding."""
    slots, taken = [], set()
    for number in numbers:
        slot = real_slot(config, number) if number else 0
        slots.append(0 if slot in taken else slot)
        taken.add(slot)
    return slots


def layer_id(config: Any, number: int) -> int:
    return int(config.start_layer + number % config.layer_num)


def make_rows(key: str, numbers: list[int], shape: tuple[int, int], dtype: torch.dtype, any_bits: bool) -> Tensor:
    """A row depends on its number alone. Values to be cast are under 64, and reach down past fp8's subnormals."""
    kind = dtype if any_bits else torch.int32
    rows = [bits(pattern(f"{key} {number}", kind, (1, *shape))) for number in numbers or [0]]
    drawn = torch.cat(rows)[: len(numbers)]
    return drawn.view(dtype) if any_bits else ((drawn >> 8) * 2.0 ** -(17 + (drawn & 15))).to(dtype)


def record(rows: Tensor, memory: Memory) -> TensorRecord:
    tokens, heads, dim = rows.shape
    strides = {
        "contiguous": None,
        "fused": [3 * heads * dim, dim, 1],  # A slice of one QKV projection.
        "heads-first": [dim, tokens * dim, 1],
        "every-other": [2 * heads * dim, 2 * dim, 2],
    }
    return TensorRecord.of(rows, strides[memory])


class Store(Move, frozen=True):
    slots: list[int]
    layer: int = 0
    seed: int = 0
    dtype: DtypeName | None = None
    """Of the rows. None is the pool's."""
    k_scale: float | None = None
    v_scale: float | None = None
    tensor_scales: bool = False
    memory: Memory = "contiguous"
    override: bool = False
    in_parts: bool = False

    def play(self, session: Session) -> None:
        config = session.config
        dtype = self.dtype or config.dtype
        rows = [
            make_rows(f"{self.seed} {name}", self.slots, shape, getattr(torch, dtype), dtype == config.dtype)
            for name, shape in layout.row_shapes(config).items()
        ]
        where = layer_id(config, self.layer), targets(config, self.slots)
        if not isinstance(config, MlaConfig):
            k, v = (record(part, self.memory) for part in rows)
            session.call(op.SetKv(*where, k, v, self.k_scale, self.v_scale, self.tensor_scales, self.override))
        elif self.in_parts:
            nope, rope = rows[0][..., : config.kv_lora_rank], rows[0][..., config.kv_lora_rank :]
            session.call(op.SetParts(*where, record(nope, self.memory), record(rope, self.memory)))
        else:
            session.call(op.SetRow(*where, record(rows[0], self.memory), override=self.override))


class StoreBits(Move, frozen=True):
    """Stores values that are given by their bits, from slot 1 on. An MLA pool may then read them in another dtype."""

    values: list[int]
    dtype: DtypeName
    scale: float | None = None
    read_as: DtypeName | None = None

    def play(self, session: Session) -> None:
        config, dtype = session.config, getattr(torch, self.dtype)
        shapes = layout.row_shapes(config).values()
        widths = [math.prod(shape) for shape in shapes]
        count = min(-(-len(self.values) // sum(widths)), config.size)
        padded = torch.tensor((self.values + [0] * sum(widths))[: count * sum(widths)], dtype=torch.int64)
        columns = torch.split(padded.to(bits(torch.empty(0, dtype=dtype)).dtype).view(count, sum(widths)), widths, 1)
        rows = [TensorRecord.of(x.reshape(count, *shape).view(dtype)) for x, shape in zip(columns, shapes, strict=True)]
        where = config.start_layer, list(range(1, count + 1))
        if isinstance(config, MlaConfig):
            session.call(op.SetRow(*where, rows[0]))
            session.call(op.GetParts(*where, self.read_as))
        else:
            session.call(op.SetKv(*where, rows[0], rows[1], self.scale, self.scale))


class Read(Move, frozen=True):
    slots: list[int]
    layer: int = 0
    in_parts: bool = False

    def play(self, session: Session) -> None:
        config = session.config
        kind = op.GetParts if self.in_parts and isinstance(config, MlaConfig) else op.Read
        session.call(kind(layer_id(config, self.layer), [real_slot(config, number) for number in self.slots]))


class Shift(Move, frozen=True):
    """A move of `(target, source)` pairs."""

    pairs: list[tuple[int, int]]

    def play(self, session: Session) -> None:
        config = session.config
        slots = {real_slot(config, target): real_slot(config, source) for target, source in self.pairs}
        session.call(op.MoveSlots(list(slots), list(slots.values())))


class _Backups(list[int]):
    """The number of slots in each."""


class Backup(Move, frozen=True):
    slots: list[int]

    def play(self, session: Session) -> None:
        backups = session.memory(_Backups)
        session.call(op.Backup([real_slot(session.config, number) for number in self.slots]), f"b{len(backups)}")
        backups.append(len(self.slots))


class Restore(Move, frozen=True):
    """Loads a backup, counted from the latest, into a falling run of slots."""

    age: int
    first_slot: int

    def play(self, session: Session) -> None:
        if backups := session.memory(_Backups):
            number = (-1 - self.age) % len(backups)
            slots = [real_slot(session.config, self.first_slot - at) for at in range(backups[number])]
            if len(set(slots)) == len(slots):
                session.call(op.Restore(f"b{number}", slots))


class Inspect(Move, frozen=True):
    """Asks for the sizes, and reads the first and last pages by their addresses."""

    def play(self, session: Session) -> None:
        session.call(queries.SizeBytes())
        session.call(queries.BufferInfos())
        for page in (1, session.config.size // session.config.page_size):
            session.call(queries.ReadPage(page))
