"""The calls on the hybrid table, as a trace has them."""

from types import SimpleNamespace
from typing import Any

from kvconform.conformance.allocators import operations as slots
from kvconform.conformance.allocators.mamba import ReserveBegin, ReserveEnd
from kvconform.conformance.pools import rules
from kvconform.conformance.pools.req_to_token import operations as table
from kvconform.contract.pools.hybrid_table import HybridReqToTokenPool, MambaState
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.values import Data, Indices, Value


class MambaAlloc(slots.Alloc, frozen=True):
    op = "mamba_alloc"

    def run(self, subject: Any, context: Context) -> Value:
        result = subject.mamba_allocator.alloc(self.need_size)
        return None if result is None else Indices(result, declared_width=True)


class MambaFree(slots.Free, frozen=True):
    op = "mamba_free"

    def run(self, subject: HybridReqToTokenPool, context: Context) -> None:
        subject.mamba_allocator.free(context.slots("indices", self.indices))


class NewRequest(table.NewRequest, frozen=True):
    def run(self, subject: Any, context: Context) -> None:
        context.keep(SimpleNamespace(kv=_RequestKv()))


class _RequestKv:
    req_pool_idx = mamba_pool_idx = mamba_ping_pong_track_buffer = None
    mamba_next_track_idx = mamba_last_track_idx = None
    mamba_needs_clear = False

    @property
    def holds_kv(self) -> bool:
        return self.req_pool_idx is not None

    @property
    def holds_mamba(self) -> bool:
        return self.mamba_pool_idx is not None


class Admit(table.Alloc, frozen=True):
    rule = rules.MAMBA_ADMIT


class ReadRequest(Operation, frozen=True):
    op, rule, returns = "read_req", rules.MAMBA_REQUEST, True
    req: str

    def run(self, subject: HybridReqToTokenPool, context: Context) -> Value:
        kv = context.named(self.req).kv
        slot, tracks = kv.mamba_pool_idx, kv.mamba_ping_pong_track_buffer
        return {
            "row": kv.req_pool_idx,
            "mamba_slot": None if slot is None else slot.tolist(),
            "needs_clear": kv.mamba_needs_clear,
            "tracks": None if tracks is None else tracks.tolist(),
            "next_track": kv.mamba_next_track_idx,
            "last_track": kv.mamba_last_track_idx,
        }


class FreeStates(Operation, frozen=True):
    op, rule = "free_mamba_cache", rules.MAMBA_RELEASE
    req: str
    keep: Int | None = None

    def run(self, subject: HybridReqToTokenPool, context: Context) -> None:
        subject.free_mamba_cache(context.named(self.req), self.keep)


class SetTrack(Operation, frozen=True):
    op, rule = "set_mamba_ping_pong_slot", rules.MAMBA_TRACKING
    req: str
    place: Int
    slot: Int

    def run(self, subject: HybridReqToTokenPool, context: Context) -> None:
        value = -1 if self.slot == -1 else context.integers("slot", [self.slot])[0]
        subject.set_mamba_ping_pong_slot(context.named(self.req), self.place, value)


class Donate(Operation, frozen=True):
    op, rule, returns = "donate_mamba_ping_pong_slot", rules.MAMBA_TRACKING, True
    req: str
    slot: Int

    def run(self, subject: HybridReqToTokenPool, context: Context) -> Value:
        donated = subject.donate_mamba_ping_pong_slot(context.named(self.req), context.integers("slot", [self.slot]))
        return Indices(donated, declared_width=True)


class SlotsOfRows(Operation, frozen=True):
    op, rule, returns = "get_mamba_indices", rules.MAMBA_MAPS, True
    rows: list[Int]

    def run(self, subject: HybridReqToTokenPool, context: Context) -> Value:
        slots_of_rows = subject.get_mamba_indices(context.integers("rows", self.rows))
        return Indices(subject.translate_mamba_indices(slots_of_rows))


class ClearStates(Operation, frozen=True):
    op, rule = "clear_slots", rules.MAMBA_STATES
    indices: list[Int]

    def run(self, subject: HybridReqToTokenPool, context: Context) -> None:
        subject.mamba_pool.clear_slots(context.slots("indices", self.indices))


class CopyStates(Operation, frozen=True):
    op, rule = "copy_from", rules.MAMBA_STATES
    src: list[Int]
    dst: list[Int]

    def run(self, subject: HybridReqToTokenPool, context: Context) -> None:
        subject.mamba_pool.copy_from(context.slots("src", self.src), context.slots("dst", self.dst))


class CopyThroughHost(CopyStates, frozen=True):
    """`get_cpu_copy`, then `load_cpu_copy`. The slots may overlap."""

    op = "copy_through_host"

    def run(self, subject: HybridReqToTokenPool, context: Context) -> None:
        snapshot = subject.mamba_pool.get_cpu_copy(context.slots("src", self.src))
        subject.mamba_pool.load_cpu_copy(snapshot, context.slots("dst", self.dst))


class ReadLayer(Operation, frozen=True):
    op, rule, returns = "mamba2_layer_cache", rules.MAMBA_LAYER, True
    layer_id: Int

    def run(self, subject: HybridReqToTokenPool, context: Context) -> Value:
        waits: list[int] = []
        subject.register_layer_transfer_counter(SimpleNamespace(wait_until=waits.append))
        subject.mamba2_layer_cache(self.layer_id)
        subject.register_layer_transfer_counter(None)
        layer = subject.mamba2_layer_cache(self.layer_id)
        return {"waits": waits, **{name: Data(part.to("cpu", copy=True)) for name, part in named(layer).items()}}


def named(state: MambaState) -> dict[str, Any]:
    """Each tensor under the name of its observation."""
    return {**{f"conv{number}": conv for number, conv in enumerate(state.conv)}, "temporal": state.temporal}


TABLE: list[type[Operation]] = [each for each in table.ALL if each not in (table.NewRequest, table.Alloc)]
TABLE += [NewRequest, Admit, ReadRequest, FreeStates, SetTrack, Donate, SlotsOfRows]
TABLE += [MambaAlloc, MambaFree, ReserveBegin, ReserveEnd, ClearStates, CopyStates, CopyThroughHost, ReadLayer]
