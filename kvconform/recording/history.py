"""The steps of a workload, which become a trace if the backend fails."""

import time
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from kvconform.conformance.caches.observations import MAX_SLOTS
from kvconform.conformance.catalog import COMPONENTS
from kvconform.conformance.lifecycle import operations as op
from kvconform.conformance.lifecycle.components import MAX_CELLS
from kvconform.contract import Backend
from kvconform.contract.caches.configs import CacheConfig
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.engine.component import Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError, BrokenRuleError, UnsupportedError
from kvconform.engine.runner import Failure, Run, run
from kvconform.engine.scenario import Call, Scenario, Step
from kvconform.engine.shrink import shrink_by
from kvconform.engine.values import Value
from kvconform.reference.backend import REFERENCE

MAX_TOKENS = 1 << 22
"""A token takes up to 60 bytes of a trace, with its slots, so this many still fit the limit of a file."""
SHRINK_SECONDS = 10


class History:
    """Keeps the steps of a workload, until there are more than a trace can hold."""

    def __init__(self, config: CacheConfig) -> None:
        self.config = config
        self._steps: list[Any] = []
        self._num_tokens = self._longest = 0

    def add(self, step: Step, num_tokens: int) -> None:
        """`num_tokens` is the whole length of the request that the step brings, or 0 if it brings none."""
        self._num_tokens, self._longest = self._num_tokens + max(num_tokens, 1), max(self._longest, num_tokens)
        if self.is_too_long():
            self._steps.clear()
        else:
            self._steps.append(step)

    def is_too_long(self) -> bool:
        return self._num_tokens > MAX_TOKENS

    def trace(self, broken: BrokenRuleError, backend: Backend) -> Run:
        """Gives the calls up to the failure, shrunk as far as the time allows. Raises BadInputError if no trace can."""
        if self.is_too_long():
            raise BadInputError(f"the failure came after more than {MAX_TOKENS} tokens, which is too long for a trace")
        steps = _with_small_tokens(self._steps) or [Call(op.MakeRoom(0))]  # Any call shows a constructor's failure.
        scenario = Scenario(COMPONENTS[self.config.component], self._small_config(), steps)
        scenario.component.check_size(scenario.config)
        deadline = time.monotonic() + SHRINK_SECONDS

        def stop_if_late(*_: object) -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        def attempt(shorter: Scenario) -> Run:
            if reason := shorter.unsupported(backend):
                raise UnsupportedError(reason)
            return run(shorter, REFERENCE, backend, stop_if_late)

        with suppress(TimeoutError, BadInputError):
            if (again := attempt(scenario)).failure is not None:
                return shrink_by(attempt, again, SHRINK_SECONDS)
        if scenario.config.size != self.config.size:
            raise BadInputError(f"a trace may have a pool of {MAX_SLOTS} slots, and there the failure did not show")
        calls = _Unobserved(scenario).calls
        return Run(scenario, calls, len(scenario.steps), Failure(broken.rule, broken.difference, False))

    def _small_config(self) -> CacheConfig:
        """A workload's pool and request table may be larger than those of a trace."""
        fields = {"size": min(self.config.size, MAX_SLOTS)}
        if isinstance(config := self.config, LifecycleConfig):
            length = min(config.max_context_len, max(self._longest + config.page_size, 1 << 12))
            fields |= {"max_context_len": length, "max_requests": min(config.max_requests, MAX_CELLS // length)}
        return msgspec.structs.replace(config, **fields)


def _with_small_tokens(steps: Sequence[Any]) -> list[Any]:
    """A trace holds a request's tokens as a list of int32. Larger ones give way to their ranks, which match alike."""
    prompts = [step.operation.tokens for step in steps if isinstance(getattr(step, "operation", None), op.NewRequest)]
    is_large = any(max(prompt) >= 2**31 for prompt in prompts)
    known = np.unique(np.concatenate(prompts)) if is_large else None

    def small(step: Any) -> Any:
        if not isinstance(tokens := getattr(getattr(step, "operation", None), "tokens", None), array):
            return step
        numbers = tokens.tolist() if known is None else np.searchsorted(known, tokens).tolist()
        return replace(step, operation=msgspec.structs.replace(step.operation, tokens=numbers))

    return [*map(small, steps)]


class _Unobserved:
    """Plays a scenario on the reference for its results alone. The runner would read the whole tree at each step."""

    def __init__(self, scenario: Scenario) -> None:
        self.config = scenario.config
        self.calls: list[Call] = []
        self._subject = scenario.component.build(REFERENCE, self.config)
        self._context = Context(self.config, REFERENCE.device, scenario.indices)
        for step in scenario.steps:
            step.play(self)  # type: ignore[arg-type]

    @property
    def state(self) -> dict[str, Value]:
        return {"available_size": self._subject.token_to_kv_pool_allocator.available_size()}

    def perform(self, call: Call) -> Value:
        self._context.name = call.name
        result = call.operation.run(self._subject, self._context)
        self.calls.append(replace(call, returns=result) if call.operation.returns else call)
        return result

    def call(self, operation: Operation, name: str | None = None) -> Value:
        return self.perform(Call(operation, name=name))
