"""lifecycle.session: between two turns of a conversation, its session holds the row, the lock and the states."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kvconform.contract.caches.requests import Req, ReqKv
from kvconform.contract.lifecycle.session import SessionConfig, Turn
from kvconform.reference import lifecycle
from kvconform.reference.caches.rows import page_align_floor, row_of
from kvconform.reference.lifecycle.session import preconditions


@dataclass
class Session:
    """One conversation."""

    tokens: list[int] = field(default_factory=list)
    """The input and the output of its finished turns."""
    is_closing: bool = False
    turn: Turn | None = None
    """The turn in flight."""
    turn_has_run: bool = False
    """The turn in flight has been admitted, so the row may hold its tokens."""
    turn_has_resumed: bool = False
    """The latest admission lent the turn a parked row."""
    parked: Req | None = None
    """A stand-in request that holds the parked row, with its lock and its states."""
    state_len: int | None = None
    """The depth of the Mamba state from which the parked row can go on, if it has such a state."""


class SessionLifecycle(lifecycle.Lifecycle):
    """A stack with sessions. A row always has one holder, which is a request or a session's stand-in for one."""

    def __init__(self, config: SessionConfig, create: Callable[..., Any], kvcache: Any = None) -> None:
        super().__init__(config, create, kvcache)
        self.config = config
        self.sessions: dict[str, Session] = {}

    # Sessions

    def open_session(self, session_id: str) -> bool:
        """Opens an empty session, unless the id is in use. Rules: session.open."""
        if session_id in self.sessions:
            return False
        self.sessions[session_id] = Session()
        return True

    def close_session(self, session_id: str) -> None:
        """Frees the session's row and forgets it, or marks it if a turn is in flight. Rules: session.close."""
        session = self.sessions.get(session_id)
        if session is None:
            return
        session.is_closing = True
        if session.turn is None:
            self._free_parked_row(session)
            del self.sessions[session_id]

    def reap_sessions(self) -> None:
        """Tries again to close each marked session. Rules: session.close."""
        for session_id, session in list(self.sessions.items()):
            if session.is_closing:
                self.close_session(session_id)

    def session_ids(self) -> list[str]:
        """Lists the sessions, the oldest first. Rules: session.open, session.close."""
        return list(self.sessions)

    # Turns

    def new_turn(self, session_id: str, input_ids: Any, **fields: Any) -> Turn | None:
        """Makes a request of the session's tokens and these, if the session can take one. Rules: session.turn."""
        session = self.sessions.get(session_id)
        if session is None or session.is_closing or session.turn is not None:
            return None
        tokens = array("q", [*session.tokens, *input_ids])
        preconditions.new_turn(tokens)
        session.turn, session.turn_has_run = Turn(tokens, session_id=session_id, **fields), False
        return session.turn

    def admit(self, req: Req, tree_cache: Any) -> Tensor:
        """Lends a turn its session's parked row. Any other request matches in the tree. Rules: session.resume."""
        if not isinstance(req, Turn):
            return lifecycle.admit(req, tree_cache)
        session = self._session_of(req)
        preconditions.admit(req)
        length = self._reusable_length(session, req)
        if length == 0:
            self._free_parked_row(session)
            slots = lifecycle.admit(req, tree_cache)
        else:
            assert session.parked is not None
            _hand_over(session.parked, req)
            session.parked = None
            self._rewind(req.kv, length)
            if self._resumes_from_a_tracked_state(req.kv):
                self._load_tracked_state(req.kv)
            slots = row_of(req.kv, tree_cache.req_to_token_pool)
            req.prefix_indices, req.fill_len = slots.clone(), length
        session.turn_has_run, session.turn_has_resumed = True, length > 0
        return slots

    def maybe_cache_unfinished_req(self, req: Req, tree_cache: Any, *, chunked: bool = False) -> None:
        """Makes the row the next prefix. Of all turns, only one that matched in the tree shares its row.

        Where the `checkpoint_rule` is "two_calls", it does so only after its last chunk.

        Rules: session.share.
        """
        if isinstance(req, Turn):
            waits_for_last_chunk = chunked and not self.config.has_checkpoints()
            if self._session_of(req).turn_has_resumed or waits_for_last_chunk:
                req.prefix_indices = row_of(req.kv, tree_cache.req_to_token_pool)[: req.fill_len]
                return
        lifecycle.maybe_cache_unfinished_req(req, tree_cache, chunked=chunked)

    def finish_turn(self, req: Turn, tree_cache: Any, finished_len: int | None = None) -> None:
        """Keeps the turn's tokens up to its end, and parks their row. Rules: session.finish, session.turn."""
        session = self._session_of(req)
        finished_len = len(req.output_ids) if finished_len is None else finished_len
        preconditions.finish(req, finished_len)
        del req.output_ids[finished_len:]
        self._park(session, req)
        session.tokens, session.turn = [*req.origin_input_ids, *req.output_ids], None

    def retract_turn(self, req: Turn, tree_cache: Any) -> None:
        """Parks the turn's row. A turn with no row yet gives up its match. Rules: session.retract."""
        session = self._session_of(req)
        preconditions.retract(req)
        if req.kv.req_pool_idx is None:
            self._free_all_of(req)
        else:
            self._park(session, req)

    def abort_turn(self, req: Turn, tree_cache: Any) -> None:
        """Forgets the turn, and frees the row that it has run on, parked or not. Rules: session.abort."""
        session = self._session_of(req)
        if req.prefix_indices is not None:
            self._free_all_of(req)
        elif session.turn_has_run:
            self._free_parked_row(session)
        session.turn = None

    def release_kv_cache(self, req: Req, tree_cache: Any, is_insert: bool = True) -> None:
        """Releases a request that is no turn. Rules: lifecycle.release."""
        preconditions.release(req)
        lifecycle.release_kv_cache(req, tree_cache, is_insert)

    # Accounts

    def session_records(self) -> dict[str, ReqKv]:
        """Gives the record of each parked row. Rules: session.held."""
        return {name: session.parked.kv for name, session in self.sessions.items() if session.parked is not None}

    def session_held_tokens(self) -> int:
        """Counts the parked slots after the tree's part, to the end of the last page. Rules: session.held."""
        return sum(self._page_end(kv.kv_allocated_len) - kv.cache_protected_len for kv in self._records())

    def session_held_swa_tokens(self) -> int:
        """Counts those of them that still have window slots. Rules: session.held."""
        return sum(
            self._page_end(kv.kv_allocated_len) - max(kv.cache_protected_len, kv.swa_evicted_seqlen)
            for kv in self._records()
        )

    def session_held_req_count(self) -> int:
        """Counts the parked rows. Rules: session.held."""
        return len(self._records())

    def session_held_mamba_slots(self) -> int:
        """Counts the parked states and tracking slots. An unused tracking place has none. Rules: session.held."""
        tensors = [each for kv in self._records() for each in (kv.mamba_pool_idx, kv.mamba_ping_pong_track_buffer)]
        return sum(int((slots != -1).sum()) for slots in tensors if slots is not None)

    def _records(self) -> list[ReqKv]:
        return list(self.session_records().values())

    # Rows

    def _session_of(self, req: Turn) -> Session:
        preconditions.in_flight(req, [session.turn for session in self.sessions.values()])
        return self.sessions[req.session_id]

    def _reusable_length(self, session: Session, req: Turn) -> int:
        """Gives the length from which the turn can go on in the parked row, or 0 if it cannot use that row."""
        if session.parked is None:
            return 0
        kv = session.parked.kv
        # The last token is always computed, since sampling needs its output.
        length = min(kv.kv_committed_len, len(req.origin_input_ids) + len(req.output_ids) - 1)
        if self.config.resume_at_page_edge:
            length = page_align_floor(length, self.config.page_size)
        if length < kv.cache_protected_len:  # The turn would write to the tree's slots.
            return 0
        if kv.mamba_pool_idx is not None and length != session.state_len:  # A state cannot be rewound.
            return 0
        return length

    def _rewind(self, kv: ReqKv, length: int) -> None:
        """Cuts the row to at most this length. A page that still has a token stays."""
        if kv.swa_evicted_seqlen > length:  # The next token cannot go into a page that has lost its window slots.
            length = page_align_floor(length, self.config.page_size)
        self.tree_cache.free_kv_row(kv, [(self._page_end(length), kv.kv_allocated_len)])
        kv.kv_committed_len = kv.kv_allocated_len = min(kv.kv_allocated_len, length)
        kv.swa_evicted_seqlen = min(kv.swa_evicted_seqlen, length)

    def _park(self, session: Session, req: Turn) -> None:
        session.state_len = req.kv.kv_committed_len
        self._rewind(req.kv, len(req.origin_input_ids) + len(req.output_ids))
        if self._resumes_from_a_tracked_state(req.kv):
            session.state_len = self._end_at_tracked_state(req.kv)
        session.parked = Req([])
        _hand_over(req, session.parked)
        req.prefix_indices, req.extend_refused = None, False

    def _resumes_from_a_tracked_state(self, kv: ReqKv) -> bool:
        """A verify step leaves the running state wherever its drafts were accepted, and not where the turn ends."""
        return kv.mamba_pool_idx is not None and self.config.speculative

    def _end_at_tracked_state(self, kv: ReqKv) -> int | None:
        """Cuts the row at the latest state that was tracked within it, if there is one, and gives that depth.

        Rules: session.state.
        """
        latest, previous = kv.mamba_last_track_seqlen, kv.mamba_prev_track_seqlen
        if latest is not None and latest > kv.kv_allocated_len:
            latest = None
            if previous is not None and previous <= kv.kv_allocated_len:
                latest = previous
                kv.mamba_last_track_idx, kv.mamba_next_track_idx = kv.mamba_next_track_idx, kv.mamba_last_track_idx
        kv.mamba_last_track_seqlen, kv.mamba_prev_track_seqlen = latest, None
        if latest is not None:
            self._rewind(kv, latest)
        return latest

    def _load_tracked_state(self, kv: ReqKv) -> None:
        """Makes the latest tracked state the running one. Rules: session.state."""
        assert kv.mamba_pool_idx is not None
        assert kv.mamba_ping_pong_track_buffer is not None
        tracked = kv.mamba_ping_pong_track_buffer[kv.mamba_last_track_idx]
        self.tree_cache.req_to_token_pool.mamba_pool.copy_from(tracked.reshape(1), kv.mamba_pool_idx.reshape(1))

    def _free_parked_row(self, session: Session) -> None:
        if session.parked is not None:
            self._free_all_of(session.parked)
            session.parked = None

    def _free_all_of(self, req: Req) -> None:
        """Frees the request's own slots, its lock, its states and its row. The tree gets none of them."""
        if req.kv.req_pool_idx is None:
            req.extend_refused = True
        elif not self.config.has_checkpoints():  # Up to SGLang 0.5.21, the spare slots go in one piece with the rest.
            req.kv.kv_committed_len = req.kv.kv_allocated_len
        lifecycle.release_kv_cache(req, self.tree_cache, is_insert=False)

    def _page_end(self, length: int) -> int:
        return lifecycle.kv_to_page_num(length, self.config.page_size) * self.config.page_size


def _hand_over(giver: Req, taker: Req) -> None:
    """Moves the row, the states and the lock."""
    taker.kv, taker.last_node, taker.lock = giver.kv, giver.last_node, giver.lock
    giver.kv, giver.last_node, giver.lock = ReqKv(), None, None


CLASSES = {SessionConfig.component: SessionLifecycle}
