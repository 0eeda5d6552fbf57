"""Streaming sessions: a row that outlives its request, so that a conversation's next turn computes only its own tokens.

A *turn* is a request of a session. It is *in flight* from `new_turn` until `finish_turn` or `abort_turn`. A row that a
session holds while no turn runs on it is *parked*.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from kvconform.contract.caches.requests import Req, ReqKv
from kvconform.contract.lifecycle import Lifecycle, LifecycleConfig


class SessionConfig(LifecycleConfig, frozen=True, kw_only=True):
    """The config of a stack that also serves streaming sessions."""

    component = "lifecycle.session"
    resume_at_page_edge: bool = False
    """If set, a turn reuses only the whole pages of its session's row, as SGLang does on Ascend."""


@dataclass(eq=False, kw_only=True)
class Turn(Req):
    """A request of a session. Its `origin_input_ids` start with the tokens of the session's finished turns."""

    session_id: str


class SessionLifecycle(Lifecycle, Protocol):
    """A stack with sessions. It also serves requests that have none.

    A turn is admitted, grown and shared with the lifecycle's calls, and `admit` lends it the session's parked row. It
    gives that up through `finish_turn`, `retract_turn` or `abort_turn`, and never through `release_kv_cache`.
    """

    def open_session(self, session_id: str) -> bool:
        """Opens a session with no tokens and no row. It gives False, and changes nothing, if the id is in use."""

    def close_session(self, session_id: str) -> None:
        """Frees all that the session holds and forgets it. With a turn in flight, it only marks it as closing."""

    def reap_sessions(self) -> None:
        """Closes each closing session that has no turn in flight, in the order of their opening."""

    def session_ids(self) -> list[str]:
        """Lists the open sessions, the closing ones too, in the order of their opening."""

    def new_turn(self, session_id: str, input_ids: Any, **fields: Any) -> Turn | None:
        """Makes the request that appends these tokens, an `array("q")`. `fields` are those of `new_request`.

        It gives None, and changes nothing, if the session is unknown, is closing or has a turn in flight.
        """

    def finish_turn(self, req: Turn, tree_cache: Any, finished_len: int | None = None) -> None:
        """Ends the turn after so many output tokens, by default all. The session keeps its tokens and parks its row.

        Every position of those tokens that has a slot counts as computed, so a speculative caller must have run the
        step that computes the last token.
        """

    def retract_turn(self, req: Turn, tree_cache: Any) -> None:
        """Parks the row of an admitted turn. The turn stays in flight, and is admitted again later."""

    def abort_turn(self, req: Turn, tree_cache: Any) -> None:
        """Ends the turn and drops its tokens. If it has been admitted, the session loses its row too."""

    def session_records(self) -> Mapping[str, ReqKv]:
        """Gives the record of each parked row, by its session. A caller only reads them."""

    def session_held_tokens(self) -> int:
        """Counts the slots of the parked rows that the tree does not own, in whole pages."""

    def session_held_swa_tokens(self) -> int:
        """Counts their window slots likewise. Only a stack with a window is asked."""

    def session_held_req_count(self) -> int:
        """Counts the parked rows."""

    def session_held_mamba_slots(self) -> int:
        """Counts the state slots and the tracking slots of the parked rows."""
