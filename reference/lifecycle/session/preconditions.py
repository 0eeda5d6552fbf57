"""What makes a call on a session's turn legal. Each function raises IllegalCallError or does nothing."""

from collections.abc import Sequence

from kvconform.contract.caches.requests import Req
from kvconform.contract.lifecycle.session import Turn
from kvconform.reference.preconditions import require, require_within


def new_turn(tokens: Sequence[int]) -> None:
    require(len(tokens) > 0, "the first turn of a session needs a token")


def in_flight(req: Req, turns: Sequence[Turn | None]) -> None:
    require(req in turns, "the request is not a session's turn in flight")


def admit(req: Turn) -> None:
    require(req.prefix_indices is None, "the turn is admitted already")


def finish(req: Turn, finished_len: int) -> None:
    """The turn has computed its prompt, and ends within its output and after the tree's part of its row."""
    prompt_len, kv = len(req.origin_input_ids), req.kv
    require(kv.req_pool_idx is not None and kv.kv_committed_len >= prompt_len, "the turn has not computed its prompt")
    require_within([finished_len], max(kv.cache_protected_len - prompt_len, 0), len(req.output_ids), "finished_len")


def retract(req: Turn) -> None:
    require(req.prefix_indices is not None, "the turn is not admitted")


def release(req: Req) -> None:
    require(not isinstance(req, Turn), "a turn ends with finish_turn, retract_turn or abort_turn")
