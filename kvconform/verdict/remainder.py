"""What is left of an unsupported case within a backend's limits.

Some operations and rules are only in cases with a fixed page size or dtype, or beside a call that a backend leaves
out. Without the remainders of those cases, such a backend could never give evidence for them.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from kvconform.contract import Backend
from kvconform.contract.configs import Config
from kvconform.engine.errors import BadInputError, UnsupportedError
from kvconform.engine.runner import run
from kvconform.engine.scenario import Call, Scenario, Session

MOST_CALLS = 40
"""A remainder is for evidence of each operation. The generated cases, which fit any limits, are for depth."""
MOST_PAGES = 16


def remainder(scenario: Scenario, target: Backend) -> Scenario | None:
    """Gives the calls that are still legal at a page size and a dtype of `target`, and that it does not leave out.

    Their recorded results no longer hold, so the reference alone says what is due.
    """
    config = scenario.config
    for name, taken in {"page_size": target.page_sizes, "dtype": target.dtypes}.items():
        if taken and any(getattr(each, name, None) not in (None, *taken) for each in (config, *config.parts())):
            config = next(filter(None, (with_value(config, name, value) for value in taken)), config)
    if (scenario := replace(scenario, config=config)).unsupported(target) or scenario.indices.stride != 1:
        return None
    sieve = _Sieve(scenario, target)
    # A step that was written for another config can fail in any way. The calls before it are still good.
    with suppress(Exception):
        run(replace(scenario, steps=[sieve]), target, None, sieve.note)
    with suppress(Exception):
        done = run(replace(scenario, steps=sieve.kept[:MOST_CALLS]), target, target)
        if steps := sieve.kept[: len(done.calls) - (done.failure is not None)]:
            return replace(scenario, steps=steps)
    return None


def with_value(config: Any, name: str, value: Any) -> Any:
    """Gives the config with another page size or dtype, or None if the contract does not allow that value there."""
    fields = msgspec.structs.asdict(config)
    inner = {key: with_value(each, name, value) for key, each in fields.items() if isinstance(each, Config)}
    fields |= {key: each for key, each in inner.items() if each}
    if name == "page_size" and name in fields:  # A pool keeps its slots, and a small one also its number of pages.
        for key, size in fields.items():
            if "size" in key and type(size) is int:
                fields[key] = value * max(-(-size // value), min(size // config.page_size, MOST_PAGES))
    with suppress(ValueError):
        return type(config)(**fields | ({name: value} if name in fields else {}))
    return None


@dataclass
class _Sieve:
    """A step that plays all those of a scenario on the reference, and keeps the calls that it can make."""

    scenario: Scenario
    target: Backend
    kept: list[Call] = field(default_factory=list)

    def note(self, call: Call, _: int) -> None:
        self.kept.append(call)
        if reason := self.scenario.lacks(self.target, call.operation):
            raise UnsupportedError(reason)

    def play(self, session: Session) -> None:
        for step in self.scenario.steps:
            try:
                (step.unchecked() if isinstance(step, Call) else step).play(session)
            except (BadInputError, UnsupportedError):  # The call was not made, so it has changed nothing.
                self.kept.pop()
            if len(self.kept) >= MOST_CALLS:
                return
