"""A backend's stack, with the parts of a server that are outside the contract: the requests and the model."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor

from kvconform.conformance.lifecycle.prefix_kv import FULL, WINDOW, BufferStore, Marks, PoolStore, Store
from kvconform.contract import Backend
from kvconform.contract.allocators.unified import UnifiedSwaConfig
from kvconform.contract.caches.requests import Req
from kvconform.contract.lifecycle import Lifecycle, LifecycleConfig
from kvconform.contract.lifecycle.tracking import TrackingLifecycle
from kvconform.engine.errors import BadInputError, UnsupportedError

SIDE_NAMES = ("full", "window")


def num_tokens(req: Req) -> int:
    return len(req.origin_input_ids) + len(req.output_ids)


class Server:
    def __init__(self, backend: Backend, config: LifecycleConfig, computes: bool = True) -> None:
        """Without `computes` there is no model, and so no mark."""
        self.computes = computes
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
        self.tracks = config.mamba_track_interval is not None
        if self.tracks and not (hasattr(self.lifecycle, "track_extend") and hasattr(self.cache, "mamba_track_grid")):
            raise UnsupportedError("the stack does not track Mamba states: it lacks track_extend or mamba_track_grid")
        self._unwritten = {side: Counter[int]() for side in self.sides}
        """The marks of positions that got slots and no data. Nobody can read those back, through the tree either."""
        self._marks: dict[str, Marks] = {}
        self._skipped: dict[str, range] = {}
        self._saved: dict[str, dict[int, set[int]]] = {}

    def request(self, name: str) -> Req:
        if name not in self.requests:
            raise BadInputError(f"no earlier step gave the name {name!r}")
        return self.requests[name]

    def forget(self, name: str) -> None:
        del self.requests[name]
        self._marks.pop(name, None)

    def row(self, req: Req, start: int = 0, end: int | None = None) -> Tensor:
        """A view, by default up to the allocated length. Before the first extend it is the match."""
        if req.kv.req_pool_idx is None:
            assert req.prefix_indices is not None
            return req.prefix_indices[start:end].to(
                self.table.req_to_token.device
            )  # An empty match may be on the host.
        row: Tensor = self.table.req_to_token[
            req.kv.req_pool_idx, start : req.kv.kv_allocated_len if end is None else end
        ]
        return row

    def compute(self, starts: Mapping[str, int], extends: bool = False) -> None:
        """One forward pass: it writes each request's marks from its start to its committed length, and its states."""
        if not self.computes:
            return
        due, slots = self._spans(starts)
        for side in self.sides if slots.numel() else ():
            self.store.write(side, slots, [mark for marks in due.values() for mark in marks])
        for name, marks in due.items():
            if self.config.mamba_size is not None and marks:
                self._state(self.requests[name]).fill_(marks[-1] >> 32)
                self.requests[name].kv.mamba_needs_clear = False
        if self.tracks:
            self._save_tracked(starts, due, extends)

    def _save_tracked(self, starts: Mapping[str, int], due: dict[str, list[int]], extends: bool) -> None:
        """A pass has the states of its own tokens only, and an extend only those after whole chunks."""
        names, lifecycle = list(starts), cast(TrackingLifecycle, self.lifecycle)
        reqs = [self.requests[name] for name in names]
        if extends:
            tracked, step = lifecycle.track_extend(reqs, self.cache), self.config.mamba_chunk_size
        else:
            tracked, step = lifecycle.track_decode(reqs, [len(due[name]) for name in names], self.cache), 1
        for at, depth, slot in zip(tracked.batch_indices, tracked.seqlens, tracked.slots.tolist(), strict=True):
            marks, count = due[names[at]], depth - starts[names[at]]
            self._states()[slot].fill_(marks[count - 1] >> 32 if count in range(step, len(marks) + 1, step) else -1)

    def wrong_states(self, tree: list[dict[str, Any]]) -> list[int]:
        """Gives the depth of each cached or tracked state that is not the hash of exactly the tokens before it.

        The V of a node's last slot is that hash. Until a restore has come, some slots may hold no mark at all.
        """
        nodes = [node for node in tree if node.get("mamba_slot") is not None and not self._unwritten[FULL]]
        ends = torch.tensor([node["slots"][-1] for node in nodes], dtype=torch.int64)
        marks = self.store.read(FULL, ends.to(self.table.req_to_token.device))
        due = [
            (node["start"] + len(node["slots"]), node["mamba_slot"], [mark])
            for node, mark in zip(nodes, marks, strict=True)
        ]
        for name, req in self.live.items() if self.tracks else ():
            depth, slots = req.kv.mamba_last_track_seqlen, req.kv.mamba_ping_pong_track_buffer
            if depth is not None and slots is not None:
                due.append((depth, slots.tolist()[req.kv.mamba_last_track_idx or 0], self._due(name, depth - 1)[:1]))
        seen = self._states().flatten().tolist() if due else []
        return [depth for depth, slot, last in due if [seen[slot]] != [mark >> 32 for mark in last]]

    def skip(self, name: str, start: int) -> None:
        """The request's new positions wait for a restore."""
        self._skipped[name] = range(start, self.requests[name].kv.kv_committed_len)
        for marks in self._unwritten.values():
            marks.update(self._due(name, start))

    def note_backup(self, name: str) -> None:
        _, slots = self._spans({name: 0})
        self._saved[name] = {side: set(self.store.read(side, slots)) for side in self.sides}

    def note_restore(self, name: str) -> None:
        due, skipped = self._due(name, 0), self._skipped.pop(name, ())
        for side, saved in self._saved.pop(name).items():
            self._unwritten[side] -= Counter(due[at] for at in skipped if due[at] in saved)

    def misread(self, starts: Mapping[str, int]) -> dict[str, list[int]]:
        """For each request and side that has any, the positions from its start on whose marks are wrong or missing."""
        if not starts:
            return {}
        due, slots = self._spans(starts)
        wrong = {}
        for side in self.sides:
            seen, places = iter(self.store.read(side, slots)), iter(self.store.places(side, slots).tolist())
            for name, marks in due.items():
                read, mapped = list(islice(seen, len(marks))), list(islice(places, len(marks)))
                if read != marks:
                    found = self._wrong(side, self.requests[name], starts[name], marks, read, mapped)
                    wrong[f"{name}, {SIDE_NAMES[side]}"] = list(found)
        for name, marks in due.items() if self.config.mamba_size is not None else ():
            if marks and marks[-1] not in self._unwritten[FULL] and self._state(self.requests[name]) != marks[-1] >> 32:
                wrong[f"{name}, state"] = [starts[name] + len(marks) - 1]
        return {where: positions for where, positions in wrong.items() if positions}

    def _wrong(
        self, side: int, req: Req, start: int, due: list[int], read: list[int], places: Sequence[int]
    ) -> Iterator[int]:
        """A position may lack a window slot once the window has passed it."""
        window_start = max(req.kv.swa_evicted_seqlen, start + len(due) - (self.config.sliding_window_size or 0))
        for at, (mark, seen, place) in enumerate(zip(due, read, places, strict=True), start):
            if mark != seen and mark not in self._unwritten[side] and (side == FULL or place or at >= window_start):
                yield at

    def _spans(self, starts: Mapping[str, int]) -> tuple[dict[str, list[int]], Tensor]:
        """The marks that are due from each start on, and all their slots."""
        due = {name: self._due(name, start) for name, start in starts.items()}
        rows = [self.row(self.requests[name], start, start + len(due[name])) for name, start in starts.items()]
        return due, torch.cat(rows).long()

    def _due(self, name: str, start: int) -> list[int]:
        req = self.requests[name]
        if name not in self._marks:
            self._marks[name] = Marks((req.extra_key, req.cache_salt or None))
            self._marks[name].extend(req.origin_input_ids)
        marks = self._marks[name]
        marks.extend(req.output_ids[len(marks) - len(req.origin_input_ids) :])
        return marks.between(start, max(req.kv.kv_committed_len, req.kv.cache_protected_len))

    def _state(self, req: Req) -> Tensor:
        """A view of its one element."""
        assert req.kv.mamba_pool_idx is not None
        return self._states()[int(req.kv.mamba_pool_idx)]

    def _states(self) -> Tensor:
        states: Tensor = self.table.mamba_pool.mamba_cache.temporal
        return states.view(torch.int32)[0]
