"""The calls that only the unified allocator has."""

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators import rules
from kvconform.contract.allocators.unified import UnifiedSwaAllocator
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.values import Value


class FreeSwa(op.FreeSwa, frozen=True):
    start_pos: Int | None = None

    def run(self, subject: UnifiedSwaAllocator, context: Context) -> None:
        subject.free_swa(context.slots("indices", self.indices), start_pos=self.start_pos)


class Flush(Operation, frozen=True):
    op, rule, returns = "flush_opportunistic", rules.UNIFIED_FLUSH, True

    def run(self, subject: UnifiedSwaAllocator, context: Context) -> Value:
        return subject.flush_opportunistic()


class Transfer(Operation, frozen=True):
    """`indices` are the kept slots."""

    op, rule = "transfer_swa_pages", rules.UNIFIED_TRANSFER
    indices: list[Int]
    incoming: list[Int]

    def run(self, subject: UnifiedSwaAllocator, context: Context) -> None:
        subject.transfer_swa_pages(context.slots("indices", self.indices), context.slots("incoming", self.incoming))


class TranslateFull(op.Translate, frozen=True):
    op, rule = "translate_kv_loc", rules.UNIFIED_TRANSLATE


class TranslateWindow(op.Translate, frozen=True):
    rule = rules.UNIFIED_TRANSLATE


ALL: list[type[Operation]] = [*op.EXTENDING, op.FreeFull, op.FreeFullSegments]
ALL += [FreeSwa, Flush, Transfer, TranslateFull, TranslateWindow]
