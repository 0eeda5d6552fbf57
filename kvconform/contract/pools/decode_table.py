"""The request table of a decode server, which has extra rows for requests that wait for a transfer."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from kvconform.contract.configs import Config, GenerationRule, ReqToTokenConfig
from kvconform.contract.pools import Cells, Request


class DecodeReqToTokenConfig(Config, frozen=True, kw_only=True):
    """The config of a table with `size` rows for running requests, and `pre_alloc_size` more for waiting ones."""

    component = "pool.decode_req_to_token"
    size: int
    pre_alloc_size: int
    max_context_len: int
    generation_rule: GenerationRule | None = None
    debug: bool = False

    def __post_init__(self) -> None:
        self._at_least(1, "size")
        self._at_least(0, "pre_alloc_size")
        self.plain()

    def options(self) -> tuple[str, ...]:
        return ("generation_rule",)

    def plain(self) -> ReqToTokenConfig:
        """Gives the config of the plain table that has the same rows, and hands them out in the same order."""
        return ReqToTokenConfig(
            size=self.size + self.pre_alloc_size,
            max_context_len=self.max_context_len,
            generation_rule=self.generation_rule,
            row_rule="front",
            debug=self.debug,
        )


class DecodeReqToTokenPool(Protocol):
    """A request table with `size + pre_alloc_size` rows after the padding row. Any request may get any of them."""

    size: int
    """How many requests may run. It leaves out the extra rows, and the table itself does not enforce it."""
    pre_alloc_size: int
    req_to_token: Tensor
    req_generation: Tensor
    free_slots: list[int]

    def available_size(self) -> int:
        """Counts the free rows, with the extra ones."""

    def alloc(self, reqs: Sequence[Request]) -> list[int] | None:
        """Gives a row from the front of the free list to each request that has none, and returns every row."""

    def free(self, req: Request) -> None:
        """Takes the request's row from it, and appends the row to the free list."""

    def clear(self) -> None:
        """Frees every row, with the extra ones. The generations follow `generation_rule`, and the cells stay."""

    def write(self, indices: Cells, values: Tensor) -> None:
        """Sets these cells to the values, and changes no other cell."""
