"""What holds for any correct set of ranks: each token lies on its owner, and no other row of any rank changes."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any

import torch
from torch import Tensor

from kvconform.conformance.pools.dcp import operations as op
from kvconform.conformance.pools.dcp import rules
from kvconform.conformance.pools.expectation import ALL_LAYERS, Expectation, Rows, one_layer
from kvconform.conformance.pools.fields import Content
from kvconform.conformance.pools.host import layout as host_layout
from kvconform.contract import MhaConfig
from kvconform.contract.pools.dcp import DcpDsaConfig, share_of
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import expect
from kvconform.engine.tensors import TensorRecord, bits
from kvconform.engine.values import Value

_INDEX = ("index_k", "index_scale")


def field_name(name: str, rank: int) -> str:
    return f"{name}_of_rank_{rank}"


class _Rank:
    """One rank's part of what a step must do. It takes slots, and notes which rows it has been told to write."""

    def __init__(self, config: Any, rank: int, due: Expectation) -> None:
        self.rank, self._config, self._due = rank, config, due
        self.targets: dict[str, set[int]] = {}

    def share(self, name: str, slots: list[int]) -> tuple[list[int], list[int]]:
        """Every rank holds every index key."""
        return (list(range(len(slots))), slots) if name in _INDEX else op.share(self._config, self.rank, slots)

    def read(self, name: str, slots: list[int], layers: slice = ALL_LAYERS) -> Rows:
        return self._due.read(field_name(name, self.rank), self.share(name, slots)[1], layers)

    def write(self, name: str, slots: list[int], own: Rows, layers: slice = ALL_LAYERS) -> None:
        """`own` has a row for each of these slots that the rank holds."""
        rows = self.share(name, slots)[1]
        self.targets.setdefault(field_name(name, self.rank), set()).update(rows)
        self._due.write(field_name(name, self.rank), rows, own, layers)

    def store(self, name: str, slots: list[int], given: Rows, layer_id: int) -> None:
        own = given.take((ALL_LAYERS, self.share(name, slots)[0]))
        self.write(name, slots, own, one_layer(layer_id - self._config.start_layer))


class _Invariants(ABC):
    def __init__(self, config: Any) -> None:
        self._config = config

    @abstractmethod
    def predict(self, operation: Operation, name: str | None, result: Value, rank: _Rank) -> None:
        """Writes to `rank` what the operation must change there, and checks that rank's result."""

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        due, targets = Expectation(before, after), dict[str, set[int]]()
        for number in range(self._config.dcp_size):
            rank = _Rank(self._config, number, due)
            self.predict(operation, name, result and result[op.name_of(number)], rank)
            targets |= rank.targets
        for field, old in before.items():
            if isinstance(old, Content):
                differs = (bits(old.tensor) != bits(after[field].tensor)).transpose(0, 1).flatten(1).any(dim=1)
                changed = set((differs.nonzero()[:, 0] + old.first_slot).tolist())
                strays = sorted(changed - targets.get(field, set()))
                expect(rules.NOT_OWNED, f"rows of {field} that changed, and are not those of its targets", [], strays)
        due.settle(rules.HELD_ONCE)


class DeviceInvariants(_Invariants):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._names = ["k", "v"] if isinstance(config, MhaConfig) else ["latent", "rope"]
        self._names += _INDEX if isinstance(config, DcpDsaConfig) else ()
        self._backups: dict[tuple[str | None, int, str], Rows] = {}

    def predict(self, operation: Operation, name: str | None, result: Value, rank: _Rank) -> None:
        config = self._config
        match operation:
            case op.SetKv(layer_id, loc, k, v, k_scale, v_scale):
                rank.store("k", loc, Rows.cast(k, config.dtype, k_scale), layer_id)
                rank.store("v", loc, Rows.cast(v, config.dtype, v_scale), layer_id)
            case op.SetParts(layer_id, loc, nope, rope):
                rank.store("latent", loc, Rows.cast(nope, config.dtype), layer_id)
                rank.store("rope", loc, Rows.cast(rope, config.dtype), layer_id)
            case op.SetIndex(layer_id, loc, keys, scales):
                rank.store("index_k", loc, _as_bytes(keys, 128), layer_id)
                rank.store("index_scale", loc, _as_bytes(scales, 4), layer_id)
            case op.GetParts(layer_id, loc):
                for field, part in (("latent", "nope"), ("rope", "rope")):
                    held = rank.read(field, loc, one_layer(layer_id - config.start_layer))
                    held.check(rules.READ, f"result, {op.name_of(rank.rank)}, {part}", result[part])
            case op.MoveSlots(padded_targets, padded_sources):
                real = [at for at, target in enumerate(padded_targets) if target > 0]
                targets, sources = ([slots[at] for at in real] for slots in (padded_targets, padded_sources))
                for field in self._names:
                    rank.write(field, targets, rank.read(field, sources))
            case op.Backup(slots):
                for field in self._names:
                    self._backups[name, rank.rank, field] = rank.read(field, self._saved(field, slots))
            case op.Restore(backup, slots):
                for field in self._names:
                    rank.write(field, self._saved(field, slots), self._backups[backup, rank.rank, field])
            case op.OwnRows() | op.WriteRows() | op.Lens():
                due = self._numbers(operation, rank.rank)
                expect(operation.rule, f"result, {op.name_of(rank.rank)}", due, result.tensor.tolist())

    def _saved(self, field: str, slots: list[int]) -> list[int]:
        """A CPU copy has the index keys of whole pages."""
        size = self._config.page_size
        return [first + at for first in slots[::size] for at in range(size)] if field in _INDEX else slots

    def _numbers(self, operation: op.OwnRows | op.WriteRows | op.Lens, rank: int) -> list[int]:
        if isinstance(operation, op.Lens):
            span, starts = share_of(self._config).span, operation.start or [0] * len(operation.lens)
            # Each whole turn of the ranks gives this rank one token, and the positions after those may give one more.
            return [
                length // span + any((start + at) % span == rank % span for at in range(length % span))
                for start, length in zip(starts, operation.lens, strict=True)
            ]
        rows = dict(zip(*op.share(self._config, rank, operation.indices), strict=True))
        if isinstance(operation, op.OwnRows):
            return list(rows.values())
        return [rows.get(at, -1) if slot else -1 for at, slot in enumerate(operation.indices)]


def _as_bytes(record: TensorRecord, width: int) -> Rows:
    return Rows.exactly(record.tensor().flatten().view(torch.uint8).view(1, record.shape[0], 1, width))


class HostInvariants(_Invariants):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._num_slots = host_layout.num_slots(config) * config.dcp_size
        self._queue = deque(range(self._num_slots))
        self._taken: list[int] | None = None
        """The slots that the current step's `alloc` must give on every rank."""

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        match operation:
            case op.Alloc(count):
                self._taken = [self._queue.popleft() for _ in range(count)] if count <= len(self._queue) else None
            case op.Free(slots):
                self._queue.extend(slots)
            case op.Clear():
                self._queue = deque(range(self._num_slots))
        expect(rules.HOST_SLOTS, "available_size", [len(self._queue)] * self._config.dcp_size, after["available_size"])
        super().check(operation, name, result, before, after)

    def predict(self, operation: Operation, name: str | None, result: Value, rank: _Rank) -> None:
        where = f"result, {op.name_of(rank.rank)}"
        match operation:
            case op.Alloc():
                expect(rules.HOST_SLOTS, where, self._taken, result and result.tensor.tolist())
            case op.ToHost(host, device):
                for field in host_layout.names(self._config):
                    rank.write(f"host_{field}", host, rank.read(f"device_{field}", device))
            case op.ToDevice(host, device, number):
                for field in host_layout.names(self._config):
                    layer = one_layer(number)
                    rank.write(f"device_{field}", device, rank.read(f"host_{field}", host, layer), layer)
            case op.SetPage(index, pages):
                for field, rows in self._fields_of(pages[rank.rank].tensor()).items():
                    rank.write(field, self._widened_page(index), Rows.exactly(rows))
            case op.GetPage(index):
                for field, rows in self._fields_of(result.tensor).items():
                    same = torch.equal(rank.read(field, self._widened_page(index)).values, bits(rows))
                    expect(rules.HOST_PAGE, f"{where}: the page has the rows of {field}", True, same)

    def _widened_page(self, index: int) -> list[int]:
        return list(range(index, index + self._config.page_size * self._config.dcp_size))

    def _fields_of(self, page: Tensor) -> dict[str, Tensor]:
        """Cuts a flat page into its latent and its rope values, each `[layers, rows, 1, width]`."""
        config = self._config
        widths = [config.kv_lora_rank, config.qk_rope_head_dim]
        stored = [sum(each.values()) for each in host_layout.buffers(config).values()]
        pieces = torch.split(bits(page), [config.layer_num * config.page_size * width for width in stored])
        rows = [
            host_layout.from_stored(piece, config, width)[:, 0] for piece, width in zip(pieces, stored, strict=True)
        ]
        return dict(zip(("host_latent", "host_rope"), torch.split(torch.cat(rows, -1), widths, -1), strict=True))
