"""The suite's one comparison with a tolerance, and the float64 result that it holds an output against."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from kvconform.conformance.compressor import rules
from kvconform.conformance.compressor.plans import COMPRESS, DECODE, Entries, Numbers, is_valid
from kvconform.engine.errors import Difference
from kvconform.engine.tensors import TensorRecord
from kvconform.engine.values import Data

SUM_ERROR = 2.0**-15
"""As a share of the window's largest value. Two float32 sums of 128 terms, in any order, cost at most half of it.
The rest is room for an approximate `exp` and division."""


class Finished(NamedTuple):
    """The entries of a plan that finish a row, in token order. A decode's are written as compress entries."""

    plan_size: int
    places: Numbers
    ragged_ids: Numbers
    entries: Entries

    @classmethod
    def of(cls, plan: Any, is_decode: bool, window: int) -> "Finished":
        if not is_decode:
            entries = COMPRESS.read(plan.plan_c)
            places = is_valid(entries).nonzero()[0]
            places = places[entries["ragged_id"][places].argsort()]
            return cls(len(entries), places, entries["ragged_id"][places].astype(np.int64), entries[places])
        entries = COMPRESS.read(plan.plan_d).copy()  # The length and the pages have the same offsets in both.
        entries["buffer_len"] = window
        places = (DECODE.read(plan.plan_d)["seq_len"] % plan.compress_ratio == 0).nonzero()[0]
        return cls(len(entries), places, places, entries[places])


def exact_rows(finished: Finished, pool: Tensor, tokens: Tensor, ape: Tensor) -> tuple[Tensor, Tensor]:
    """In float64: each output, and the largest value in its window. Score and bias add in float32, as specified."""
    (window, head_dim), ratio = ape.shape, pool.shape[1]
    seq_len, buffer_len, page_0, page_1 = (
        torch.from_numpy(finished.entries[name].astype(np.int64))[:, None]
        for name in ("seq_len", "buffer_len", "read_page_0", "read_page_1")
    )
    age = torch.arange(window - 1, -1, -1)  # How many tokens later the window ends.
    saved = window - age <= buffer_len
    slots = torch.where(age < ratio, page_1, page_0) * ratio + (-1 - age) % ratio
    sources = torch.from_numpy(finished.ragged_ids)[:, None] - age
    rows = torch.where(
        saved[..., None], pool.flatten(0, 1)[slots * saved].to(tokens.dtype), tokens[sources * ~saved]
    ).float()
    blocks = rows.split(head_dim, dim=2)  # type: ignore[no-untyped-call]
    if ratio == 4:
        blocks = [torch.where((age < 4)[:, None], blocks[at + 1], blocks[at]) for at in (0, 2)]
    exists = (age < seq_len)[..., None]
    values = blocks[0].double().where(exists, 0)
    z = (blocks[1].where(exists, -torch.inf) + ape.to(tokens.dtype).float()).double()
    return (z.softmax(dim=1) * values).sum(dim=1), values.abs().amax(dim=1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Output(Data):
    """The defined rows of a step's output."""

    exact: ClassVar[bool] = False
    exact_rows: Tensor
    largest_values: Tensor

    def bound(self) -> Tensor:
        limits = torch.finfo(self.tensor.dtype)
        return SUM_ERROR * self.largest_values + limits.eps / 2 * self.exact_rows.abs() + limits.tiny

    def differs_from(self, seen: Tensor, index_dtype: torch.dtype) -> Difference | None:
        if (seen.dtype, seen.shape) != (self.tensor.dtype, self.tensor.shape):
            return super().differs_from(seen, index_dtype)
        due, given, bound = self.exact_rows, seen.cpu().double(), self.bound()
        may_overflow = (due.abs() + bound > torch.finfo(seen.dtype).max) | (self.largest_values > 2.0**120)
        fits = torch.where(
            given.isfinite(), due.isfinite() & ((given - due).abs() <= bound), ~due.isfinite() | may_overflow
        )
        if fits.all():
            return None
        at = tuple((~fits).nonzero()[0].tolist())
        index = (rules.MARKED.index(rules.OUTPUT), *at)
        return Difference(self.place(*at), f"{due[at]:.9g}, within {bound[at]:.3g}", f"{given[at]:.9g}", index)

    def differs_from_record(self, recorded: Any) -> Difference | None:
        """A recorded output is held to the bound like any other. A hash of one cannot be."""
        record = msgspec.convert(recorded, TensorRecord).tensor()
        found = self.differs_from(record, torch.int64)
        return found and replace(found, due=found.seen, seen=found.due)


@dataclass(frozen=True, eq=False, kw_only=True)
class SameRows(Data):
    """What the reference owes, bit for bit, in some rows of an output."""

    rows: list[int]

    def differs_from(self, seen: Tensor, index_dtype: torch.dtype) -> Difference | None:
        found = super().differs_from(seen[self.rows], index_dtype)
        return found and replace(found, index=(rules.MARKED.index(rules.CUTS), *found.index))
