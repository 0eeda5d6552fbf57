"""The calls of a transfer, as a trace has them."""

from typing import Annotated

import msgspec
import numpy as np

from kvconform.conformance.allocators import rules as allocator_rules
from kvconform.conformance.lifecycle.transfer import rules
from kvconform.conformance.lifecycle.transfer.servers import Progress, Servers
from kvconform.contract.lifecycle.transfer import PageIndices, Pages, Role
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.values import Value

Address = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class NewRequest(Operation, frozen=True):
    """Both servers learn of a request. `seed` decides the bytes that stand for its KV."""

    op, rule = "new_req", rules.ALLOCATE_AHEAD
    prompt_len: Int
    seed: Int = 0
    output_len: Int = 0

    def run(self, subject: Servers, context: Context) -> None:
        subject.new_request(context.name, Progress(self.seed, self.prompt_len, self.output_len))


class Prefill(Operation, frozen=True):
    """The prefill server computes the request up to this length, which may pass the prompt's."""

    op, rule, returns = "prefill_chunk", allocator_rules.EXTEND, True
    req: str
    length: Int

    def run(self, subject: Servers, context: Context) -> Value:
        return subject.prefill(self.req, self.length)


class PreAlloc(Operation, frozen=True):
    """The prefix is the first `prefix_len` slots of the request `lender`, as a tree would share them."""

    op, rule, returns = "pre_alloc", rules.ALLOCATE_AHEAD, True
    req: str
    lender: str | None = None
    prefix_len: Int = 0

    def run(self, subject: Servers, context: Context) -> Value:
        slots = subject.pre_alloc(self.req, self.lender, self.prefix_len)
        return None if slots is None else slots.tolist()


def _as_value(pages: Pages | None) -> Value:
    if pages is None:
        return None
    kv, state = (None if each is None else np.asarray(each).tolist() for each in pages)
    return {"pages": kv, "state_pages": state}


class Destination(Operation, frozen=True):
    op, rule, returns = "destination_pages", rules.PAGES, True
    req: str

    def run(self, subject: Servers, context: Context) -> Value:
        return _as_value(subject.name_destination(self.req))


class Send(Operation, frozen=True):
    op, rule, returns = "send_kv", rules.PAGES, True
    req: str

    def run(self, subject: Servers, context: Context) -> Value:
        return _as_value(subject.send(self.req))


class Copy(Operation, frozen=True):
    """Copies what was sent, by the reported addresses alone. It gives the numbers of runs and of bytes."""

    op, rule, returns = "copy_by_address", rules.BLOCKS, True
    req: str

    def run(self, subject: Servers, context: Context) -> Value:
        return subject.copy(self.req)


class Release(Operation, frozen=True):
    op, rule = "release_req", allocator_rules.FREE
    end: Role
    req: str

    def run(self, subject: Servers, context: Context) -> None:
        subject.release(self.end, self.req)


class Occupy(Operation, frozen=True):
    """One end takes slots for good. It gives the last of them."""

    op, rule, returns = "occupy", allocator_rules.ALLOC, True
    end: Role
    num_slots: Int

    def run(self, subject: Servers, context: Context) -> Value:
        return subject.occupy(self.end, self.num_slots)


class Idle(Operation, frozen=True):
    """One end may pack its pages. It gives the number of moves."""

    op, rule, returns = "idle", rules.HELD_IN_PLACE, True
    end: Role

    def run(self, subject: Servers, context: Context) -> Value:
        return subject.idle(self.end)


class _OnPages(Operation, frozen=True):
    src_indices: list[Int]
    dst_indices: list[Int]

    def pages(self) -> tuple[PageIndices, PageIndices]:
        """Gives both lists as int32, which is how they travel between servers."""
        return np.array(self.src_indices, dtype=np.int32), np.array(self.dst_indices, dtype=np.int32)


class Join(_OnPages, frozen=True):
    op, rule, returns = "group_concurrent_contiguous", rules.RUNS, True

    def run(self, subject: Servers, context: Context) -> Value:
        both = subject.ends["prefill"].group_concurrent_contiguous(*self.pages())
        return [[np.asarray(run).tolist() for run in runs] for runs in both]


class Blocks(_OnPages, frozen=True):
    """The addresses are made up, and nothing is copied. It gives the blocks in ascending order."""

    op, rule, returns = "transfer_blocks", rules.BLOCKS, True
    src_data_ptrs: list[Address]
    dst_data_ptrs: list[Address]
    item_lens: list[Annotated[int, msgspec.Meta(ge=0, le=2**30)]]

    def run(self, subject: Servers, context: Context) -> Value:
        buffers = [*self.src_data_ptrs], [*self.dst_data_ptrs], [*self.item_lens]
        return sorted([*map(int, block)] for block in subject.ends["prefill"].transfer_blocks(*buffers, *self.pages()))


ALL: list[type[Operation]] = [NewRequest, Prefill, PreAlloc, Destination, Send, Copy, Release, Occupy, Idle]
ALL += [Join, Blocks]
