"""The calls on a hybrid pool, as a trace has them."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor

from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools import queries
from kvconform.conformance.pools.fields import Field, Fields, ListBuffers
from kvconform.conformance.pools.hybrid_linear import rules
from kvconform.conformance.pools.hybrid_table.operations import named
from kvconform.contract.pools.hybrid_linear import HybridLinearConfig, HybridLinearPool
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError
from kvconform.engine.tensors import MAX_TENSOR_BYTES, TensorRecord
from kvconform.engine.values import Value


def kv_fields(pool: HybridLinearPool, config: HybridLinearConfig) -> Fields:
    """MHA has K and V. MLA has the two parts of its rows, whether or not they lie in one buffer."""
    ids, rank = config.full_attention_layer_ids, config.kv_lora_rank
    keys, values = ([get(layer_id) for layer_id in ids] for get in (pool.get_key_buffer, pool.get_value_buffer))
    if not config.use_mla:
        views = {"k": keys, "v": values}
    elif keys[0].shape[-1] == rank:
        views = {"nope": keys, "rope": values}
    else:
        views = {"nope": [each[..., :rank] for each in keys], "rope": [each[..., rank:] for each in keys]}
    return {name: Field(layers, ids, config.page_size) for name, layers in views.items()}


def state_fields(pool: HybridLinearPool, config: HybridLinearConfig) -> Fields:
    """A state is a slot with one head. No call may write slot 0, so it is compared as any other."""
    return {
        name: Field(list(tensor.flatten(2).unsqueeze(2)), config.mamba_layer_ids, 1, padded=False)
        for name, tensor in named(pool.mamba_pool.mamba_cache).items()
        if tensor.numel()
    }


class SetKv(Operation, frozen=True):
    """MLA has whole rows in `cache_k`, and needs no more."""

    op, rule, target_fields = "set_kv_buffer", rules.LAYERS, ("loc",)
    layer_id: Int
    loc: list[Int]
    cache_k: TensorRecord
    cache_v: TensorRecord | None = None
    k_scale: float | None = None
    v_scale: float | None = None

    def run(self, subject: HybridLinearPool, context: Context) -> None:
        if self.cache_v is None and not context.config.use_mla:
            raise BadInputError("an MHA write needs cache_v")
        k, v = context.data("cache_k", self.cache_k), self.cache_v and context.data("cache_v", self.cache_v)
        layer, loc = SimpleNamespace(layer_id=self.layer_id), context.slots("loc", self.loc)
        subject.set_kv_buffer(layer, loc, k, v, self.k_scale, self.v_scale)


class SetParts(pool_op.SetParts, frozen=True):
    rule = rules.LAYERS


class GetParts(pool_op.GetParts, frozen=True):
    def run(self, subject: Any, context: Context) -> Value:
        return super().run(subject, _of_the_inner_pool(context))


class Read(pool_op.Read, frozen=True):
    def run(self, subject: Any, context: Context) -> Value:
        return self.rows(subject, context.config.full())


class MoveSlots(pool_op.MoveSlots, frozen=True):
    def run(self, subject: Any, context: Context) -> None:
        super().run(subject, _of_the_inner_pool(context))


def state_slots(slots: int | list[int] | None) -> list[int]:
    return [slots] if isinstance(slots, int) else slots or []


def _states(slots: int | list[int] | None, context: Context) -> dict[str, Tensor]:
    if slots is None:
        return {}
    tensor = context.integers("mamba_indices", state_slots(slots))
    return {"mamba_indices": tensor[0] if isinstance(slots, int) else tensor}


class Backup(Operation, frozen=True):
    """A bare number in `mamba_indices` goes in as a tensor of no dimensions, which is how a request has it."""

    op, rule = "get_cpu_copy", rules.BACKUP
    indices: list[Int]
    mamba_indices: Int | list[Int] | None = None

    def run(self, subject: HybridLinearPool, context: Context) -> None:
        full, states = context.config.full(), named(subject.mamba_pool.mamba_cache).values()
        pool_op.check_size(full, full.layer_num, self.indices)
        if len(state_slots(self.mamba_indices)) * sum(each[:, 0].nbytes for each in states) > MAX_TENSOR_BYTES:
            raise BadInputError(f"the copy of the states is past the limit of {MAX_TENSOR_BYTES} bytes")
        indices = context.slots("indices", self.indices)
        context.keep(subject.get_cpu_copy(indices, **_states(self.mamba_indices, context)))


class Restore(Operation, frozen=True):
    op, rule, target_fields = "load_cpu_copy", rules.BACKUP, ("indices",)
    backup: str
    indices: list[Int]
    mamba_indices: Int | list[Int] | None = None

    def run(self, subject: HybridLinearPool, context: Context) -> None:
        indices = context.slots("indices", self.indices)
        subject.load_cpu_copy(context.named(self.backup), indices, **_states(self.mamba_indices, context))


class BufferInfos(queries.BufferInfos, frozen=True):
    def run(self, subject: Any, context: Context) -> Value:
        return super().run(_by_number(subject, context.config), _of_the_inner_pool(context))


class ReadPage(queries.ReadPage, frozen=True):
    def run(self, subject: Any, context: Context) -> Value:
        return super().run(_by_number(subject, context.config), _of_the_inner_pool(context))


class StateInfos(ListBuffers, frozen=True):
    op, rule = "get_state_buf_infos", rules.STATE_INFOS

    def fields(self, subject: Any, config: Any) -> Fields:
        return state_fields(subject, config)


class LayerWaits(queries.LayerWaits, frozen=True):
    """It asks the three getters of views."""

    rule = rules.LAYER_WAIT


class PartsWait(Operation, frozen=True):
    """Calls `get_mla_kv_buffer` with a transfer counter in place, and gives the layers that it waited for."""

    op, rule, returns = "layer_waits_of_parts", rules.LAYER_WAIT, True
    layer_id: Int

    def run(self, subject: HybridLinearPool, context: Context) -> Value:
        waits: set[int] = set()
        subject.register_layer_transfer_counter(SimpleNamespace(wait_until=waits.add))
        try:
            subject.get_mla_kv_buffer(SimpleNamespace(layer_id=self.layer_id), context.slots("loc", [1]))
        finally:
            subject.register_layer_transfer_counter(None)
        return sorted(waits)


def _of_the_inner_pool(context: Context) -> Any:
    """The context for an operation of the plain pools, which reads its sizes from their config."""
    return SimpleNamespace(config=context.config.full(), slots=context.slots)


def _by_number(pool: HybridLinearPool, config: HybridLinearConfig) -> Any:
    """The pool as a transfer sees it, with its layers numbered from 0."""
    ids = config.full_attention_layer_ids
    return SimpleNamespace(
        get_key_buffer=lambda number: pool.get_key_buffer(ids[number]),
        get_value_buffer=lambda number: pool.get_value_buffer(ids[number]),
        get_contiguous_buf_infos=pool.get_contiguous_buf_infos,
    )


ALL: list[type[Operation]] = [
    *(SetKv, SetParts, GetParts, Read, MoveSlots, Backup, Restore),
    *(BufferInfos, ReadPage, StateInfos, queries.SizeBytes, LayerWaits, PartsWait),
]
