"""The calls on all ranks, as a trace has them. A trace has slots, even where a method takes a rank's rows."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools.dcp import rules
from kvconform.conformance.pools.host import operations as host_op
from kvconform.conformance.pools.packed import operations as packed_op
from kvconform.contract import IllegalCallError
from kvconform.contract.pools.dcp import share_of
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError
from kvconform.engine.tensors import TensorRecord
from kvconform.engine.values import Data, Indices, Value

Ranks = list[Any]
"""The subject of a case: one pool for each rank."""


def name_of(rank: int) -> str:
    return f"rank {rank}"


def share(config: Any, rank: int, slots: list[int]) -> tuple[list[int], list[int]]:
    """Gives the places in `slots` of those that this rank holds, and their rows. No rank holds slot -1."""
    span = share_of(config).span
    places = [at for at, slot in enumerate(slots) if slot >= 0 and slot % span == rank % span]
    return places, [slots[at] // span for at in places]


def _on_each(ranks: Ranks, call: Callable[[int, Any], Value]) -> dict[str, Value]:
    """A refusal by one rank does not spare the others the call. So one that takes an illegal call shows."""
    results, refusals = {}, []
    for rank, pool in enumerate(ranks):
        try:
            results[name_of(rank)] = call(rank, pool)
        except IllegalCallError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]
    return results


class _Lookup(Operation, frozen=True):
    rule, returns = rules.OWNER, True
    indices: list[Int]

    def run(self, subject: Ranks, context: Context) -> Value:
        slots = context.slots("indices", self.indices)
        # With one rank, the result may be the input itself, which the engine overwrites after the call.
        return _on_each(subject, lambda _, pool: Indices(getattr(pool, self.op)(slots).clone()))


class OwnRows(_Lookup, frozen=True):
    op = "filter_dcp_local_kv_indices"


class WriteRows(_Lookup, frozen=True):
    op, target_fields = "owned_write_rows", ("indices",)


class Lens(Operation, frozen=True):
    op, rule, returns = "get_dcp_lens", rules.LENS, True
    lens: list[Int]
    start: list[Int] | None = None

    def run(self, subject: Ranks, context: Context) -> Value:
        lens, start = context.slots("lens", self.lens), None
        if self.start is not None:
            start = context.slots("start", self.start)
        return _on_each(subject, lambda _, pool: Indices(pool.get_dcp_lens(lens, start).clone(), "request {}".format))


class SetKv(Operation, frozen=True):
    """As SGLang's attention does, it passes each rank `loc // dcp_size` and a mask of that rank's slots."""

    op, rule, target_fields = "set_kv_buffer", rules.STORE, ("loc",)
    layer_id: Int
    loc: list[Int]
    cache_k: TensorRecord
    cache_v: TensorRecord
    k_scale: float | None = None
    v_scale: float | None = None

    def run(self, subject: Ranks, context: Context) -> None:
        span, layer = context.config.dcp_size, SimpleNamespace(layer_id=self.layer_id)
        rows = context.slots("loc", [slot // span for slot in self.loc])

        def store(rank: int, pool: Any) -> None:
            owned = torch.tensor([slot % span == rank for slot in self.loc], dtype=torch.uint8)
            given = {"dcp_kv_mask": TensorRecord.of(owned), "cache_k": self.cache_k, "cache_v": self.cache_v}
            mask, k, v = (context.data(f"{name} of {name_of(rank)}", record) for name, record in given.items())
            pool.set_kv_buffer(layer, rows, k, v, self.k_scale, self.v_scale, dcp_kv_mask=mask.view(torch.bool))

        _on_each(subject, store)


class SetParts(pool_op.SetParts, frozen=True):
    rule = rules.STORE

    def run(self, subject: Any, context: Context) -> None:
        layer, loc = SimpleNamespace(layer_id=self.layer_id), context.slots("loc", self.loc)
        rows = context.data("cache_k_nope", self.cache_k_nope), context.data("cache_k_rope", self.cache_k_rope)
        _on_each(subject, lambda _, pool: pool.set_mla_kv_buffer(layer, loc, *rows))


class SetIndex(packed_op.SetIndex, frozen=True):
    rule = rules.INDEX

    def run(self, subject: Ranks, context: Context) -> None:
        loc = context.slots("loc", self.loc)
        rows = context.data("index_k", self.index_k), context.data("index_k_scale", self.index_k_scale)
        _on_each(subject, lambda _, pool: pool.set_index_k_scale_buffer(self.layer_id, loc, *rows))


class GetParts(Operation, frozen=True):
    """Each rank is passed the rows of its own slots."""

    op, rule, returns = "get_mla_kv_buffer", rules.READ, True
    layer_id: Int
    loc: list[Int]

    def run(self, subject: Ranks, context: Context) -> Value:
        pool_op.check_size(context.config, len(subject), self.loc)

        def read(rank: int, pool: Any) -> Value:
            places, rows = share(context.config, rank, self.loc)
            loc = context.slots(f"loc of {name_of(rank)}", rows)
            nope, rope = pool.get_mla_kv_buffer(SimpleNamespace(layer_id=self.layer_id), loc)
            slots = [self.loc[at] for at in places]
            return {"nope": pool_op.rows_of(slots, nope), "rope": pool_op.rows_of(slots, rope)}

        return _on_each(subject, read)


def _check_copy(config: Any, slots: list[int]) -> None:
    pool_op.check_size(config, config.layer_num * config.dcp_size, slots)


class MoveSlots(pool_op.MoveSlots, frozen=True):
    rule = rules.MOVE

    def run(self, subject: Any, context: Context) -> None:
        _check_copy(context.config, self.src_loc)
        slots = context.slots("tgt_loc", self.tgt_loc), context.slots("src_loc", self.src_loc)
        _on_each(subject, lambda _, pool: pool.move_kv_cache(*slots))


class Backup(pool_op.Backup, frozen=True):
    rule = rules.BACKUP

    def run(self, subject: Any, context: Context) -> None:
        _check_copy(context.config, self.indices)
        slots = context.slots("indices", self.indices)
        context.keep(_on_each(subject, lambda _, pool: pool.get_cpu_copy(slots)))


class Restore(Operation, frozen=True):
    op, rule = "load_cpu_copy", rules.BACKUP
    backup: str
    indices: list[Int]

    def run(self, subject: Any, context: Context) -> None:
        saved, slots = context.named(self.backup), context.slots("indices", self.indices)
        _on_each(subject, lambda rank, pool: pool.load_cpu_copy(saved[name_of(rank)], slots))


class _OnEachHost(Operation, frozen=True):
    """A plain host pool's operation, made on every rank."""

    def run(self, subject: Ranks, context: Context) -> Value:
        results = _on_each(subject, lambda _, pool: self.plain().run(pool, context))
        return results if self.returns else None

    def plain(self) -> Operation:
        raise NotImplementedError


class Alloc(_OnEachHost, frozen=True):
    op, rule, returns = "alloc", rules.HOST_SLOTS, True
    need_size: Int

    def plain(self) -> Operation:
        return host_op.Alloc(self.need_size)


class Free(_OnEachHost, frozen=True):
    op, rule, returns = "free", rules.HOST_SLOTS, True
    indices: list[Int]

    def plain(self) -> Operation:
        return host_op.Free(self.indices)


class Clear(_OnEachHost, frozen=True):
    op, rule = "clear", rules.HOST_SLOTS

    def plain(self) -> Operation:
        return host_op.Clear()


class ToHost(_OnEachHost, frozen=True):
    op, rule = "backup_from_device_all_layer", rules.HOST_TRANSFER
    host_indices: list[Int]
    device_indices: list[Int]

    def plain(self) -> Operation:
        return host_op.Backup(self.host_indices, self.device_indices)


class ToDevice(_OnEachHost, frozen=True):
    op, rule = "load_to_device_per_layer", rules.HOST_TRANSFER
    host_indices: list[Int]
    device_indices: list[Int]
    layer_id: Int

    def plain(self) -> Operation:
        return host_op.Load(self.host_indices, self.device_indices, self.layer_id)


class GetPage(Operation, frozen=True):
    op, rule, returns = "get_data_page", rules.HOST_PAGE, True
    index: Int

    def run(self, subject: Ranks, context: Context) -> Value:
        return _on_each(subject, lambda _, pool: Data(pool.get_data_page(self.index).clone()))


class SetPage(Operation, frozen=True):
    """`data_pages` has one flat page for each rank."""

    op, rule = "set_from_flat_data_page", rules.HOST_PAGE
    index: Int
    data_pages: list[TensorRecord]

    def run(self, subject: Ranks, context: Context) -> None:
        if len(self.data_pages) != len(subject):
            raise BadInputError(f"there are {len(self.data_pages)} pages for {len(subject)} ranks")
        pages: list[Tensor] = [
            context.data(f"data_page of {name_of(rank)}", page).cpu() for rank, page in enumerate(self.data_pages)
        ]
        _on_each(subject, lambda rank, pool: pool.set_from_flat_data_page(self.index, pages[rank]))


_COMMON: list[type[Operation]] = [OwnRows, Lens, MoveSlots, Backup, Restore]
MHA: list[type[Operation]] = [*_COMMON, SetKv]
MLA: list[type[Operation]] = [*_COMMON, WriteRows, SetParts, GetParts]
DSA: list[type[Operation]] = [*MLA, SetIndex]
HOST: list[type[Operation]] = [Alloc, Free, Clear, ToHost, ToDevice, GetPage, SetPage]
