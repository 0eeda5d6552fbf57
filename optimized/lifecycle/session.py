"""Streaming sessions. Parking and resuming move records on the host, and the accounts are running totals.

A resume copies the row once, and launches nothing else unless it has whole pages to free or a tracked state to load.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.caches.requests import Req, ReqKv
from kvconform.contract.lifecycle.session import SessionConfig, Turn
from kvconform.optimized.checks import check
from kvconform.optimized.lifecycle import Lifecycle, allocation, release


class ParkedRow(NamedTuple):
    kv: ReqKv
    last_node: Any
    lock: Any
    state_len: int
    """The one length from which its Mamba state can go on, or 0 if there is no such length."""


@dataclass(slots=True)
class Conversation:
    history: "array[int]" = field(default_factory=lambda: array("q"))
    turn: Turn | None = None
    admitted: bool = False
    """The turn in flight has been admitted at least once."""
    resumed: bool = False
    closing: bool = False


class SessionLifecycle(Lifecycle):
    def __init__(self, config: SessionConfig, create: Callable[..., Any], kvcache: Any = None, **_: Any) -> None:
        super().__init__(config, create, kvcache)
        self._config, self._page_mask = config, -config.page_size
        self._uses_tracked_states = config.speculative and config.mamba_size is not None
        self._sessions: dict[str, Conversation] = {}
        self._parked: dict[str, ParkedRow] = {}
        self._num_closing = self._held = self._held_in_window = 0

    def open_session(self, session_id: str) -> bool:
        return self._sessions.setdefault(session_id, new := Conversation()) is new

    def close_session(self, session_id: str) -> None:
        if (session := self._sessions.get(session_id)) is None:
            return
        if session.turn is None:
            self._drop_row(session_id)
            self._num_closing -= self._sessions.pop(session_id).closing
        elif not session.closing:
            session.closing = True
            self._num_closing += 1

    def reap_sessions(self) -> None:
        """A server calls this between its steps, so it looks at no session unless one is closing."""
        if self._num_closing:
            for session_id in [name for name, session in self._sessions.items() if session.closing]:
                self.close_session(session_id)

    def session_ids(self) -> list[str]:
        return [*self._sessions]

    def new_turn(self, session_id: str, input_ids: Any, **fields: Any) -> Turn | None:
        session = self._sessions.get(session_id)
        if session is None or session.turn or session.closing:
            return None
        check(session.history or len(input_ids), "the session has no token")
        session.turn = Turn(session.history + input_ids, session_id=session_id, **fields)
        session.admitted = False
        return session.turn

    def admit(self, req: Req, tree_cache: Any) -> Tensor:
        if not isinstance(req, Turn):
            return allocation.admit(req, tree_cache)
        session = self._in_flight(req)
        check(req.prefix_indices is None, "the turn is admitted twice")
        if start := self._start_of(req):
            req.kv, req.last_node, req.lock, _ = self._unpark(req.session_id)
            self._cut(req.kv, start)
            if self._uses_tracked_states:
                self._load_state(req.kv)
            req.fill_len = req.kv.kv_allocated_len
            prefix = req.prefix_indices = self._computed(req)
        else:
            self._drop_row(req.session_id)
            prefix = allocation.admit(req, tree_cache)
        session.admitted, session.resumed = True, bool(start)
        return prefix

    def maybe_cache_unfinished_req(self, req: Req, tree_cache: Any, *, chunked: bool = False) -> None:
        if isinstance(req, Turn) and (self._in_flight(req).resumed or chunked > self._config.has_checkpoints()):
            req.prefix_indices = self._computed(req)
        else:
            release.maybe_cache_unfinished_req(req, tree_cache, chunked=chunked)

    def finish_turn(self, req: Turn, tree_cache: Any, finished_len: int | None = None) -> None:
        session, kv, prompt_len = self._in_flight(req), req.kv, len(req.origin_input_ids)
        check(kv.req_pool_idx is not None and prompt_len <= kv.kv_committed_len, "the prompt is not computed")
        if finished_len is not None:
            check(0 <= finished_len <= len(req.output_ids), "finished_len is outside the output")
            check(prompt_len + finished_len >= kv.cache_protected_len, "the turn ends inside the tree's part")
            del req.output_ids[finished_len:]
        self._park(req)
        session.history, session.turn = req.origin_input_ids + req.output_ids, None

    def retract_turn(self, req: Turn, tree_cache: Any) -> None:
        self._in_flight(req)
        check(req.prefix_indices is not None, "the turn was not admitted")
        (self._discard if req.kv.req_pool_idx is None else self._park)(req)

    def abort_turn(self, req: Turn, tree_cache: Any) -> None:
        session = self._in_flight(req)
        if req.prefix_indices is not None:
            self._discard(req)
        if session.admitted:
            self._drop_row(req.session_id)
        session.turn = None

    def release_kv_cache(self, req: Req, tree_cache: Any, is_insert: bool = True) -> None:
        check(not isinstance(req, Turn), "a turn is finished, retracted or aborted, and not released")
        release.release_kv_cache(req, tree_cache, is_insert)

    def session_records(self) -> dict[str, ReqKv]:
        return {name: row.kv for name, row in self._parked.items()}

    def session_held_tokens(self) -> int:
        return self._held

    def session_held_swa_tokens(self) -> int:
        return self._held_in_window

    def session_held_req_count(self) -> int:
        return len(self._parked)

    def session_held_mamba_slots(self) -> int:
        """With lazy tracking this waits for the device, as only the device knows which places are in use."""
        config, rows = self._config, self._parked.values()
        tracks = [each for row in rows if (each := row.kv.mamba_ping_pong_track_buffer) is not None]
        tracking = sum((each >= 0).sum() if config.enable_mamba_extra_buffer_lazy else len(each) for each in tracks)
        return int(tracking) + len(rows) * (config.mamba_size is not None)

    def _in_flight(self, req: Req) -> Conversation:
        session = self._sessions.get(req.session_id) if isinstance(req, Turn) else None
        if session is None or session.turn is not req:
            raise IllegalCallError("the request is no turn in flight")
        return session

    def _start_of(self, req: Turn) -> int:
        """Gives the position at which the turn goes on in its session's row, or 0 if it must start anew."""
        if (row := self._parked.get(req.session_id)) is None:
            return 0
        start = min(row.kv.kv_committed_len, allocation.num_tokens_of(req) - 1)
        start &= self._page_mask if self._config.resume_at_page_edge else -1
        has_its_state = self._config.mamba_size is None or start == row.state_len
        return start if has_its_state and start >= row.kv.cache_protected_len else 0

    def _computed(self, req: Req) -> Tensor:
        """Gives a copy of the row up to the last extend's length."""
        check(req.kv.req_pool_idx is not None, "the request has no row")
        slots: Tensor = self.tree_cache.req_to_token_pool.req_to_token[req.kv.req_pool_idx, : req.fill_len].long()
        return slots

    def _load_state(self, kv: Any) -> None:
        source = kv.mamba_ping_pong_track_buffer.narrow(0, kv.mamba_last_track_idx, 1)
        self.tree_cache.req_to_token_pool.mamba_pool.copy_from(source, kv.mamba_pool_idx.view(1))

    def _cut(self, kv: ReqKv, end: int) -> None:
        if end < kv.kv_allocated_len:
            end &= self._page_mask if end < kv.swa_evicted_seqlen else -1
            if (spare_from := -(-end & self._page_mask)) < kv.kv_allocated_len:
                self.tree_cache.free_kv_row(kv, [(spare_from, kv.kv_allocated_len)])
            kv.kv_allocated_len, kv.swa_evicted_seqlen = end, min(end, kv.swa_evicted_seqlen)
        kv.kv_committed_len = kv.kv_allocated_len

    def _park(self, req: Turn) -> None:
        kv, state_len = req.kv, req.kv.kv_committed_len
        self._cut(kv, allocation.num_tokens_of(req))
        if self._uses_tracked_states and (state_len := _keep_one_tracked_state(kv)):
            self._cut(kv, state_len)
        self._parked[req.session_id] = ParkedRow(kv, req.last_node, req.lock, state_len)
        self._count(kv, 1)
        req.kv, req.extend_refused = ReqKv(), False
        req.last_node = req.lock = req.prefix_indices = None

    def _unpark(self, session_id: str) -> ParkedRow:
        row = self._parked.pop(session_id)
        self._count(row.kv, -1)
        return row

    def _count(self, kv: ReqKv, sign: int) -> None:
        end = -(-kv.kv_allocated_len & self._page_mask)
        self._held += sign * (end - kv.cache_protected_len)
        self._held_in_window += sign * (end - max(kv.swa_evicted_seqlen, kv.cache_protected_len))

    def _drop_row(self, session_id: str) -> None:
        if session_id in self._parked:
            kv, node, lock, _ = self._unpark(session_id)
            self._discard(Req((), kv=kv, last_node=node, lock=lock))

    def _discard(self, req: Req) -> None:
        kv = req.kv
        req.extend_refused = kv.req_pool_idx is None  # The lifecycle releases no other request that has no row.
        if not self._config.has_checkpoints():
            kv.kv_committed_len = kv.kv_allocated_len
        release.release_kv_cache(req, self.tree_cache, is_insert=False)


def _keep_one_tracked_state(kv: ReqKv) -> int:
    """Makes the deepest tracked state within the row the latest, and gives its depth, or 0 if there is none."""
    depths = kv.mamba_last_track_seqlen, kv.mamba_prev_track_seqlen
    depth = next((each for each in depths if each and each <= kv.kv_allocated_len), 0) if depths[0] else 0
    if depth and depth != depths[0]:
        kv.mamba_next_track_idx, kv.mamba_last_track_idx = kv.mamba_last_track_idx, kv.mamba_next_track_idx
    kv.mamba_last_track_seqlen, kv.mamba_prev_track_seqlen = depth or None, None
    return depth


CLASSES = {SessionConfig.component: SessionLifecycle}
