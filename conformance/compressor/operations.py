"""The compressor's calls, as a trace writes them."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from kvconform.conformance.compressor import rules
from kvconform.conformance.compressor.outputs import Finished, Output, exact_rows
from kvconform.conformance.compressor.plans import (
    COMPRESS,
    DECODE,
    WRITE,
    Batch,
    Plan,
    in_token_order,
    reads_tables,
    window_size,
)
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError, UnsupportedError, expect
from kvconform.engine.tensors import TensorRecord
from kvconform.engine.values import Data, Value

FloatName = Literal["float32", "bfloat16", "float16"]

MAX_ELEMENTS = 1 << 24
"""Of a table, a state pool, an output, and the windows of one step."""
MAX_WINDOW_ROWS = 1 << 19

_TABLES = "(tables)"
_OUT_GUARD = 90.0
_KINDS = {"plan_d": DECODE, "plan_c": COMPRESS, "plan_w": WRITE}


class _Tables(NamedTuple):
    req_to_token: Tensor
    full_to_state: Tensor


class _Kept(NamedTuple):
    plan: Any
    batch: Batch
    is_decode: bool
    any_order: bool = False
    """It was made in device mode."""
    captured: bool = False

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self.plan, name) for name in (["plan_d"] if self.is_decode else ["plan_c", "plan_w"])}

    def result(self, tensors: dict[str, Tensor]) -> Value:
        """A later `copy_` changes a captured plan, so its result is a copy."""
        made = {}
        for name, given in tensors.items():
            kind, tensor = _KINDS[name], given.clone() if self.captured else given
            made[name] = Plan(in_token_order(kind, tensor) if self.any_order else tensor, kind=kind, batch=self.batch)
        return made


class _Planning(Operation, frozen=True, kw_only=True):
    returns = True
    captured: bool = False
    """A CUDA graph has captured the plan, so `copy_` may refill it."""

    def _keep(self, context: Context, plan: Any, batch: Batch, is_decode: bool, any_order: bool = False) -> Value:
        context.keep(kept := _Kept(plan, batch, is_decode, any_order, self.captured))
        return kept.result(kept.tensors())


class SetTables(Operation, frozen=True):
    """No call: it gives the tables that later plans are passed."""

    op = "set_tables"
    rule = rules.STATE_POOL
    req_to_token: list[list[Int]]
    full_to_state: list[Int]

    def run(self, subject: Any, context: Context) -> None:
        if context.config.layout != "paged":
            raise BadInputError("the legacy layout has no tables")
        if len({len(row) for row in self.req_to_token}) != 1:
            raise BadInputError("req_to_token needs one or more rows, all of one length")
        if max(len(self.req_to_token) * len(self.req_to_token[0]), len(self.full_to_state)) > MAX_ELEMENTS:
            raise BadInputError(f"a table is past the limit of {MAX_ELEMENTS} entries")
        context.name = _TABLES
        context.keep(
            _Tables(torch.tensor(self.req_to_token, dtype=torch.int32), torch.tensor(self.full_to_state).long())
        )


def _tables(context: Context, stride: int) -> tuple[Tensor, Tensor]:
    """Where the indices are strided, so are the tables, and their rows are further apart than they are long."""
    try:
        tables = context.named(_TABLES)
    except BadInputError:
        tables = None
    if not isinstance(tables, _Tables):
        if reads_tables(context.config):
            raise BadInputError("set_tables must come first")
        tables = _Tables(torch.zeros(1, 1, dtype=torch.int32), torch.zeros(1, dtype=torch.int64))
    row_stride = tables.req_to_token.shape[1] * stride + stride - 1
    return (
        context.data("req_to_token", TensorRecord.of(tables.req_to_token, [row_stride, stride])),
        context.data("full_to_state", TensorRecord.of(tables.full_to_state, [stride])),
    )


class PlanDecode(_Planning, frozen=True):
    op = "plan"
    rule = rules.DECODE_ENTRY
    req_pool_indices: list[Int]
    seq_lens: list[Int]

    def batch(self) -> Batch:
        return Batch(self.req_pool_indices, self.seq_lens, [1] * len(self.seq_lens))

    def run(self, subject: Any, context: Context) -> Value:
        config, planner = context.config, getattr(subject, "CompressorDecodePlan", subject)
        rows = context.integers("req_pool_indices", self.req_pool_indices)
        seq_lens = context.integers("seq_lens", self.seq_lens)
        if config.layout == "legacy":
            plan = planner.generate_legacy(config.compress_ratio, rows, seq_lens)
        else:
            tables = _tables(context, rows.stride(0))
            plan = planner.generate(
                config.compress_ratio, rows, *tables, seq_lens, config.swa_page_size, config.ring_size
            )
        return self._keep(context, plan, self.batch(), is_decode=True)


class StepPlanDecode(PlanDecode, frozen=True):
    """The step has both planners, and there `plan` is the prefill's."""

    op = "plan_decode"


class Prefill(_Planning, frozen=True):
    rule = rules.COMPRESS_ENTRY
    req_pool_indices: list[Int]
    seq_lens: list[Int]
    extend_lens: list[Int]

    def batch(self) -> Batch:
        return Batch(self.req_pool_indices, self.seq_lens, self.extend_lens)

    def _plan(self, subject: Any, context: Context, num_q_tokens: int, graph: bool, on_device: bool) -> Value:
        config, planner = context.config, getattr(subject, "CompressorPrefillPlan", subject)
        rows = context.integers("req_pool_indices", self.req_pool_indices)
        lengths = [
            context.with_host_copy(name, getattr(self, name))[0 if on_device else 1]
            for name in ("seq_lens", "extend_lens")
        ]
        if config.layout == "paged":
            sizes = (config.swa_page_size, config.ring_size, num_q_tokens)
            mode = {"on_device": True} if on_device and rows.is_cpu else {}
            tables = _tables(context, rows.stride(0))
            plan = planner.generate(config.compress_ratio, rows, *lengths, *tables, *sizes, graph, **mode)
        elif on_device:
            raise BadInputError("the legacy layout has no device mode")
        else:
            plan = planner.generate_legacy(config.compress_ratio, rows, *lengths, num_q_tokens, rows.device, graph)
        return self._keep(context, plan, self.batch(), is_decode=False, any_order=on_device)


class PlanPrefill(Prefill, frozen=True):
    """`num_q_tokens` follows from the lengths. Only an illegal call gives it."""

    op = "plan"
    use_cuda_graph: bool = False
    num_q_tokens: Int | None = None

    def run(self, subject: Any, context: Context) -> Value:
        num_q_tokens = sum(self.extend_lens) if self.num_q_tokens is None else self.num_q_tokens
        return self._plan(subject, context, num_q_tokens, self.use_cuda_graph, on_device=False)


class PlanOnDevice(Prefill, frozen=True):
    """Device mode ignores `use_cuda_graph`."""

    op = "plan_on_device"
    num_q_tokens: Int
    use_cuda_graph: bool = False

    def run(self, subject: Any, context: Context) -> Value:
        return self._plan(subject, context, self.num_q_tokens, self.use_cuda_graph, on_device=True)


def _named_plan(context: Context, name: str) -> _Kept:
    if not isinstance(kept := context.named(name), _Kept):
        raise BadInputError(f"{name!r} is not a plan")
    return kept


class CopyPlan(Operation, frozen=True):
    """Refills the captured `plan` from `other`. It gives what a graph then reads, at the addresses that it captured."""

    op, rule, returns = "copy_", rules.COPY, True
    plan: str
    other: str

    def run(self, subject: Any, context: Context) -> Value:
        target, source = _named_plan(context, self.plan), _named_plan(context, self.other)
        if not target.captured or target.is_decode != source.is_decode:
            raise BadInputError(f"{self.plan!r} is not a captured plan of the kind of {self.other!r}")
        if not hasattr(target.plan, "copy_"):
            raise UnsupportedError(f"{type(target.plan).__name__} has no copy_")
        in_the_graph = {name: tensor.detach() for name, tensor in target.tensors().items()}
        given = {name: tensor.clone() for name, tensor in source.tensors().items()}
        target.plan.copy_(source.plan)
        for name, tensor in target.tensors().items():
            expect(self.rule, f"{name} is at its old address", True, tensor.data_ptr() == in_the_graph[name].data_ptr())
            is_unchanged = torch.equal(source.tensors()[name].cpu(), given[name].cpu())
            expect(self.rule, f"the other plan's {name} is unchanged", True, is_unchanged)
        context.name = self.plan
        context.keep(refilled := target._replace(batch=source.batch, any_order=source.any_order))
        return refilled.result(in_the_graph)


class _OnPlan(Operation, frozen=True):
    """`plan` is the name that an earlier step gave its plan."""

    returns = True
    plan: str
    kv_score_input: TensorRecord

    def _read_plan(self, context: Context, rows_per_entry: int) -> tuple[_Kept, Finished]:
        kept, window = _named_plan(context, self.plan), window_size(context.config)
        finished = Finished.of(kept.plan, kept.is_decode, window)
        window_rows = len(finished.places) * window
        elements = max(2 * window_rows, finished.plan_size * rows_per_entry) * context.config.head_dim
        if window_rows > MAX_WINDOW_ROWS or elements > MAX_ELEMENTS:
            raise BadInputError(
                f"the step is past the limit of {MAX_WINDOW_ROWS} window rows or {MAX_ELEMENTS} elements"
            )
        return kept, finished


class Compress(_OnPlan, frozen=True):
    """It gives the defined rows of the output, in token order. With `out_dtype`, the call is passed an `out`."""

    op = "compress"
    rule = rules.OUTPUT
    ape: TensorRecord
    out_dtype: FloatName | None = None

    def run(self, subject: Any, context: Context) -> Value:
        config, pool = context.config, subject.kv_score_buffer
        kept, finished = self._read_plan(context, 1)
        tokens, ape = context.data("kv_score_input", self.kv_score_input), context.data("ape", self.ape)
        before = pool.to("cpu", copy=True)
        sizes = {"head_dim": config.head_dim, "compress_ratio": config.compress_ratio}
        if self.out_dtype is None:
            out = subject.compress_forward(pool, tokens, ape, kept.plan, **sizes)
        else:
            guard_rows = 8  # That many keep the alignment of `out`.
            shape = (finished.plan_size + 2 * guard_rows, config.head_dim)
            guarded = pool.new_full(shape, _OUT_GUARD, dtype=getattr(torch, self.out_dtype))
            out = guarded[guard_rows:-guard_rows]
            subject.compress_forward(pool, tokens, ape, kept.plan, **sizes, out=out)
            changed = (torch.cat([guarded[:guard_rows], guarded[-guard_rows:]]) != _OUT_GUARD).sum()
            expect(self.rule, "elements changed around `out`", 0, int(changed))
        expect(self.rule, "shape of the output", [finished.plan_size, config.head_dim], list(out.shape))

        read = pool.cpu() if kept.is_decode else before
        exact, largest = exact_rows(finished, read, self.kv_score_input.tensor(), self.ape.tensor())

        def place(row: int, channel: int) -> str:
            return f"{_name_row(kept, finished, row)}, channel {channel}"

        return Output(out.cpu()[finished.places], place, exact_rows=exact, largest_values=largest)


class Gather(_OnPlan, frozen=True):
    """It gives the windows of the entries that finish a row, in token order."""

    op = "gather"
    rule = rules.WINDOW

    def run(self, subject: Any, context: Context) -> Value:
        head_dim, window = context.config.head_dim, window_size(context.config)
        kept, finished = self._read_plan(context, 2 * window)
        tokens = context.data("kv_score_input", self.kv_score_input)
        windows = subject.gather_windows(subject.kv_score_buffer, tokens, kept.plan, head_dim=head_dim)
        expect(self.rule, "shape of the windows", [finished.plan_size, window, 2, head_dim], list(windows.shape))

        def place(row: int, i: int, part: int, channel: int) -> str:
            return f"{_name_row(kept, finished, row)}: window row {i}, {('value', 'score')[part]}, channel {channel}"

        return Data(windows.cpu()[finished.places], place)


def _name_row(kept: _Kept, finished: Finished, row: int) -> str:
    return f"entry {finished.places[row]}, {kept.batch.name_token(int(finished.ragged_ids[row]))}"
