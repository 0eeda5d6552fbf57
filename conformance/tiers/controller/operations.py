"""The calls on a controller, as a trace has them. A step names a *prefix*: some tokens, and their slots on one tier.

No step shows a slot, so a controller may take slots in any order, and may give them back after a refusal.
"""

import hashlib
import struct
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from msgspec import Meta
from torch import Tensor

from kvconform.conformance.tiers import rules
from kvconform.conformance.tiers.scripted import Disk
from kvconform.conformance.tiers.token_kv import Marks, device_fields
from kvconform.contract import Backend
from kvconform.contract.tiers.controller import Controller, ControllerConfig
from kvconform.contract.tiers.group import KV, Slots
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError
from kvconform.engine.values import Value

Tokens = Annotated[list[Annotated[int, Meta(ge=1, le=2**31 - 1)]], Meta(min_length=1)]


def digests(tokens: list[int], config: ControllerConfig) -> list[str]:
    """Names each page by a chained hash, as a tree does."""
    if len(tokens) % (page := config.page_size):
        raise BadInputError(f"{len(tokens)} tokens are not whole pages of {page}")
    chain = [b""]
    for at in range(0, len(tokens), page):
        chain.append(hashlib.sha256(chain[-1] + struct.pack(f"<{page}I", *tokens[at : at + page])).digest())
    return [digest.hex() for digest in chain[1:]]


def needs(num_tokens: int, config: ControllerConfig) -> dict[str, int]:
    """Counts the slots that a prefix needs in each pool that has its own. They are those of its last tokens."""
    return {
        entry.name: min((entry.trailing_pages or num_tokens) * entry.page_size, num_tokens)
        for entry in config.pool_entries()
        if entry.indices_from_pool == entry.name
    }


@dataclass
class Prefix:
    tokens: list[int]
    slots: dict[str, list[int]]
    on_device: bool

    def ids(self, pool: str) -> list[int]:
        return self.tokens[len(self.tokens) - len(self.slots[pool]) :]


class Harness:
    """A controller, with a store in the scenario's hands and the prefixes that the scenario holds."""

    def __init__(self, backend: Backend, config: ControllerConfig) -> None:
        self.disk, self.entries = Disk(), config.pool_entries()
        self.controller: Controller = backend.create(config, store=self.disk, model="marks")
        self.group = self.controller.host_pool_group
        self.fields: dict[str, Any] = {entry.indices_from_pool: {} for entry in self.entries}
        for entry in self.entries:
            self.fields[entry.indices_from_pool] |= device_fields(entry, self.group.device_pools[entry.device_name])
        self.marks = {name: Marks(fields) for name, fields in self.fields.items()}
        self.held: dict[str, Prefix] = {}

    def prefix(self, name: str, on_device: bool | None = None) -> Prefix:
        if name not in self.held or on_device not in (None, self.held[name].on_device):
            raise BadInputError(f"{name!r} names no prefix that is held, or one that is on the other tier")
        return self.held[name]

    def keep(self, context: Context, tokens: list[int], slots: Slots | None, on_device: bool) -> bool:
        """Gives the step's name to a new prefix, unless there was no room for one."""
        if context.name is None or context.name in self.held:
            raise BadInputError("this step needs a name that no other prefix has")
        if slots is not None:
            self.held[context.name] = Prefix(tokens, {name: each.tolist() for name, each in slots.items()}, on_device)
        return slots is not None

    def take(self, lengths: dict[str, int], on_device: bool) -> Slots | None:
        owners: Any = self.controller.allocators if on_device else {name: self.group.get_pool(name) for name in lengths}
        if any(owners[name].available_size() < length for name, length in lengths.items()):
            return None
        return {name: owners[name].alloc(length) for name, length in lengths.items()}

    def free_on_host(self, slots: dict[str, list[int]]) -> None:
        """It first overwrites the pages in every pool, so that nothing can read back by luck."""
        for entry in self.entries:
            pool = self.group.get_pool(entry.name)
            for first in slots.get(entry.indices_from_pool, [])[:: entry.page_size]:
                pool.set_from_flat_data_page(first, pool.get_dummy_flat_data_page())
        for name, indices in _on_host(slots).items():
            self.group.get_pool(name).free(indices)


def _on_host(slots: dict[str, list[int]]) -> dict[str, Tensor]:
    return {name: torch.tensor(each, dtype=torch.int64) for name, each in slots.items()}


def _on_device(slots: dict[str, list[int]], context: Context) -> dict[str, Tensor]:
    return {name: context.slots(f"slots of {name}", each) for name, each in slots.items()}


class Compute(Operation, frozen=True):
    """Takes device slots in every pool, writes each token's id to them, and says whether there was room.

    A window has the ids of the last tokens, and a state has the id of the last one.
    """

    op, rule, returns = "compute_prefix", rules.SIDES_ALL_OR_NOTHING, True
    tokens: Tokens

    def run(self, subject: Harness, context: Context) -> Value:
        digests(self.tokens, context.config)
        slots = subject.take(needs(len(self.tokens), context.config), on_device=True)
        if has_room := subject.keep(context, self.tokens, slots, on_device=True):
            prefix = subject.prefix(context.name or "")
            for name, marks in subject.marks.items():
                marks.write(prefix.slots[name], marks.of(prefix.ids(name)))
        return has_room


class _Move(Operation, frozen=True):
    """It says whether there was room. The pools in `without` stay behind."""

    rule, returns = rules.SIDES_ALL_OR_NOTHING, True
    prefix: str
    without: list[str] = []  # noqa: RUF012

    def slots(self, prefix: Prefix) -> dict[str, list[int]]:
        return {name: slots for name, slots in prefix.slots.items() if name not in self.without}


class Write(_Move, frozen=True):
    op = "write_prefix"

    def run(self, subject: Harness, context: Context) -> Value:
        prefix = subject.prefix(self.prefix, on_device=True)
        slots = subject.controller.write(_on_device(self.slots(prefix), context))
        return subject.keep(context, prefix.tokens, slots, on_device=False)


class Load(_Move, frozen=True):
    op = "load_prefix"

    def run(self, subject: Harness, context: Context) -> Value:
        prefix = subject.prefix(self.prefix, on_device=False)
        slots = subject.controller.load(_on_host(self.slots(prefix)))
        return subject.keep(context, prefix.tokens, slots, on_device=True)


class Read(Operation, frozen=True):
    """Gives the ids in each pool's slots, or null where the bytes of the pool and its sidecars are not all one id's."""

    op, rule, returns = "read_prefix", rules.SIDES_TRAVEL, True
    prefix: str

    def run(self, subject: Harness, context: Context) -> Value:
        slots = subject.prefix(self.prefix, on_device=True).slots
        return {name: marks.ids(marks.read_all(slots[name])) for name, marks in subject.marks.items() if name in slots}


class Free(Operation, frozen=True):
    """Overwrites a prefix in every pool, and frees its slots."""

    op, rule = "free_prefix", rules.SIDES_ALL_OR_NOTHING
    prefix: str

    def run(self, subject: Harness, context: Context) -> None:
        prefix = subject.prefix(self.prefix)
        del subject.held[self.prefix]
        if not prefix.on_device:
            return subject.free_on_host(prefix.slots)
        for name, slots in prefix.slots.items():
            subject.marks[name].write(slots, subject.marks[name].of([-1] * len(slots)))
            subject.controller.allocators[name].free(torch.tensor(slots, dtype=torch.int64, device=context.device))
        return None


class Store(Operation, frozen=True):
    op, rule = "write_storage", rules.SIDES_STORED
    prefix: str

    def run(self, subject: Harness, context: Context) -> None:
        prefix = subject.prefix(self.prefix, on_device=False)
        subject.controller.write_storage(_on_host(prefix.slots), digests(prefix.tokens, context.config))


class LookUp(Operation, frozen=True):
    op, rule, returns = "batch_exists", rules.SIDES_HIT, True
    tokens: Tokens

    def run(self, subject: Harness, context: Context) -> Value:
        return subject.controller.batch_exists(digests(self.tokens, context.config))


class Fetch(Operation, frozen=True):
    """Reads the tokens into new host slots, keeps the usable pages and counts them. With no room it gives null."""

    op, rule, returns = "read_storage", rules.SIDES_HIT, True
    tokens: Tokens

    def run(self, subject: Harness, context: Context) -> Value:
        config, keys = context.config, digests(self.tokens, context.config)
        if (taken := subject.take(needs(len(self.tokens), config), on_device=False)) is None:
            return None
        slots = {name: each.tolist() for name, each in taken.items()}
        pages = subject.controller.read_storage(_on_host(slots), keys)
        kept = needs(length := pages * config.page_size, config)
        subject.free_on_host({name: each[kept[name] :] for name, each in slots.items()})
        usable = _on_host({name: each[: kept[name]] for name, each in slots.items()})
        subject.keep(context, self.tokens[:length], usable if pages else None, on_device=False)
        return pages


class Drop(Operation, frozen=True):
    """The store loses one pool's part of the last page of these tokens. With `torn`, it serves the first half."""

    op, rule = "storage_drop", rules.SIDES_STORED
    tokens: Tokens
    pool: str = KV
    torn: bool = False

    def run(self, subject: Harness, context: Context) -> None:
        subject.disk.drop(digests(self.tokens, context.config)[-1], self.torn, self.pool)


class ClearStorage(Operation, frozen=True):
    op, rule = "storage_clear", rules.SIDES_STORED

    def run(self, subject: Harness, context: Context) -> None:
        subject.disk.pages.clear()


class Misuse(Operation, frozen=True):
    """A call with its slots and keys written out, for the illegal ones. No prefix keeps what it gives."""

    op, rule = "call_with_slots", rules.SIDES_ALL_OR_NOTHING
    method: Literal["write", "load", "write_storage", "read_storage"]
    slots: dict[str, list[Int]]
    keys: list[str] = []  # noqa: RUF012

    def run(self, subject: Harness, context: Context) -> None:
        slots = _on_device(self.slots, context) if self.method == "write" else _on_host(self.slots)
        getattr(subject.controller, self.method)(slots, *[self.keys] * self.method.endswith("storage"))


ALL: list[type[Operation]] = [Compute, Write, Load, Read, Free, Store, LookUp, Fetch, Drop, ClearStorage, Misuse]
