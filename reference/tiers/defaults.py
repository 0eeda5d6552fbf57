"""What a tiered cache uses for background work and for its ranks, unless its caller gives it something else."""

import hashlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from kvconform.contract.tiers import Job, Lane, RankError

T = TypeVar("T")

MAX_VALUES = 7


class AtOnce:
    """A runner of background work that has no threads."""

    def submit(self, lane: Lane, work: Callable[[], T]) -> Job[T]:
        """Does the work now, and gives a job that is done already. Rules: tiers.background."""
        job: Future[T] = Future()
        job.set_result(work())
        return job


class OneRank:
    """The group of a server that has no other rank."""

    rank, size = 0, 1

    def minimum(self, values: Mapping[str, int]) -> dict[str, int]:
        """Gives the values as they are. Rules: tiers.ranks-agree."""
        return dict(values)


class GroupRanks:
    """The ranks of a torch.distributed group."""

    def __init__(self, group: "dist.ProcessGroup", seconds: float) -> None:
        self._group, self._timeout = group, timedelta(seconds=seconds)
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def minimum(self, values: Mapping[str, int]) -> dict[str, int]:
        """Gives the least of each value over the ranks, in one collective.

        All messages have one length and start with a hash of their names, so calls that do not match are noticed.

        Rules: tiers.ranks-agree, tiers.skipped-collective.
        """
        names = ", ".join(values)
        subject = int.from_bytes(hashlib.sha256(names.encode()).digest()[:7], "big")
        mine = torch.tensor([subject, *values.values(), *[0] * (MAX_VALUES - len(values))])
        messages = [torch.empty_like(mine) for _ in range(self.size)]
        try:
            dist.all_gather(messages, mine, group=self._group, async_op=True).wait(self._timeout)
        except RuntimeError as error:
            raise RankError(f"another rank skipped the collective on {names}, or has ended: {error}") from error
        for rank, message in enumerate(messages):
            if message[0] != subject:
                raise RankError(f"a rank skipped a collective: rank {self.rank} is at {names}, and rank {rank} is not")
        return {name: min(int(message[at]) for message in messages) for at, name in enumerate(values, start=1)}
