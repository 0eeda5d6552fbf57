"""Steps that run new caches with nothing scripted: on real threads, or as two ranks in two processes.

Such a cache has no reference beside it. The invariants and its content judge it.
"""

import contextvars
import os
import socket
import sys
import tempfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from random import Random
from typing import Annotated, Any

import msgspec
import torch.distributed as dist

from kvconform.conformance.kit import Do
from kvconform.conformance.kit.processes import Ended, run_apart
from kvconform.conformance.tiers import moves, rules
from kvconform.conformance.tiers import operations as op
from kvconform.conformance.tiers.components import TieredComponent
from kvconform.conformance.tiers.harness import Harness
from kvconform.conformance.tiers.traffic import Prompts
from kvconform.contract import Backend
from kvconform.contract.rules import NO_CRASH
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.contract.tiers.stores import FileStoreConfig
from kvconform.devices import device_label
from kvconform.engine.component import Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BrokenRuleError, Difference, UnsupportedError, expect
from kvconform.engine.runner import Failure, run
from kvconform.engine.scenario import Scenario, Session, Step
from kvconform.engine.values import Value, within

PROCESS_SECONDS = 300
Moves = Annotated[int, msgspec.Meta(ge=0, le=10_000)]


def run_alone(backend: Backend, config: TieredConfig, steps: Sequence[Step], **real: Any) -> Failure | None:
    scenario = Scenario(TieredComponent(op.ALL, partial(Harness, **real)), config, steps, order="any")
    return contextvars.copy_context().run(run, scenario, backend, backend).failure


class Stress(Operation, frozen=True):
    """Prompts on the cache's own threads and streams, over the backend's file store if it has one."""

    op, rule = "stress", rules.THREADS
    seed: int
    moves: Moves

    def run(self, subject: Harness, context: Context) -> None:
        backend, config = subject.backend, context.config
        traffic = Prompts(Random(self.seed), config)
        round_trips = [
            step
            for prompt in traffic.prompts
            for step in (moves.Fetch(*prompt), moves.Settle(), moves.Serve(*prompt, layers_read=config.layer_num))
        ]
        steps = [*traffic.opening(), *traffic.draw(traffic.calls(), self.moves), moves.Drain(), *round_trips]
        interval = sys.getswitchinterval()
        with tempfile.TemporaryDirectory(prefix="kvconform-", ignore_cleanup_errors=True) as folder:
            parts: dict[str, Any] = {"background": None, "ranks": None, "clock": None}
            if config.storage and not backend.unsupported(FileStoreConfig()):
                parts["store"] = backend.create(FileStoreConfig(), folder=Path(folder))
            sys.setswitchinterval(1e-5)
            try:
                failure = run_alone(backend, config, [*steps, moves.Drain()], **parts)
            finally:
                sys.setswitchinterval(interval)
        if failure is not None:
            raise BrokenRuleError(rules.THREADS, within(failure.rule.id, failure.difference))


@dataclass
class _Shapes:
    """A step that notes what must be equal on all ranks: the tree, but for the numbers of its host slots."""

    trees: list[str] = field(default_factory=list)

    def play(self, session: Session) -> None:
        nodes = [node | {"host_slots": len(node["host_slots"] or [])} for node in session.state["tree"]]
        self.trees.append(", ".join(sorted(map(str, nodes))))


def join_group(rank: int, folder: str) -> Any:
    """For a new process. The two ranks meet through a file, and talk over the loopback interface only."""
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    timeout = timedelta(seconds=PROCESS_SECONDS)
    dist.init_process_group("gloo", f"file://{folder}/meeting", timeout, world_size=2, rank=rank)
    return dist.group.WORLD


def _be_rank(
    rank: int, folder: str, backend: Backend, config: TieredConfig, steps: Sequence[Step]
) -> tuple[Failure | None, list[str]]:
    group, shapes = join_group(rank, folder), _Shapes()
    watched = [each for step in steps for each in (step, shapes)]
    return run_alone(backend, config, watched, ranks=None, group=group), shapes.trees


def _two_ranks(backend: Backend, plan: Callable[[int], tuple[TieredConfig, Sequence[Step]]]) -> list[Any]:
    if not (dist.is_available() and dist.is_gloo_available()):
        raise UnsupportedError("this torch has no gloo")
    with tempfile.TemporaryDirectory(prefix="kvconform-") as folder:
        calls = [partial(_be_rank, rank, folder, backend, *plan(rank)) for rank in range(2)]
        outcomes = run_apart(calls, PROCESS_SECONDS, device_label(backend.device))
    for rank, outcome in enumerate(outcomes):
        expect(NO_CRASH, f"rank {rank}", "a result", outcome if isinstance(outcome, Ended) else "a result")
    return outcomes


def _lost_contact(failure: Failure | None) -> bool:
    return failure is not None and failure.difference.seen.startswith("RankError: ")


class TwoRanks(Operation, frozen=True):
    """Both make the same calls. Each has its own held jobs, clock and lost pages, and rank 1 has a smaller host pool.

    It gives a checksum of the trees that they went through.
    """

    op, rule, returns = "two_ranks", rules.RANKS, True
    seed: int
    moves: Moves

    def _plan(self, config: TieredConfig, rank: int) -> tuple[TieredConfig, list[Step]]:
        shared, own = Prompts(Random(self.seed), config), Prompts(Random(f"{self.seed} {rank}"), config)
        calls, mishaps = shared.draw(shared.calls(), self.moves), own.draw(own.mishaps(), self.moves)
        steps = [*shared.opening(), *(step for pair in zip(calls, mishaps, strict=True) for step in pair)]
        fewer = rank * (config.host_size // config.page_size // 4) * config.page_size
        return msgspec.structs.replace(config, host_size=config.host_size - fewer), [*steps, moves.Drain()]

    def run(self, subject: Harness, context: Context) -> Value:
        failures, trees = zip(*_two_ranks(subject.backend, partial(self._plan, context.config)), strict=True)
        for number, (first, second) in enumerate(zip(*trees, strict=False), start=1):
            expect(rules.RANKS, f"rank 1's tree beside rank 0's, after step {number}", first, second)
        for rank, failure in sorted(enumerate(failures), key=lambda pair: _lost_contact(pair[1])):
            if failure is not None:
                found = failure.difference
                rule = rules.RANKS if _lost_contact(failure) else failure.rule
                raise BrokenRuleError(rule, Difference(f"rank {rank}, {found.where}", found.due, found.seen))
        return zlib.crc32("".join(trees[0]).encode())


class SkipCollective(Operation, frozen=True):
    """Rank 0 polls, and rank 1 does not. Then both insert a prompt."""

    op, rule = "skip_collective", rules.SKIPPED

    def run(self, subject: Harness, context: Context) -> None:
        steps: list[Step] = [Do(op.CheckEvents()), moves.Serve([0]), Do(op.CheckEvents())]
        outcomes = _two_ranks(subject.backend, lambda rank: (context.config, steps[rank:]))
        failure = outcomes[0][0]
        seen = "RankError" if _lost_contact(failure) else failure.difference.seen if failure else "no error"
        expect(rules.SKIPPED, "rank 0", "RankError", seen)


ALL: list[type[Operation]] = [Stress, TwoRanks, SkipCollective]
