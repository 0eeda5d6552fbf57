"""A backend's stack with sessions, and what their clients know of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

from kvconform.conformance.lifecycle.server import Server, num_tokens
from kvconform.contract import Backend
from kvconform.contract.caches.requests import Req
from kvconform.contract.lifecycle.session import SessionConfig, SessionLifecycle, Turn


def row_name(session_id: str) -> str:
    """The name under which the observations list a session's parked row among the requests."""
    return f"session {session_id}"


@dataclass
class Flight:
    """A turn in flight."""

    session: str
    retractions: int = 0
    """How often its row has been parked."""


class SessionServer(Server):
    lifecycle: SessionLifecycle

    def __init__(self, backend: Backend, config: SessionConfig) -> None:
        super().__init__(backend, config)
        self.turns: dict[str, Flight] = {}
        self.computed: dict[str, int] = {}
        """For each session, how many tokens its latest turn had computed when it left its row."""
        self._contents: dict[str, Req] = {}
        """For each session, a request with the tokens that its parked row must read back."""

    def turn(self, name: str) -> Turn:
        """The backend refuses a request that is no turn."""
        return cast(Turn, self.request(name))

    @contextmanager
    def parking(self, name: str, finished_len: int | None = None) -> Iterator[None]:
        """Surrounds a call that parks a turn's row.

        An overlapping scheduler has launched one more step by then. With speculation that step has a slot for the last
        token, and computes it, but neither commits it nor tracks its state.
        """
        req, kv = self.request(name), self.request(name).kv
        has_row, committed = kv.req_pool_idx is not None, kv.kv_committed_len
        tokens = [*req.origin_input_ids, *req.output_ids[:finished_len]]
        if has_row and committed < num_tokens(req) <= kv.kv_allocated_len:
            kv.kv_committed_len, tracks, self.tracks = num_tokens(req), self.tracks, False
            self.compute({name: committed})
            kv.kv_committed_len, self.tracks = committed, tracks
        yield
        del self.live[name]
        if has_row:
            flight = self.turns[name]
            flight.retractions += 1
            self.computed[flight.session] = committed
            self._contents[flight.session] = Req(tokens, [], req.extra_key, req.cache_salt)

    @contextmanager
    def with_parked_rows(self) -> Iterator[None]:
        """Lists each parked row as a live request, so that it is observed and read back like one."""
        names = []
        for session_id, kv in sorted(self.lifecycle.session_records().items()):
            names.append(name := row_name(session_id))
            self.requests[name] = self.live[name] = req = self._contents.get(session_id, Req([]))
            req.kv = kv
        try:
            yield
        finally:
            for name in names:
                del self.live[name]
                self.forget(name)
