"""A workload on one backend, with its figures. With a reference, the two run in lockstep."""

import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch

from kvconform.adapters.sglang.caches.direct import Direct
from kvconform.conformance.caches import operations as cache_op
from kvconform.conformance.caches import rules as cache_rules
from kvconform.conformance.lifecycle import operations as op
from kvconform.conformance.lifecycle import rules
from kvconform.conformance.lifecycle.components import observe_lengths
from kvconform.conformance.lifecycle.server import Server
from kvconform.contract import Backend
from kvconform.contract.caches.configs import CacheConfig
from kvconform.contract.lifecycle import Lifecycle, LifecycleConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Operation, State
from kvconform.engine.context import Context, IndexForm
from kvconform.engine.errors import BadInputError, BrokenRuleError, Difference, UnsupportedError, expect
from kvconform.engine.runner import raised
from kvconform.engine.scenario import Call, Move, Session, Step
from kvconform.engine.values import Indices, Value, difference, within
from kvconform.scheduling.requests import Request
from kvconform.scheduling.scheduler import Job, Policy, Scheduler

Requests = Iterable[tuple[int, Request]]
"""Each with its line number."""
Note = Callable[[Step, int], None]
"""Is told of each step before it is made, and of the length of the request that it brings, if any."""


@dataclass
class Figures:
    requests: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0
    """Of each request's first match. A match after a retraction does not count."""
    evicted_tokens: int = 0
    retractions: int = 0
    seconds: float = 0.0
    """Wall time inside the backend's calls, with a wait for its device after each."""


def _timed(call: Callable[..., Any], device: torch.device, figures: Figures) -> Callable[..., Any]:
    synchronize = torch.get_device_module(device).synchronize

    def timed(*arguments: Any, **named: Any) -> Any:
        start = time.perf_counter()
        try:
            return call(*arguments, **named)
        finally:
            synchronize(device)
            figures.seconds += time.perf_counter() - start

    return timed


@contextmanager
def _blaming_the_backend() -> Iterator[None]:
    try:
        yield
    except (BadInputError, BrokenRuleError, UnsupportedError):
        raise
    except Exception as error:
        raise raised(error) from error


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        with _blaming_the_backend():
            yield
    except BrokenRuleError as broken:
        raise BrokenRuleError(broken.rule, within(place, broken.difference)) from None


def _compare(rule: Rule, name: str, due: Value, seen: Value) -> None:
    if found := difference(due, seen):
        raise BrokenRuleError(rule, within(name, found))


def _check_fits(num_slots: int, config: CacheConfig, line: int) -> None:
    if num_slots > (usable := config.size - config.size % config.page_size):
        raise BadInputError(f"the request needs {num_slots} slots, and the pool has {usable}", line)


def prefill_only(
    requests: Requests,
    config: CacheConfig,
    backend: Backend,
    reference: Backend | None = None,
    note: Note | None = None,
) -> Iterator[Figures]:
    """One prompt at a time on a tree. It gives the figures so far after each request."""
    figures, size = Figures(), config.page_size
    cache, twin = None, reference and Direct(reference.create(config))
    run = _timed(prefill, backend.device, figures)
    for line, request in requests:
        tokens = request.prompt()
        del tokens[len(tokens) // size * size :]
        _check_fits(len(tokens), config, line)
        if note:
            note(_Prefill(tokens), len(tokens))
        with _at(f"line {line}"):
            if cache is None:  # It is built here, so that a constructor that raises fails a step of the trace.
                cache = Direct(backend.create(config))
            hit, evicted, known, row = run(cache, tokens)
            if twin:
                due_hit, due_evicted, due_known, due_row = prefill(twin, tokens)
                expect(cache_rules.MATCH, "matched length", due_hit, hit)
                expect(cache_rules.EVICT, "evicted slots", due_evicted, evicted)
                _compare(cache_rules.FREE_ORDER, "row", *(Indices(x.long(), page_size=size) for x in (due_row, row)))
                expect(cache_rules.INSERT, "prefix_len", due_known, known)
        figures.requests += 1
        figures.prompt_tokens += len(tokens)
        figures.hit_tokens += hit
        figures.evicted_tokens += evicted
        yield figures


def prefill(calls: Direct, tokens: "array[int]") -> tuple[int, int, int, torch.Tensor]:
    """Matches, evicts, allocates and inserts one prompt. Gives the hit, evicted and known lengths, and the row."""
    cache, key = calls.tree, calls.key(tokens)
    allocator, match = cache.token_to_kv_pool_allocator, cache.match_prefix(calls.match_params(key=key))
    lock, prefix = cache.inc_lock_ref(match.last_device_node), calls.slots_of(match)
    hit = prefix.numel()
    shortfall = len(tokens) - hit - allocator.available_size()
    evicted = cache.evict(calls.evict_params(num_tokens=shortfall)).num_tokens_evicted if shortfall > 0 else 0
    if (fresh := allocator.alloc(len(tokens) - hit)) is None:
        raise BrokenRuleError(cache_rules.EVICTS_ENOUGH, Difference("alloc after eviction", "slots", "a refusal"))
    row = torch.cat([prefix, fresh]) if hit else fresh
    known = cache.insert(calls.insert_params(key=key, value=row, prev_prefix_len=hit)).prefix_len
    cache.dec_lock_ref(match.last_device_node, lock.to_dec_params())
    return hit, evicted, known, row


class _Prefill(Move, frozen=True):
    """The calls of `prefill`, as the steps of a trace."""

    tokens: Sequence[int]

    def play(self, session: Session) -> None:
        tokens = list(self.tokens)
        hit = session.call(cache_op.MatchPrefix(tokens), "match")["indices"].tensor.tolist()
        session.call(cache_op.IncLockRef("match"), "lock")
        if (shortfall := len(tokens) - len(hit) - session.state["available_size"]) > 0:
            session.call(cache_op.Evict(shortfall))
        if (fresh := session.call(cache_op.Alloc(len(tokens) - len(hit)))) is not None:
            session.call(cache_op.Insert(tokens, hit + fresh.tensor.tolist(), prev_prefix_len=len(hit)))
        session.call(cache_op.DecLockRef("lock"))


class _TimedLifecycle:
    def __init__(self, lifecycle: Lifecycle, device: torch.device, figures: Figures) -> None:
        self._lifecycle, self._device, self._figures = lifecycle, device, figures

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return _timed(getattr(self._lifecycle, name), self._device, self._figures)


class _Stack:
    """Unlike the engine's runner it keeps no history and reads no tree, so a step costs what its batch does.

    With a reference it compares each result and all lengths. The candidate alone gets marks: it reads the new ones
    back at each step, and the whole row before a release.
    """

    def __init__(self, config: LifecycleConfig, backend: Backend, reference: Backend | None, note: Note | None) -> None:
        self.config, self.figures, self._note = config, Figures(), note
        self.arriving_length = 0
        """The prompt and the output of the latest request together, which no call shows."""
        self._server = Server(backend, config, computes=reference is not None)
        self._server.lifecycle = cast(Lifecycle, _TimedLifecycle(self._server.lifecycle, backend.device, self.figures))
        self._twin = None if reference is None else Server(reference, config, computes=False)
        self._context = Context(config, backend.device, IndexForm())
        self.state: State = observe_lengths(self._server)

    def call(self, operation: Operation, name: str | None = None) -> Value:
        self._context.name, before = name, self.state
        if self._note:
            self._note(Call(operation, name=name), self.arriving_length if isinstance(operation, op.NewRequest) else 0)
        names = operation.reqs if isinstance(operation, op.OnBatch) else [getattr(operation, "req", name)]
        with _at(f"{operation.op} of {', '.join(filter(None, names[:4]))}{', ...' * (len(names) > 4)}"):
            if self._twin is not None and isinstance(operation, op.Release):
                self._check_whole_row(self._twin, operation.req)
            result = operation.run(self._server, self._context)
            self.state = observe_lengths(self._server)
            if self._twin is not None:
                self._check(self._twin, operation, result, before)
        # A call either inserts or evicts, never both.
        self.figures.evicted_tokens += max(_tree_size(before) - _tree_size(self.state), 0)
        return result

    def _check(self, twin: Server, operation: Operation, result: Value, before: State) -> None:
        _compare(operation.rule, "result", operation.run(twin, self._context), result)
        if (due := observe_lengths(twin)) != self.state:
            _compare(operation.rule, "state", due, self.state)
        if isinstance(operation, op.Extend | op.Decode) and result is not None:
            starts = {name: before["requests"].get(name, {}).get("committed", 0) for name in operation.reqs}
            expect(rules.READS_BACK, "positions that read wrong", {}, _first(self._server.misread(starts)))

    def _check_whole_row(self, twin: Server, name: str) -> None:
        rows = (each.row(each.requests[name]).long() for each in (twin, self._server))
        _compare(rules.GROW, "row", *(Indices(row, "position {}".format, self.config.page_size) for row in rows))
        expect(rules.READS_BACK, "positions that read wrong", {}, _first(self._server.misread({name: 0})))

    def forget(self, name: str) -> None:
        for server in filter(None, (self._server, self._twin)):
            server.forget(name)


def _tree_size(state: State) -> int:
    return int(state["evictable_size"] + state["protected_size"])


def _first(misread: dict[str, list[int]]) -> dict[str, list[int]]:
    return {where: positions[:8] for where, positions in misread.items()}


def serve(
    requests: Requests,
    config: LifecycleConfig,
    backend: Backend,
    reference: Backend | None = None,
    note: Note | None = None,
) -> Iterator[Figures]:
    """Through the scheduler, as fast as it admits them. It gives the figures so far after each step."""
    with _at("the constructor"):
        stack = _Stack(config, backend, reference, note)
    scheduler, policy, unread = Scheduler(), Policy(), iter(requests)
    figures, calls = stack.figures, op.Calls(stack)
    while True:
        while len(scheduler.waiting) < config.max_requests and (arrival := next(unread, None)):
            line, request = arrival
            if request.input_length == 0:
                figures.requests += 1
                continue
            _check_fits(max(request.num_tokens - 1, request.input_length), config, line)
            tokens = request.prompt() + array("q", [-line]) * request.output_length  # No prompt has a negative token.
            stack.arriving_length = request.num_tokens
            scheduler.submit(calls, Job(f"line {line}", tokens, request.input_length))
            figures.prompt_tokens += request.input_length
        if not (scheduler.waiting or scheduler.active):
            yield figures
            return
        with _blaming_the_backend():  # The scheduler reads results that nothing may have checked.
            scheduler.step(calls, policy)
        expect(rules.GROW, "requests that fit the pool and found no room", [], [job.name for job in scheduler.aborted])
        for job in scheduler.finished:
            figures.requests += 1
            figures.hit_tokens += job.first_hit or 0
            stack.forget(job.name)
        scheduler.finished.clear()
        figures.retractions = scheduler.retractions
        yield figures
