"""The calls that only the HiSparse allocators have."""

from typing import Any

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators import rules
from kvconform.contract.allocators.hisparse import HiSparseAllocator, HiSparseDsv4Config
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.values import Indices, Value


def ratio_of(config: Any) -> int:
    return 4 if isinstance(config, HiSparseDsv4Config) else 1


def keys_of(slots: list[int], ratio: int) -> list[int]:
    """Their compressed indices."""
    return [slot // ratio for slot in slots if (slot + 1) % ratio == 0]


class AllocLogicalOnly(op.AllocExtend, frozen=True):
    op, rule = "alloc_logical_only", rules.HISPARSE_LOGICAL_ONLY


class AllocBuffer(Operation, frozen=True):
    op, rule, returns = "alloc_device_buffer", rules.HISPARSE_BUFFER, True
    indices: list[Int]
    need_size: Int

    def run(self, subject: HiSparseAllocator, context: Context) -> Value:
        buffer = subject.alloc_device_buffer(context.slots("indices", self.indices), self.need_size)
        return Indices(buffer, "buffer place {}".format, context.config.page_size // ratio_of(context.config))


class FreeBuffer(op.OnSlots, frozen=True):
    op, rule = "free_hisparse_indices", rules.HISPARSE_FREE_DEVICE


class FreeHiSparse(op.OnSlots, frozen=True):
    op, rule = "free_hisparse", rules.HISPARSE_FREE_DEVICE


class FreeCompressed(op.OnSlots, frozen=True):
    op, rule = "free_compressed", rules.HISPARSE_FREE_DEVICE


class LastCompressed(Operation, frozen=True):
    op, rule, returns = "get_last_loc_compressed", rules.HISPARSE_LAST_LOC, True
    indices: list[Int]

    def run(self, subject: HiSparseAllocator, context: Context) -> Value:
        # The result may be the input itself, which the engine overwrites after the call.
        result = getattr(subject, self.op)(context.slots("indices", self.indices)).clone()
        return Indices(result, lambda at: f"element {at} (slot {self.indices[at]})")


class LastOnDevice(LastCompressed, frozen=True):
    op = "get_last_loc_hisparse_device"


DSA: list[type[Operation]] = [*op.EXTENDING, AllocLogicalOnly, AllocBuffer]
DSA += [FreeBuffer, FreeHiSparse, LastCompressed, LastOnDevice]
DSV4: list[type[Operation]] = [*DSA, *op.WINDOW, FreeCompressed]
