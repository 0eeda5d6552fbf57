"""Faults against the rules of the compressor. A kernel's plan is int32, with one entry in each row."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kvconform.faults.fault import Call, Hook, against, alone, gives, kind, near, then

_COMPRESS, _WRITE = range(2)


def _edits(plan: int, change: Callable[[Tensor], object]) -> Hook:
    """`change` gets the valid entries of that half of a prefill plan."""
    return then(lambda call, plans: change(plans[plan][: int(call[2][1 + plan, -1])]))


def _depends_on_the_cut(call: Call, rows: Tensor) -> None:
    if call[3].is_decode:
        rows.copy_(torch.nextafter(rows, rows + 1))


def _copies_by(copy: Callable[[Any, Any], object]) -> Hook:
    """A planner's plans have `copy(plan, other)` as their `copy_`."""

    def with_that_copy(made: Any) -> Any:
        plan = SimpleNamespace(**made._asdict())
        plan.copy_ = lambda other: copy(plan, other)
        return plan

    return gives(with_that_copy)


def _copies_valid_entries(plan: Any, other: Any) -> None:
    for mine, theirs in ((plan.plan_c, other.plan_c), (plan.plan_w, other.plan_w)):
        is_valid = theirs.view(torch.int32)[:, 0] != -1
        mine[is_valid] = theirs[is_valid]


_PREFILL = "compressor.prefill_plan"

# fmt: off
FAULTS = [
    against("compressor.decode-entry", "compressor.decode_plan", "The slot is that of the next token.",
        kernel__plan_decode=then(lambda _, plan: plan[:, 1].add_(1))),
    against("compressor.compress-entry", _PREFILL, "No window reads the pool.",
        kernel__plan_prefill=_edits(_COMPRESS, lambda entries: entries[:, 1].bitwise_and_(0xFFFF))),
    against("compressor.write-entry", _PREFILL, "Requests write to the rings of the batch in reverse.",
        kernel__plan_prefill=lambda call: call(call[0], call[1].flip(0))),
    against("compressor.padding", _PREFILL, "Spare entries are -1 in every field.",
        kernel__plan_prefill=then(lambda call, plans: plans[_COMPRESS][int(call[2][1, -1]) :].fill_(-1))),
    near("a-refill", against("compressor.copy", "compressor.decode_plan", "`copy_` takes the other plan's tensor.",
        generate=_copies_by(lambda plan, other: setattr(plan, "plan_d", other.plan_d)))),
    near("a-refill", kind("plan-copy-omits-writes", _PREFILL, "`copy_` leaves the write entries as they were.",
        generate=_copies_by(lambda plan, other: plan.plan_c.copy_(other.plan_c)))),
    near("a-refill", kind("plan-copy-keeps-old-tail", _PREFILL, "`copy_` leaves out the invalid entries.",
        generate=_copies_by(_copies_valid_entries))),
    alone("compressor.every-row", _PREFILL, "An entry's length is its position.",
        kernel__plan_prefill=_edits(_COMPRESS, lambda entries: entries[:, 0].sub_(1))),
    alone("compressor.continues", _PREFILL, "The last token is not saved.",
        kernel__plan_prefill=_edits(_WRITE, lambda entries: entries[-1:].fill_(-1))),
    alone("compressor.one-writer", _PREFILL, "Every request writes the first ring.",
        kernel__plan_prefill=lambda call: call(call[0], call[1] * 0)),
    alone("compressor.one-page", "compressor.decode_plan", "A token is read from the page after its own.",
        kernel__plan_decode=then(lambda _, plan: plan[:, 3].add_(1))),

    against("compressor.state-pool", "compressor.step", "The last row's scores start as 0.",
        new=then(lambda _, step: step.kv_score_buffer.zero_())),
    against("compressor.saved", "compressor.step", "A prefill saves no token.",
        kernel__write=lambda call: call() if call[2].is_decode else None),
    against("compressor.output-bound", "compressor.step", "The position bias is left out.",
        kernel__compress=lambda call: call(*call.args[:3], torch.zeros_like(call[3]))),
    replace(against("compressor.cuts", "compressor.step", "A decode's rows differ from a prefill's in the last bit.",
        compress_forward=then(_depends_on_the_cut)), base="reference"),
    against("compressor.window", "compressor.windows", "Rows before the first token have score 0.",
        kernel__gather=then(lambda call, _: call[3].masked_fill_(call[3] == -torch.inf, 0))),
]
# fmt: on
