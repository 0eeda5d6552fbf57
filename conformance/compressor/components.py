"""The compressor's components as the engine sees them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kvconform.conformance.compressor import operations as op
from kvconform.conformance.compressor import rules
from kvconform.conformance.compressor.invariants import CompressorInvariants
from kvconform.conformance.compressor.moves import as_move
from kvconform.conformance.compressor.plans import ring_size, row_size
from kvconform.contract import Backend
from kvconform.contract.compressor import (
    CompressStepConfig,
    CompressWindowsConfig,
    DecodePlanConfig,
    PrefillPlanConfig,
)
from kvconform.contract.rules import Rule
from kvconform.engine.component import Component, Invariants, Operation, State
from kvconform.engine.errors import BadInputError
from kvconform.engine.scenario import Call, Step
from kvconform.engine.tensors import bits, pattern
from kvconform.engine.values import Data


class PlanComponent(Component):
    def check_size(self, config: Any) -> None:
        """No size in a planner's config costs memory or time."""

    def fill(self, subject: Any, config: Any, seed: int) -> None:
        """A planner has no buffer."""

    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        return {}

    def invariants(self, config: Any) -> Invariants:
        return CompressorInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        if observation == "state_pool":
            return rules.SAVED if isinstance(operation, op.Compress) else rules.STATE_POOL
        return (
            rules.MARKED[index[0]] if index and not isinstance(operation, op.Gather | op.CopyPlan) else operation.rule
        )

    def rules_of(self, config: Any, operation: Operation) -> Iterator[Rule]:
        if isinstance(operation, op.Prefill):
            yield from (rules.WRITE_ENTRY, rules.PADDING)

    def loosen(self, calls: Sequence[Call]) -> Sequence[Step]:
        return [as_move(call) for call in calls]


class StepComponent(PlanComponent):
    def check_size(self, config: Any) -> None:
        if (config.size + ring_size(config)) * row_size(config) > op.MAX_ELEMENTS:
            raise BadInputError(f"the state pool is past the limit of {op.MAX_ELEMENTS} elements")

    def fill(self, subject: Any, config: Any, seed: int) -> None:
        """All rows but the last, which has a value of its own."""
        pool = subject.kv_score_buffer
        content = self._undefined(pattern(f"{seed} state_pool", pool.dtype, tuple(pool.shape))).to(pool.device)
        content[-1, -1] = pool[-1, -1]
        pool.copy_(content)

    def _undefined(self, arbitrary: torch.Tensor) -> torch.Tensor:
        """NaNs, so that reading one spoils an output. Their other bits vary, so that a stray copy shows too."""
        return (bits(arbitrary) | 0x7FC0 << (8 * arbitrary.itemsize - 16)).view(arbitrary.dtype)

    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        ratio = config.compress_ratio
        blocks = ("overlap value", "own value", "overlap score", "own score") if ratio == 4 else ("value", "score")

        def place(page: int, row: int, column: int) -> str:
            block, channel = divmod(column, config.head_dim)
            return f"slot {page * ratio + row} (page {page}, row {row}), {blocks[block]}, channel {channel}"

        return {"state_pool": Data(subject.kv_score_buffer.to("cpu", copy=True), place)}


class WindowsComponent(StepComponent):
    def _undefined(self, arbitrary: torch.Tensor) -> torch.Tensor:
        """Here they are read, and cast. Any number will do, but devices differ in which NaN a cast makes."""
        return arbitrary.where(~arbitrary.isnan(), -torch.inf)


_PREFILL: list[type[Operation]] = [op.SetTables, op.PlanPrefill, op.PlanOnDevice, op.CopyPlan]
DECODE_PLAN = PlanComponent(DecodePlanConfig, [op.SetTables, op.PlanDecode, op.CopyPlan])
PREFILL_PLAN = PlanComponent(PrefillPlanConfig, _PREFILL)
STEP = StepComponent(CompressStepConfig, [*_PREFILL, op.StepPlanDecode, op.Compress])
WINDOWS = WindowsComponent(CompressWindowsConfig, [*_PREFILL, op.StepPlanDecode, op.Compress, op.Gather])
