"""Plans in a caller's terms: a list of requests, which shrinks one request at a time."""

from random import Random

import msgspec
import torch

from kvconform.conformance.compressor import operations as op
from kvconform.conformance.compressor.plans import reads_tables, row_size
from kvconform.contract.compressor import CompressStepConfig, DecodePlanConfig
from kvconform.engine.scenario import Call, Move, Session, Step
from kvconform.engine.tensors import TensorRecord, pattern


class Tables(Move, frozen=True):
    """Gives each row room for `length` tokens, in pages that are shuffled anew in each table.

    Each odd row starts with `shared_pages` pages of the row before, as after a hit in the prefix cache.
    """

    num_rows: int
    length: int
    seed: int = 0
    shared_pages: int = 0
    skipped_pages: int = 0
    """The rows take their pages from past this many."""

    def play(self, session: Session) -> None:
        if not reads_tables(session.config):
            return
        size, shuffler = session.config.swa_page_size, Random(self.seed)
        per_row = -(-self.length // size)
        pages = range(1 + self.skipped_pages, 1 + self.skipped_pages + self.num_rows * per_row)
        full_pages, window_pages = (shuffler.sample(pages, len(pages)) for _ in range(2))
        rows = [full_pages[row * per_row : (row + 1) * per_row] for row in range(self.num_rows)]
        for row in range(1, self.num_rows, 2):
            rows[row][: self.shared_pages] = rows[row - 1][: self.shared_pages]

        def slots(pages: list[int]) -> list[int]:
            return [slot for page in pages for slot in range(page * size, (page + 1) * size)]

        session.call(op.SetTables([slots(pages) for pages in rows], slots([*range(pages.start), *window_pages])))


class Request(msgspec.Struct, frozen=True):
    row: int
    prefix_len: int
    extend_len: int = 1


class Plan(Move, frozen=True):
    """A prefill in host mode, unless it says otherwise. Device mode plans for `padding` more tokens than there are."""

    requests: list[Request]
    decode: bool = False
    graph: bool = False
    on_device: bool = False
    padding: int = 0
    name: str | None = None

    def play(self, session: Session) -> None:
        if not self.requests:
            return
        rows, extend_lens = [each.row for each in self.requests], [each.extend_len for each in self.requests]
        seq_lens = [each.prefix_len + each.extend_len for each in self.requests]
        if self.decode or isinstance(session.config, DecodePlanConfig):
            kind = op.StepPlanDecode if isinstance(session.config, CompressStepConfig) else op.PlanDecode
            session.call(kind(rows, seq_lens), self.name)
        elif self.on_device:
            num_q_tokens = sum(extend_lens) + self.padding
            session.call(op.PlanOnDevice(rows, seq_lens, extend_lens, num_q_tokens, self.graph), self.name)
        else:
            session.call(op.PlanPrefill(rows, seq_lens, extend_lens, self.graph), self.name)


class Windows(Move, frozen=True):
    """Plans, then gathers the windows from an input of arbitrary bits."""

    plan: Plan
    dtype: op.FloatName = "float32"
    strided: bool = False

    def play(self, session: Session) -> None:
        if self.plan.requests:
            msgspec.structs.replace(self.plan, name="plan").play(session)
            num_tokens = sum(1 if self.plan.decode else each.extend_len for each in self.plan.requests)
            tokens = pattern("input", getattr(torch, self.dtype), (num_tokens, row_size(session.config)))
            session.call(op.Gather("plan", as_record(tokens, self.strided)))


def as_record(matrix: torch.Tensor, strided: bool) -> TensorRecord:
    return TensorRecord.of(matrix, [2 * matrix.shape[1] + 3, 2] if strided else None)


def as_move(call: Call) -> Step:
    """A legal plan of a trace becomes a move. Any other call stays as it is."""
    made = call.operation
    if call.illegal or not isinstance(made, op.PlanDecode | op.Prefill) or made.captured:
        return call.unchecked()
    requests = [Request(row, seq_len - new, new) for row, seq_len, new in zip(*made.batch(), strict=True)]
    if isinstance(made, op.PlanOnDevice):
        padding = made.num_q_tokens - sum(made.extend_lens)
        return Plan(requests, graph=made.use_cuda_graph, on_device=True, padding=padding, name=call.name)
    graph = isinstance(made, op.PlanPrefill) and made.use_cuda_graph
    return Plan(requests, decode=isinstance(made, op.PlanDecode), graph=graph, name=call.name)
