"""Streaming sessions: the reach of the generated cases, and corners that those leave out."""

from array import array
from itertools import pairwise

import pytest

from kvconform.backends import load_backend
from kvconform.conformance.lifecycle.session.family import FAMILY
from kvconform.contract import IllegalCallError
from kvconform.contract.lifecycle.session import SessionConfig
from kvconform.devices import counting
from kvconform.engine.plan import plan
from kvconform.engine.runner import run, with_results
from kvconform.reference.backend import REFERENCE

BACKENDS = [REFERENCE, load_backend("torch", "cpu")]
CONFIG = SessionConfig(size=32, page_size=4, max_requests=2, max_context_len=32)


def prefilled(backend, length):
    """Gives a stack, and the first turn of its session `s`, which has shared its prompt."""
    stack = backend.create(CONFIG)
    stack.open_session("s")
    turn = stack.new_turn("s", array("q", range(length)))
    stack.admit(turn, stack.tree_cache)
    stack.alloc_for_extend([turn], [length], stack.tree_cache)
    stack.maybe_cache_unfinished_req(turn, stack.tree_cache)
    return stack, turn


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
def test_a_turn_never_rewinds_into_the_trees_part(backend):
    stack, turn = prefilled(backend, 8)
    cache = stack.tree_cache
    stack.finish_turn(turn, cache)
    again = stack.new_turn("s", array("q"))
    assert stack.admit(again, cache).tolist() == [4, 5, 6, 7]
    assert (again.kv.req_pool_idx, cache.protected_size(), cache.evictable_size()) == (None, 4, 4)


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
def test_a_turn_of_another_stack_is_refused(backend):
    (stack, _), (_, stranger) = prefilled(backend, 5), prefilled(backend, 5)
    with pytest.raises(IllegalCallError, match="in flight"):
        stack.abort_turn(stranger, stack.tree_cache)
    assert stack.tree_cache.protected_size() == 4


def test_parking_and_resuming_do_not_wait_for_the_device():
    backend = load_backend("torch", "sim-cuda")
    stack, turn = prefilled(backend, 9)
    with counting(backend.device) as counts:
        stack.finish_turn(turn, stack.tree_cache)
        stack.admit(stack.new_turn("s", array("q")), stack.tree_cache)  # It frees the page of the last token.
    assert counts.waits == []
    assert stack.tree_cache.token_to_kv_pool_allocator.available_size() == 24


def test_the_standard_sweep_aborts_a_turn_in_each_of_its_states():
    case = next(case for case in FAMILY.cases() if case.id.endswith("sweep/every-interruption"))
    seen = set()
    for scenario in plan(case, 0, REFERENCE).scenarios[::2]:
        calls = with_results(run(scenario, REFERENCE, None), REFERENCE, every_state=True).calls
        for earlier, call in pairwise(calls):
            if call.operation.op == "abort_turn":
                state, name = earlier.state, call.operation.req
                seen.add((name in state["rows"], name in state["requests"], state["held"]["rows"]))
    assert seen == {(False, False, 0), (False, False, 1), (True, False, 0), (True, True, 0)}
