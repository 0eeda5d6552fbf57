"""Faults against the rules of streaming sessions, and the kinds of bug that public reports show in them."""

from collections.abc import Callable
from typing import Any

from kvconform.faults.fault import Call, Fault, Hook, against, alone, configured, first, kind, near, skipped, then

_SESSION = "lifecycle.session"


def _session(call: Call) -> Any:
    """The session of the turn that is the call's first argument."""
    return call.subject._sessions[call[0].session_id]


def _without(name: Callable[[Any], tuple[Any, str]], when: Callable[[Call], object] = lambda _: True) -> Hook:
    """During the call, one method of a part does nothing. `name` gives the part and the method from the cache."""

    def hook(call: Call) -> Any:
        if not when(call):
            return call()
        part, method = name(call.subject.tree_cache)
        setattr(part, method, lambda *_, **__: None)
        try:
            return call()
        finally:
            delattr(part, method)

    return hook


def _slots(cache: Any) -> tuple[Any, str]:
    return cache, "free_kv_row"


def _lock(cache: Any) -> tuple[Any, str]:
    return cache, "dec_lock_ref"


def _keeps_the_tokens(call: Call, _: None) -> None:
    _session(call).history = call[0].origin_input_ids + call[0].output_ids


def _refusal_ends_the_flight(call: Call, turn: Any) -> None:
    if turn is None and call[0] in call.subject._sessions:
        call.subject._sessions[call[0]].turn = None


def _frees_at_once(call: Call) -> None:
    if (session := call.subject._sessions.get(call[0])) and session.turn and (kv := session.turn.kv).kv_allocated_len:
        call.subject.tree_cache.free_kv_row(kv, [(kv.cache_protected_len, kv.kv_allocated_len)])


def _parks_first(call: Call) -> None:
    if call[0].prefix_indices is not None:
        call.subject.retract_turn(*call.args)
        _session(call).admitted = False


def _stays_in_flight(call: Call) -> None:
    if _session(call).admitted:
        call()


def _frees_the_partial_page(call: Call) -> None:
    kv, end = call.args
    if end < kv.kv_allocated_len:
        call.subject.tree_cache.free_kv_row(kv, [(end, kv.kv_allocated_len)])
        kv.kv_allocated_len = end
    call()


def _cuts_inside_a_dead_page(call: Call) -> None:
    kv, end = call.args
    if end < kv.swa_evicted_seqlen:
        call(kv, -(-end & call.subject._page_mask))
        kv.kv_committed_len = kv.kv_allocated_len = kv.swa_evicted_seqlen = end
    else:
        call()


def _keeps_the_cursor(call: Call) -> None:
    cursor = call[0].swa_evicted_seqlen
    call()
    call[0].swa_evicted_seqlen = cursor


def _protects_the_whole_row(call: Call, prefix: Any) -> None:
    call[0].kv.cache_protected_len = len(prefix)


def _counts_lent_rows(call: Call) -> int:
    turns = [each.turn for each in call.subject._sessions.values() if each.turn and each.resumed]
    return int(call() + sum(turn.kv.kv_allocated_len - turn.kv.cache_protected_len for turn in turns))


def _ignores_the_depth(call: Call) -> Any:
    row = call.subject._parked.get(call[0].session_id)
    return call() or (row and min(row.kv.kv_committed_len, len(call[0].origin_input_ids) - 1))


def _in(case: str, name: str, text: str, /, **hooks: Hook) -> Fault:
    return near(case, kind(name, _SESSION, text, **hooks))


_ROW, _ABORT, _TRIM = "story/a-row-outlives", "story/an-abort", "story/an-overshoot"
_WINDOW = "story/a-turn-that-ends"

# fmt: off
FAULTS = [
    against("session.open", _SESSION, "An id that is in use is accepted.", open_session=lambda call: call() or True),
    against("session.turn", _SESSION, "The next turn lacks the last output token.",
        finish_turn=then(lambda call, _: _session(call).history.pop())),
    against("session.resume", _SESSION, "Every turn matches anew.", _start_of=lambda _: 0),
    against("session.share", _SESSION, "A later turn shares its row too.",
        maybe_cache_unfinished_req=first(lambda call: setattr(_session(call), "resumed", False))),
    near(_TRIM, alone("session.finish", _SESSION, "The tokens after the turn's end keep their slots.",
        finish_turn=lambda call: call(*call.args[:2], None))),
    near("story/a-retracted", against("session.retract", _SESSION, "A retraction frees the row.",
        retract_turn=lambda call: call.subject._discard(call[0]))),
    near(_ABORT, against("session.abort", _SESSION, "An abort parks the row.",
        abort_turn=first(_parks_first))),
    near("story/after-a-verify", against("session.state", _SESSION, "A turn goes on from the running state.",
        _load_state=skipped)),
    near("story/a-close", against("session.close", _SESSION, "A close that has waited never comes.",
        reap_sessions=skipped)),
    alone("session.held", _SESSION, "A partly filled page counts by its tokens.",
        session_held_tokens=lambda call: sum(
            kv.kv_allocated_len - kv.cache_protected_len for kv in call.subject.session_records().values())),

    _in(_ROW, "session-close-leaks-slots", "A close frees none of the row's slots.", close_session=_without(_slots)),
    _in(_ROW, "session-close-keeps-lock", "A close leaves the first turn's lock.", close_session=_without(_lock)),
    _in(_ROW, "session-close-keeps-row", "A close leaves the row taken.",
        close_session=_without(lambda cache: (cache.req_to_token_pool, "free"))),
    _in("story/the-state", "session-close-keeps-states", "A close leaves the state and the tracking slots taken.",
        close_session=_without(lambda cache: (cache.req_to_token_pool, "free_mamba_cache"))),
    _in("story/a-close", "session-closed-in-flight", "A close frees the row under a running turn.",
        close_session=first(_frees_at_once)),
    _in(_ABORT, "first-turn-abort-keeps-lock", "The abort of a first turn leaves its lock.",
        abort_turn=_without(_lock, lambda call: not _session(call).resumed)),
    _in(_ABORT, "later-turn-abort-leaks", "The abort of a later turn frees none of the row's slots.",
        abort_turn=_without(_slots, lambda call: _session(call).resumed)),
    _in(_ABORT, "aborted-turn-remembered", "An aborted turn's tokens open the next prompt.",
        abort_turn=then(_keeps_the_tokens)),
    _in(_ABORT, "waiting-abort-drops-row", "The abort of a turn that never ran frees the parked row.",
        abort_turn=first(lambda call: setattr(_session(call), "admitted", True))),
    _in(_ABORT, "waiting-abort-stays-in-flight", "After the abort of a waiting turn, the session stays busy.",
        abort_turn=_stays_in_flight),
    _in("sweep/", "refusal-ends-the-turn", "A refused turn marks the session as idle.",
        new_turn=then(_refusal_ends_the_flight)),
    _in("sweep/", "retraction-remembered", "A retraction adds the unfinished turn to the session's tokens.",
        retract_turn=then(_keeps_the_tokens)),
    _in(_TRIM, "session-spare-tail-leaks", "A finish cuts the row and does not free its speculative tail.",
        finish_turn=_without(_slots)),
    _in(_TRIM, "rewound-tail-leaks", "A resume cuts the row and does not free the page after the cut.",
        admit=_without(_slots)),
    _in(_TRIM, "rewind-frees-a-live-page", "A cut inside a page frees that page too.", _cut=_frees_the_partial_page),
    _in(_WINDOW, "rewind-splits-a-dead-page", "A cut before the window stays inside its page.",
        _cut=_cuts_inside_a_dead_page),
    _in(_WINDOW, "rewind-keeps-window-cursor", "A cut leaves `swa_evicted_seqlen` past the row's end.",
        _cut=_keeps_the_cursor),
    _in(_ROW, "resumed-row-counted-as-the-trees", "A resume takes the whole row for the tree's part.",
        admit=then(_protects_the_whole_row)),
    _in(_ROW, "lent-row-counted-twice", "A row counts as held while a turn runs on it.",
        session_held_tokens=_counts_lent_rows),
    _in(_WINDOW, "held-window-ignores-slide", "The held window slots include those that have slid out.",
        session_held_swa_tokens=lambda call: call.subject.session_held_tokens()),
    _in("sweep/", "session-chunk-restarts", "A turn's chunk does not become the next prefix.",
        maybe_cache_unfinished_req=lambda call: None if call.kwargs.get("chunked") else call()),
    _in("defect/session-rewinds", "rewind-keeps-state", "A turn resumes a row whose Mamba state has seen other tokens.",
        _start_of=lambda call: _ignores_the_depth(call) or 0),
    _in("story/on-ascend", "resume-inside-a-page", "A turn resumes inside a page where only whole pages may be reused.",
        new=configured(resume_at_page_edge=False)),
]
# fmt: on
