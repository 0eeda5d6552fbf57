"""pool.req_to_token: a row of slots for each request."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvconform.contract import ReqToTokenConfig
from kvconform.contract.pools import Cells, Request
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.pools import preconditions


class ReqToTokenPool:
    """The request table. Cell `[r, p]` is the slot of token `p` of the request in row `r`. Row 0 is padding."""

    def __init__(self, config: ReqToTokenConfig) -> None:
        self.size = config.size
        self.max_context_len = config.max_context_len
        self.device = torch.device("cpu")
        self.req_to_token = torch.zeros(self.size + 1, self.max_context_len, dtype=torch.int32)
        self.req_generation = torch.zeros(self.size + 1, dtype=torch.int64)
        self._keeps_generations = config.generation_rule == "kept"
        self._takes_from_front = config.row_rule == "front"
        self.clear()

    def clear(self) -> None:
        """Frees every row, and resets the generations unless `generation_rule` keeps them. Rules: table.clear."""
        self.free_slots = list(range(1, self.size + 1))
        if not self._keeps_generations:
            self.req_generation[:] = 0

    def available_size(self) -> int:
        """Counts the free rows. Rules: table.one-owner."""
        return len(self.free_slots)

    def alloc_rows(self, need_size: int) -> list[int] | None:
        """Takes rows from one end of the free list, and adds 1 to their generations. Rules: table.alloc."""
        preconditions.alloc_rows(need_size)
        keep = len(self.free_slots) - need_size
        if keep < 0:
            return None
        if self._takes_from_front:
            rows, self.free_slots = self.free_slots[:need_size], self.free_slots[need_size:]
        else:
            self.free_slots, rows = self.free_slots[:keep], self.free_slots[keep:]
        for row in rows:
            self.req_generation[row] += 1
        return rows

    def alloc(self, reqs: Sequence[Request]) -> list[int] | None:
        """Gives a row to each request that has none, and lists every request's row. Rules: table.alloc."""
        preconditions.alloc_requests(self, reqs)
        waiting = [req for req in reqs if req.kv.req_pool_idx is None]
        rows = self.alloc_rows(len(waiting))
        if rows is None:
            return None
        for req, row in zip(waiting, rows, strict=True):
            req.kv.req_pool_idx = row
        return _rows_of(reqs)

    def free_rows(self, indices: Sequence[int]) -> None:
        """Puts the rows at the end of the free list. Their cells stay. Rules: table.free."""
        preconditions.rows_in_use(self, indices)
        self.free_slots += indices

    def free(self, req: Request) -> None:
        """Takes the request's row from it, and frees the row. Rules: table.free."""
        preconditions.free_request(req)
        self.free_rows(_rows_of([req]))
        req.kv.req_pool_idx = None

    def write(self, indices: Cells, values: Tensor) -> None:
        """Sets a run of cells in one row, or one cell for each row and position. Rules: table.cells."""
        preconditions.cell_index(self, indices)
        match indices:
            case (int(row), slice() as run):
                positions = list(range(self.max_context_len)[run])
                rows = [row] * len(positions)
            case (Tensor() as row_of_each, Tensor() as position_of_each):
                rows, positions = as_list(row_of_each), as_list(position_of_each)
        preconditions.write_cells(self, rows, positions, as_list(values))
        self.req_to_token[as_tensor(rows), as_tensor(positions)] = values.to(torch.int32, copy=True)

    def get_last_loc(self, req_pool_indices: Tensor, prefix_lens: Tensor) -> Tensor:
        """Gives the last slot of each prefix, or -1 for an empty one. Rules: table.last-loc."""
        rows, lengths = as_list(req_pool_indices), as_list(prefix_lens)
        preconditions.get_last_loc(self, rows, lengths)
        return as_tensor(
            int(self.req_to_token[row, length - 1]) if length > 0 else -1
            for row, length in zip(rows, lengths, strict=True)
        )


def _rows_of(reqs: Sequence[Request]) -> list[int]:
    return [req.kv.req_pool_idx for req in reqs if req.kv.req_pool_idx is not None]


CLASSES = {"pool.req_to_token": ReqToTokenPool}
