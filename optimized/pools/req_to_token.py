"""pool.req_to_token: the cells on the device, the free rows on the host."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError, ReqToTokenConfig
from kvconform.contract.pools import Cells, Request
from kvconform.optimized.checks import INDEX_DTYPES, check, check_none, check_range, check_unique, check_vectors
from kvconform.optimized.kernels import Kernels, RunWrite


class ReqToTokenPool:
    def __init__(self, config: ReqToTokenConfig, kernels: Kernels, device: torch.device) -> None:
        self.size, self.max_context_len, self.device = config.size, config.max_context_len, device
        self._debug = config.debug
        self._kernels = kernels
        self.req_to_token = torch.zeros((self.size + 1, self.max_context_len), dtype=torch.int32, device=device)
        self.req_generation = torch.zeros(self.size + 1, dtype=torch.int64)
        self._resets_generations = config.generation_rule != "kept"
        self._from_front = config.row_rule == "front"
        self.before_reuse: set[Callable[[], None]] = set()
        """These are called before rows are handed out. A cache that has yet to read freed rows does so then."""
        self.clear()

    def clear(self) -> None:
        self.free_slots = [*range(1, self.size + 1)]
        if self._resets_generations:
            self.req_generation.zero_()

    def available_size(self) -> int:
        return len(self.free_slots)

    def alloc_rows(self, need_size: int) -> list[int] | None:
        check(need_size >= 0, "need_size is negative")
        if need_size > len(self.free_slots):
            return None
        while self.before_reuse:
            self.before_reuse.pop()()
        end = slice(need_size) if self._from_front else slice(len(self.free_slots) - need_size, None)
        rows = self.free_slots[end]
        del self.free_slots[end]
        self.req_generation.numpy()[rows] += 1
        return rows

    def alloc(self, reqs: Sequence[Request]) -> list[int] | None:
        kept = [req.kv.req_pool_idx for req in reqs]
        if self._debug:
            check(len(set(map(id, reqs))) == len(reqs), "a request is repeated")
            self._check_allocated([row for row in kept if row is not None])
        taken = self.alloc_rows(kept.count(None))
        if taken is None:
            return None
        fresh = iter(taken)
        rows = [next(fresh) if row is None else row for row in kept]
        for req, row in zip(reqs, rows, strict=True):
            req.kv.req_pool_idx = row
        return rows

    def free_rows(self, indices: Sequence[int]) -> None:
        if self._debug:
            self._check_allocated(indices)
        self.free_slots.extend(indices)

    def free(self, req: Request) -> None:
        kv = req.kv
        if kv.req_pool_idx is None:
            raise IllegalCallError("the request holds no row")
        if self._debug:
            self._check_allocated([kv.req_pool_idx])
        self.free_slots.append(kv.req_pool_idx)
        kv.req_pool_idx = None

    def write(self, indices: Cells, values: Tensor) -> None:
        if self._debug:
            check_range(values, -(1 << 31), 1 << 31, "value")
        rows, positions = indices
        if isinstance(rows, Tensor) and isinstance(positions, Tensor):
            # Each decode step comes here, so one quick test stands before the checks that name a cause.
            shape = values.shape
            integers = rows.dtype in INDEX_DTYPES and positions.dtype in INDEX_DTYPES and values.dtype in INDEX_DTYPES
            if self._debug or not (integers and len(shape) == 1 and rows.shape == shape == positions.shape):
                self._check_cells(rows, positions, values)
            if shape[0]:
                self._kernels.write_cells(self.req_to_token, rows, positions, values)
        elif isinstance(rows, int) and isinstance(positions, slice):
            self._write_run(rows, positions, values)
        else:
            raise IllegalCallError("indices are neither (row, slice) nor (rows, positions)")

    @cached_property
    def _run_write(self) -> RunWrite | None:
        return self._kernels.prepare_run(self.req_to_token) if self._kernels.prepare_run else None

    def _write_run(self, row: int, positions: slice, values: Tensor) -> None:
        start, stop, width = positions.start or 0, positions.stop, self.max_context_len
        if not 0 <= row <= self.size:
            raise IllegalCallError("the row is outside the table")
        if not (0 <= start <= width and 0 <= (stop or 0) <= width):
            raise IllegalCallError("the run is outside the row")
        plain = type(row) is type(start) is type(stop) is int and positions.step is None
        if self._run_write and plain and values.shape == (stop - start,) and values.dtype in INDEX_DTYPES:
            self._run_write(row, start, stop, values)
            return
        run = self.req_to_token[row, positions]
        if check_vectors(run, values):
            self._kernels.write_run(run, values)

    def _check_cells(self, rows: Tensor, positions: Tensor, values: Tensor) -> None:
        check_vectors(rows, positions, values)
        if self._debug:
            check_range(rows, 0, self.size + 1, "row")
            check_range(positions, 0, self.max_context_len, "position")
            check_unique(rows.long() * self.max_context_len + positions, "flat cell")

    def get_last_loc(self, req_pool_indices: Tensor, prefix_lens: Tensor) -> Tensor:
        count = check_vectors(req_pool_indices, prefix_lens)
        if self._debug:
            check_range(req_pool_indices, 0, self.size + 1, "row")
            check_range(prefix_lens, 0, self.max_context_len + 1, "length")
        if count == 0:
            return prefix_lens.new_empty(0, dtype=torch.int64)
        return self._kernels.last_loc(self.req_to_token, req_pool_indices, prefix_lens)

    def _check_allocated(self, rows: Sequence[int]) -> None:
        named = torch.tensor(rows, dtype=torch.int64)
        check_range(named, 1, self.size + 1, "row")
        check_unique(named, "row")
        check_none(torch.isin(named, torch.tensor(self.free_slots)), named, "row {} is already free")


CLASSES = {"pool.req_to_token": ReqToTokenPool}
