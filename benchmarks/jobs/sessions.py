"""Streaming sessions."""

from array import array
from typing import Any

from torch import Tensor

from kvconform.benchmarks.job import Job, Trial, create
from kvconform.contract import Backend
from kvconform.contract.lifecycle.session import SessionConfig

PAGE = 64


def _resume(backend: Backend, size: int) -> Trial:
    """The turn adds a token, and the retraction parks the row as it was. So every round does the same work."""
    length = size + PAGE
    stack = create(backend, SessionConfig(size=length, page_size=PAGE, max_requests=1, max_context_len=length))
    cache = stack.tree_cache
    stack.open_session("s")
    first = stack.new_turn("s", array("q", range(size)))
    stack.admit(first, cache)
    stack.alloc_for_extend([first], [size], cache)
    stack.finish_turn(first, cache)
    turn = stack.new_turn("s", array("q", [0]))

    def observe(prefix: Tensor) -> list[Any]:
        return [prefix, stack.session_held_tokens()]

    return Trial(lambda: stack.admit(turn, cache), observe, restore=lambda: stack.retract_turn(turn, cache))


def _turns(backend: Backend, size: int) -> Trial:
    """Each turn adds nothing and computes its last token again, so the rows keep their length."""
    config = SessionConfig(size=(size + 1) * 4 * PAGE, page_size=PAGE, max_requests=size, max_context_len=4 * PAGE)
    stack, names, length = create(backend, config), [*map(str, range(size))], 3 * PAGE + 7
    cache = stack.tree_cache

    def serve(tokens: range) -> Any:
        turns = [stack.new_turn(name, array("q", tokens)) for name in names]
        for turn in turns:
            stack.admit(turn, cache)
        slots = stack.alloc_for_extend(turns, [length] * size, cache)
        for turn in turns:
            stack.finish_turn(turn, cache)
        return slots

    for name in names:
        stack.open_session(name)
    serve(range(length))
    return Trial(lambda: serve(range(0)), lambda slots: [slots, stack.session_held_tokens()])


JOBS = [
    Job("lifecycle.session/resume", "resume a row of {} tokens", 32768, _resume),
    Job("lifecycle.session/turns", "resume, extend and park {} sessions", 64, _turns),
]
