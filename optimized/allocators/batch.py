"""A batch of rows to grow, counted on the host from the `_cpu` copies of their lengths."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvconform.contract.configs import MergeRule
from kvconform.optimized.checks import check, check_none, check_range, check_unique, check_vectors
from kvconform.optimized.device import upload
from kvconform.optimized.kernels import ExtendPlan, Kernels, Ring


class Extend:
    """A batch whose rows each grow by any number of tokens."""

    def __init__(
        self, prefix_lens: NDArray[np.int64], seq_lens: NDArray[np.int64], page_size: int, ratio: int = 1
    ) -> None:
        """Counts the new tokens and pages.

        `ratio` says how many slots share one key of a mapping, as in `ExtendPlan`.
        """
        shift = page_size.bit_length() - 1
        self.prefix_lens = prefix_lens
        self.new_tokens = seq_lens - prefix_lens
        self._table = table = np.zeros((3, len(prefix_lens) + 1), dtype=np.int64)
        table[0, :-1] = prefix_lens
        self.new_tokens.cumsum(out=table[1, 1:])
        ((-prefix_lens >> shift) - (-seq_lens >> shift)).cumsum(out=table[2, 1:])
        self.num_tokens, self.num_pages = table.item(1, -1), table.item(2, -1)
        self._page_size, self._ratio = page_size, ratio
        self._plan: ExtendPlan | None = None

    def estimate(self, rule: MergeRule | None) -> int:
        whole, rest = divmod(self.num_tokens, self._page_size)
        if rule == "tokens_per_request":
            return (whole + (rest > 0)) * len(self.prefix_lens)
        return self.num_pages if rule == "exact" else whole + len(self.prefix_lens) + 1

    def launch(self, kernels: Kernels, ring: Ring, last_loc: Tensor, mapping: Tensor | None) -> Tensor:
        if self._plan is None:  # Both pools of a pair use one upload.
            prefix_lens, token_starts, page_starts = upload(self._table[:, :-1], last_loc.device).unbind()
            self._plan = ExtendPlan(
                prefix_lens, token_starts, page_starts, self.num_tokens, self.num_pages, self._ratio
            )
        return kernels.extend(ring, self._plan, last_loc, mapping)


class Decode:
    """A batch whose rows each grow by one token."""

    def __init__(self, seq_lens: Tensor, seq_lens_cpu: NDArray[np.int64], page_size: int) -> None:
        self._seq_lens = seq_lens
        self.prefix_lens = seq_lens_cpu - 1
        self.num_tokens = len(seq_lens_cpu)
        self.num_pages = self.num_tokens - int(np.count_nonzero(self.prefix_lens & (page_size - 1)))

    def estimate(self, rule: MergeRule | None) -> int:
        return self.num_pages if rule == "exact" else self.num_tokens

    @cached_property
    def new_tokens(self) -> NDArray[np.int64]:
        return np.ones_like(self.prefix_lens)

    def launch(self, kernels: Kernels, ring: Ring, last_loc: Tensor, mapping: Tensor | None) -> Tensor:
        return kernels.decode(ring, self._seq_lens, last_loc, mapping)


Batch = Extend | Decode


def host_lengths(lengths: Tensor, lengths_cpu: Tensor, last_loc: Tensor, debug: bool) -> NDArray[np.int64]:
    check(check_vectors(lengths, lengths_cpu, last_loc), "the batch is empty")
    if debug:
        check(torch.equal(lengths.cpu(), lengths_cpu), "a host copy differs from the lengths on the device")
    return lengths_cpu.numpy().astype(np.int64, copy=False)


def check_last_slots(batch: Batch, last_loc: Tensor, page_size: int, num_slots: int) -> Tensor:
    """Checks, for `debug`, that each row's last slot fits its length and that no page is continued twice.

    It gives the last slots that lie in partly filled pages, which the caller must own.
    """
    offsets = torch.from_numpy(batch.prefix_lens % page_size).to(last_loc.device)
    grows = torch.from_numpy(batch.new_tokens > 0).to(last_loc.device)
    check((batch.prefix_lens >= 0).all() and (batch.new_tokens >= 0).all(), "a length is too small")
    check_range(last_loc, -1, num_slots, "last_loc")
    check_none((last_loc + 1) % page_size != offsets, last_loc, "last_loc {} does not fit its length")
    check_unique(last_loc[(offsets > 0) & grows] // page_size, "continued page")
    return last_loc[offsets > 0]
