"""The known defects of SGLang's streaming sessions."""

from typing import Any

import msgspec

from kvconform.conformance.lifecycle.session.server import row_name
from kvconform.conformance.upstream.defect import LAST, Defect, Moment

_SESSION = ["lifecycle.session"]


def _concerns_a_retracted_turn(at: Moment) -> bool:
    retracted = {name: turn["session"] for name, turn in at.state["turns"].items() if turn["retractions"]}
    if at.named("new_turn", "close_session"):
        return at.call.session in retracted.values()
    if at.named("reap_sessions"):
        return any(each.op == "close_session" and each.session in retracted.values() for each in at.back_to())
    return at.named("retract_turn", "abort_turn") and at.call.req in retracted


def _is_refused_beside_a_row(at: Moment) -> bool:
    if not at.named("new_turn"):
        return False
    turns = [name for name, turn in at.state["turns"].items() if turn["session"] == at.call.session]
    return any(name in at.state["requests"] for turn in turns for name in (turn, row_name(at.call.session)))


def _resume(at: Moment) -> tuple[int, int] | None:
    """If SGLang resumes a parked row in this call, gives the length that it reuses and the length that was computed."""
    turn = at.state["turns"].get(at.call.req) if at.named("admit") else None
    row: Any = turn and at.state["requests"].get(row_name(turn["session"]))
    if turn is None or row is None:
        return None
    length, page = min(row["committed"], turn["tokens"] - 1), at.config.page_size
    if at.config.resume_at_page_edge and page > 1:
        length -= length % page
        if length < max(row["protected"], 1):
            return None
    return length, at.state["computed"][turn["session"]]


def _needs_a_tracked_state(at: Moment) -> bool:
    parks = at.named("finish_turn", "retract_turn") and at.config.mamba_track_interval
    return bool(at.config.mamba_size and at.config.speculative and (parks or _resume(at)))


def _rewinds_past_its_state(at: Moment) -> bool:
    resume = _resume(at) if at.config.mamba_size and not at.config.speculative else None
    return resume is not None and resume[0] != resume[1]


DEFECTS = [
    Defect(
        "session-retraction-ends-the-turn",
        "A session takes the retraction of its turn for a finish. It then accepts a second turn, keeps the tokens of "
        "the first even if that is aborted, and from 1.0.1 on can be closed while that turn runs.",
        ("0.5.19", LAST),
        _SESSION,
        ["session.turn", "session.close", "session.resume", "session.abort", "session.finish"],
        "a turn that has been retracted is aborted or retracted again, or its session gets a new turn or is closed",
        _concerns_a_retracted_turn,
        shows_later=True,
    ),
    Defect(
        "session-refusal-ends-the-turn",
        "The match of a refused turn marks its session as idle, so a third turn is accepted beside the one in flight.",
        ("0.5.19", "0.5.23"),
        _SESSION,
        ["session.turn", "session.close"],
        "a session that has a row and a turn in flight gets another turn",
        _is_refused_beside_a_row,
        shows_later=True,
    ),
    Defect(
        "session-resumes-a-verified-state",
        "With speculation, a turn goes on from the Mamba state that the last verify step left, at whatever depth.",
        ("0.5.19", "0.5.23"),
        _SESSION,
        ["session.resume", "session.state", "session.finish", "session.retract", "states.depth"],
        "a turn of a speculative stack with Mamba states finds a parked row, or parks one with a tracked state",
        _needs_a_tracked_state,
        config_instead=lambda config: (
            msgspec.structs.replace(config, speculative=False) if config.mamba_size else config
        ),
    ),
    Defect(
        "session-rewinds-past-its-state",
        "A rewind of a session's row leaves its Mamba state as it is, so the state sees some tokens twice.",
        ("0.5.19", LAST),
        _SESSION,
        ["session.resume"],
        "a turn resumes a row with a Mamba state before the length that was computed, as after an empty input or at a "
        "page edge",
        _rewinds_past_its_state,
    ),
    Defect(
        "session-resumes-an-empty-row",
        "A turn that can reuse no token still gets its session's row, and the request table then asserts.",
        ("0.5.19", LAST),
        _SESSION,
        ["session.resume"],
        "a turn would resume a parked row at length 0, as when it adds nothing to a session of one token",
        lambda at: (resume := _resume(at)) is not None and resume[0] == 0,
    ),
    Defect(
        "session-frees-an-unused-place",
        "With lazy tracking, a session counts the -1 of an unused tracking place as a state slot, and frees it as one.",
        ("0.5.19", "0.5.21"),
        _SESSION,
        ["session.held", "session.abort", "session.close"],
        "a turn of a stack with lazy tracking gives up its row",
        lambda at: at.config.enable_mamba_extra_buffer_lazy and at.named("finish_turn", "retract_turn", "abort_turn"),
        config_instead=lambda config: msgspec.structs.replace(config, enable_mamba_extra_buffer_lazy=False),
    ),
]
