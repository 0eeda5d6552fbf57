"""pool.req_to_token: a row of slots for each request."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError, ReqToTokenConfig
from kvconform.contract.pools import Cells, Request
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.preconditions import require, require_distinct, require_same_length, require_within


class ReqToTokenPool:
    def __init__(self, config: ReqToTokenConfig) -> None:
        self.size = config.size
        self.max_context_len = config.max_context_len
        self.device = torch.device("cpu")
        self.req_to_token = torch.zeros(self.size + 1, self.max_context_len, dtype=torch.int32)
        self.req_generation = torch.zeros(self.size + 1, dtype=torch.int64)
        self._keeps_generations = config.generation_rule == "kept"
        self.clear()

    def clear(self) -> None:
        self.free_slots = list(range(1, self.size + 1))
        if not self._keeps_generations:
            self.req_generation[:] = 0

    def available_size(self) -> int:
        return len(self.free_slots)

    def alloc_rows(self, need_size: int) -> list[int] | None:
        require(need_size >= 0, f"need_size {need_size} is negative")
        keep = len(self.free_slots) - need_size
        if keep < 0:
            return None
        self.free_slots, rows = self.free_slots[:keep], self.free_slots[keep:]
        for row in rows:
            self.req_generation[row] += 1
        return rows

    def alloc(self, reqs: Sequence[Request]) -> list[int] | None:
        require(len({id(req) for req in reqs}) == len(reqs), "a request is named twice")
        self._require_allocated(_rows_of(reqs))
        waiting = [req for req in reqs if req.kv.req_pool_idx is None]
        rows = self.alloc_rows(len(waiting))
        if rows is None:
            return None
        for req, row in zip(waiting, rows, strict=True):
            req.kv.req_pool_idx = row
        return _rows_of(reqs)

    def free_rows(self, indices: Sequence[int]) -> None:
        self._require_allocated(indices)
        self.free_slots += indices

    def free(self, req: Request) -> None:
        require(req.kv.req_pool_idx is not None, "the request has no row")
        self.free_rows(_rows_of([req]))
        req.kv.req_pool_idx = None

    def write(self, indices: Cells, values: Tensor) -> None:
        match indices:
            case (int(row), slice(step=None) as run):
                start, stop = run.start or 0, self.max_context_len if run.stop is None else run.stop
                require_within([start, stop], 0, self.max_context_len, "position")
                rows, positions = [row] * (stop - start), list(range(start, stop))
            case (Tensor() as row_of_each, Tensor() as position_of_each):
                rows, positions = as_list(row_of_each), as_list(position_of_each)
            case _:
                raise IllegalCallError("cells must be (row, slice) or (rows, positions)")
        slots = as_list(values)
        require_same_length(rows=rows, positions=positions, values=slots)
        require_within(rows, 0, self.size, "row")
        require_within(positions, 0, self.max_context_len - 1, "position")
        require_within(slots, -(2**31), 2**31 - 1, "value")
        require_distinct(zip(rows, positions, strict=True), "cell")
        self.req_to_token[as_tensor(rows), as_tensor(positions)] = values.to(torch.int32, copy=True)

    def get_last_loc(self, req_pool_indices: Tensor, prefix_lens: Tensor) -> Tensor:
        rows, lengths = as_list(req_pool_indices), as_list(prefix_lens)
        require_same_length(req_pool_indices=rows, prefix_lens=lengths)
        require_within(rows, 0, self.size, "row")
        require_within(lengths, 0, self.max_context_len, "prefix length")
        return as_tensor(
            int(self.req_to_token[row, length - 1]) if length > 0 else -1
            for row, length in zip(rows, lengths, strict=True)
        )

    def _require_allocated(self, rows: Sequence[int]) -> None:
        require_within(rows, 1, self.size, "row")
        require_distinct(rows, "row")
        free = set(self.free_slots)
        for row in rows:
            require(row not in free, f"row {row} is free")


def _rows_of(reqs: Sequence[Request]) -> list[int]:
    return [req.kv.req_pool_idx for req in reqs if req.kv.req_pool_idx is not None]
