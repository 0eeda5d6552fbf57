"""Agreement between tensor-parallel ranks, in one all-reduce of a fixed size."""

import zlib
from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist

from kvconform.contract.tiers import RankError

_WIDTH = 9


class Group:
    """The ranks of a torch.distributed group, or a single rank if there is no group."""

    def __init__(self, group: "dist.ProcessGroup | None", seconds: float) -> None:
        self._group, self._patience = group, timedelta(seconds=seconds)
        self.rank, self.size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))

    def minimum(self, values: Mapping[str, int]) -> dict[str, int]:
        """Gives the least of each value over the ranks.

        The message has a checksum of the names with both signs, whose minima show whether all ranks sent the same.
        """
        if self.size == 1:
            return dict(values)
        topic = ", ".join(values)
        checksum = zlib.crc32(topic.encode())
        message = torch.tensor([checksum, -checksum, *values.values(), *[0] * _WIDTH][:_WIDTH], device="cpu")
        try:
            dist.all_reduce(message, dist.ReduceOp.MIN, self._group, async_op=True).wait(self._patience)
        except RuntimeError as error:
            cause = f"rank {self.rank} got no answer on {topic}: a rank skipped that collective, or has ended"
            raise RankError(f"{cause} ({error})") from error
        lowest, negated_highest, *agreed = message.tolist()
        if lowest != -negated_highest:
            raise RankError(f"rank {self.rank} is agreeing on {topic} and another is not: a rank skipped a collective")
        return dict(zip(values, agreed, strict=False))
