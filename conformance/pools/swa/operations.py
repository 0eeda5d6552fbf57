"""The calls on an SWA pool, as a trace has them."""

from types import SimpleNamespace
from typing import Any

from kvconform.conformance.pools import mapping, queries, rules
from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools.fields import Field, Fields, ListBuffers
from kvconform.contract.pools.swa import SwaPool, SwaPoolConfig, WriteLoc
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.tensors import TensorRecord
from kvconform.engine.values import Value


def fields(pool: SwaPool, config: SwaPoolConfig) -> Fields:
    sides = {"full": config.full_attention_layer_ids, "swa": config.swa_attention_layer_ids}
    return {
        f"{side}_{name}": Field([get(layer_id) for layer_id in ids], ids, config.page_size)
        for side, ids in sides.items()
        for name, get in (("k", pool.get_key_buffer), ("v", pool.get_value_buffer))
    }


class SetKv(Operation, frozen=True):
    """`loc` has slots of the layer's own pool. With `swa_loc`, it has full slots, and the two go in as a pair."""

    op, rule, target_fields = "set_kv_buffer", rules.SWA_POOL_STORE, ("loc", "swa_loc")
    layer_id: Int
    loc: list[Int]
    cache_k: TensorRecord
    cache_v: TensorRecord
    k_scale: float | None = None
    v_scale: float | None = None
    swa_loc: list[Int] | None = None

    def run(self, subject: SwaPool, context: Context) -> None:
        loc = context.slots("loc", self.loc)
        where = loc if self.swa_loc is None else WriteLoc(loc, context.slots("swa_loc", self.swa_loc))
        k, v = context.data("cache_k", self.cache_k), context.data("cache_v", self.cache_v)
        subject.set_kv_buffer(SimpleNamespace(layer_id=self.layer_id), where, k, v, self.k_scale, self.v_scale)


class Read(pool_op.Read, frozen=True):
    def run(self, subject: Any, context: Context) -> Value:
        config = context.config
        return self.rows(subject, config.parts()[self.layer_id in config.swa_attention_layer_ids])


class Translate(mapping.Translate, frozen=True):
    op = "translate_loc_from_full_to_swa"


class MoveSlots(pool_op.MoveSlots, frozen=True):
    rule = rules.SWA_POOL_MOVE


class Restore(pool_op.Restore, frozen=True):
    rule = rules.SWA_POOL_BACKUP


class FullInfos(ListBuffers, frozen=True):
    op = "get_contiguous_buf_infos"

    def fields(self, subject: Any, config: Any) -> Fields:
        return fields(subject, config)


class WindowInfos(FullInfos, frozen=True):
    op = "get_state_buf_infos"


ALL: list[type[Operation]] = [
    *(SetKv, Read, MoveSlots, pool_op.Backup, Restore, mapping.Register, mapping.SetEntries, Translate),
    *(FullInfos, WindowInfos, queries.SizeBytes, queries.LayerWaits),
]
