"""A backend's stack, with the parts of a server that are outside the contract: the requests and the model."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvconform.conformance.lifecycle.marks import FULL, WINDOW, BufferStore, Marks, PoolStore, Store, marks_of
from kvconform.contract import Backend
from kvconform.contract.lifecycle import Lifecycle, LifecycleConfig
from kvconform.contract.requests import Req
from kvconform.contract.unified import UnifiedSwaConfig
from kvconform.engine.errors import BadInputError

STATE = 2
SIDE_NAMES = ("full", "window", "state")


def num_tokens(req: Req) -> int:
    return len(req.origin_input_ids) + len(req.output_ids)


class Server:
    def __init__(self, backend: Backend, config: LifecycleConfig) -> None:
        self.config, layout = config, config.allocator()
        self.store: Store = BufferStore(layout) if isinstance(layout, UnifiedSwaConfig) else PoolStore()
        self.lifecycle: Lifecycle = backend.create(config, **({"kvcache": self.store} if config.unified else {}))
        self.cache = self.lifecycle.tree_cache
        self.table, self.allocator = self.cache.req_to_token_pool, self.cache.token_to_kv_pool_allocator
        self.store.allocator = self.allocator
        self.sides = (FULL,) if config.size_swa is None else (FULL, WINDOW)
        self.requests: dict[str, Req] = {}
        self.live: dict[str, Req] = {}
        """Those between admission and release."""
        self.states_exact = config.page_size == 1 and not (config.is_eagle or config.strip_thinking_cache)
        """A state stands for a whole row. A tree that cuts a key short stores it under a shorter prefix."""
        self._unwritten = {side: Counter[int]() for side in self.sides}
        """The hashes of positions that got slots and no data. Nobody can read those back, through the tree either."""
        self._skipped: dict[str, range] = {}
        self._saved: dict[str, dict[int, set[int]]] = {}

    def request(self, name: str) -> Req:
        if name not in self.requests:
            raise BadInputError(f"no earlier step gave the name {name!r}")
        return self.requests[name]

    def row(self, req: Req) -> Tensor:
        """A copy, up to the allocated length. Before the first extend it is the match."""
        if req.kv.req_pool_idx is None:
            assert req.prefix_indices is not None
            return req.prefix_indices.long()
        row: Tensor = self.table.req_to_token[req.kv.req_pool_idx, : req.kv.kv_allocated_len]
        return row.long()

    def marks(self, req: Req) -> Marks:
        return marks_of(req.origin_input_ids + req.output_ids, (req.extra_key, req.cache_salt or None))

    def compute(self, reqs: Sequence[Req], starts: Sequence[int]) -> None:
        """One forward pass: it writes the marks from each start to the committed length, and the states."""
        spans = [slice(start, req.kv.kv_committed_len) for req, start in zip(reqs, starts, strict=True)]
        marks = [self.marks(req)[span] for req, span in zip(reqs, spans, strict=True)]
        slots = torch.cat([self.row(req)[span] for req, span in zip(reqs, spans, strict=True)])
        for side in self.sides if len(slots) else ():
            self.store.write(side, slots, np.concatenate(marks))
        for req, own in zip(reqs, marks, strict=True):
            if self.config.mamba_size is not None and len(own):
                self._state(req).fill_(int(own[-1, 1]))
                req.kv.mamba_needs_clear = False

    def skip(self, name: str, start: int) -> None:
        """The request's new positions wait for a restore."""
        req = self.requests[name]
        self._skipped[name] = range(start, req.kv.kv_committed_len)
        for hashes in self._unwritten.values():
            hashes.update(self.marks(req)[start : req.kv.kv_committed_len, 1].tolist())

    def note_backup(self, name: str) -> None:
        req = self.requests[name]
        row, due = self.row(req)[: num_tokens(req) - 1], self.marks(req)[:-1]
        self._saved[name] = {side: set(np.flatnonzero(self._right(side, row, due)).tolist()) for side in self.sides}

    def note_restore(self, name: str) -> None:
        hashes, skipped = self.marks(self.requests[name])[:, 1].tolist(), self._skipped.pop(name, ())
        for side, saved in self._saved.pop(name).items():
            self._unwritten[side] -= Counter(hashes[at] for at in skipped if at in saved)

    def misread(self, req: Req) -> dict[str, list[int]]:
        """For each side that has any, the positions whose marks are wrong or missing."""
        kv, window = req.kv, self.config.sliding_window_size or 0
        row = self.row(req)[: max(kv.kv_committed_len, kv.cache_protected_len)]
        due, wrong = self.marks(req)[: len(row)], {}
        for side in self.sides:
            bad = ~self._right(side, row, due)
            if side == WINDOW:
                needed_from = max(kv.swa_evicted_seqlen, len(row) - window)
                bad[:needed_from] &= self.store.places(WINDOW, row[:needed_from]).cpu().numpy() > 0
            wrong[side] = [at for at in np.flatnonzero(bad).tolist() if due[at, 1] not in self._unwritten[side]]
        if self.config.mamba_size is not None and self.states_exact and len(row):
            lost = due[-1, 1] not in self._unwritten[FULL] and int(self._state(req)) != due[-1, 1]
            wrong[STATE] = [len(row) - 1] * bool(lost)
        return {SIDE_NAMES[side]: positions for side, positions in wrong.items() if positions}

    def _right(self, side: int, row: Tensor, due: Marks) -> NDArray[np.bool_]:
        return np.asarray((self.store.read(side, row) == due).all(axis=1))

    def _state(self, req: Req) -> Tensor:
        """A view of its one element."""
        assert req.kv.mamba_pool_idx is not None
        states: Tensor = self.table.mamba_pool.mamba_cache.temporal
        return states.view(torch.int32)[0, int(req.kv.mamba_pool_idx)]
