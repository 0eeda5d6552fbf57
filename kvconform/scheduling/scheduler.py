"""A small deterministic scheduler: first come, first served, and the newest request gives way."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from kvconform.engine.component import State
from kvconform.engine.values import Value


class Stack(Protocol):
    """The memory layer, as the scheduler drives it."""

    @property
    def config(self) -> Any: ...

    @property
    def state(self) -> State: ...

    def call(self, op: str, /, *args: Any, name: str | None = None, **fields: Any) -> Value:
        """Makes one of the lifecycle's calls, with the name and arguments that it has in a trace."""


class Policy(msgspec.Struct, frozen=True):
    """How one step is run."""

    chunk: int = 16384
    """The most tokens in a prefill batch."""
    drafts: int = 0
    """With speculation: the slots reserved beyond the one that is sure to be used."""
    back_up: bool = False
    """A retracted request saves its KV. Otherwise it computes it again."""
    grouped: bool = False
    """Finished requests are released in a free group."""
    cut: int = 1
    """A chunk that does not end its prompt ends at a multiple of this, which must not exceed `chunk`."""


@dataclass(eq=False)
class Job:
    name: str
    tokens: Sequence[int]
    """The prompt, then the output that the model will sample."""
    known: int
    """How many of them exist so far."""
    shares: bool = True
    reasons: bool = False
    computed: int = 0
    decoding: bool = False
    backed_up: bool = False
    first_hit: int | None = None
    """The length of its first match."""


class Scheduler:
    def __init__(self) -> None:
        self.waiting: deque[Job] = deque()
        self.active: list[Job] = []
        """In order of admission, so those that still prefill come last."""
        self.finished: list[Job] = []
        self.aborted: list[Job] = []
        self.retractions = self.arrivals = 0

    def submit(self, stack: Stack, job: Job, **fields: Any) -> None:
        prompt = job.tokens[: job.known]
        stack.call("new_request", prompt, name=job.name, skip_radix_cache_insert=not job.shares, **fields)
        self.waiting.append(job)
        self.arrivals += 1

    def step(self, stack: Stack, policy: Policy) -> None:
        """A prefill batch, then a decode batch. The oldest request gains a token, or is aborted as too large."""
        self._admit(stack, policy)
        for attempt in (self._prefill, self._decode):
            emptied = False
            while not attempt(stack, policy):
                if len(self.active) > 1:
                    self.retract(stack, self.active[-1], policy.back_up)
                elif emptied:
                    self.abort(stack, self.active[0])
                else:  # Two sides of one buffer can each have room, and not both.
                    stack.call("evict_from_tree_cache", max(stack.config.size, stack.config.size_swa or 0))
                    emptied = True
            self._release_finished(stack, policy)

    def retract(self, stack: Stack, job: Job, back_up: bool) -> None:
        if back_up and job.decoding:
            job.backed_up = stack.call("retraction_backup", job.name)
        stack.call("release_kv_cache", job.name, is_insert=False)
        self.active.remove(job)
        job.decoding = False
        self.waiting.appendleft(job)
        self.retractions += 1

    def abort(self, stack: Stack, job: Job, keep: bool = False) -> None:
        """With `keep`, the tree gets what has been computed."""
        if job in self.active:
            stack.call("release_kv_cache", job.name, is_insert=keep, reasoning=job.reasons)
            self.active.remove(job)
        else:
            self.waiting.remove(job)
        if job.backed_up:
            stack.call("retraction_discard", job.name)
        self.aborted.append(job)

    def _admit(self, stack: Stack, policy: Policy) -> None:
        """A newcomer needs room for its first chunk only, so a later chunk or a decode can run out.

        A retracted request waits until all of it fits, with a page to spare for everyone. That ends any thrashing.
        """
        while self.waiting and len(self.active) < stack.config.max_requests:
            job, prefilling = self.waiting[0], [each for each in self.active if not each.decoding]
            queued = sum(each.known - each.computed for each in prefilling)
            if prefilling and (queued >= policy.chunk or prefilling[0].backed_up or job.backed_up):
                return
            spare = stack.config.page_size * (len(self.active) + 1)
            needed = min(job.known, policy.chunk) if job.first_hit is None else job.known + spare
            if self.active and _room(stack.state) < queued + needed:
                return
            if (match := stack.call("admit", job.name)) is None:
                if not self.active:
                    self.abort(stack, job)
                return
            job.computed = match.tensor.numel()
            job.first_hit = job.computed if job.first_hit is None else job.first_hit
            self.active.append(self.waiting.popleft())

    def _prefill(self, stack: Stack, policy: Policy) -> bool:
        """Like `_decode`, it says whether there was room."""
        ends, budget = {}, policy.chunk
        for job in self.active:
            if job.backed_up:
                return self._resume(stack, job)
            if not job.decoding and budget > 0:
                end = min(job.known, job.computed + budget)
                budget -= end - job.computed
                if end < job.known:
                    end -= end % policy.cut
                if end > job.computed:
                    ends[job] = end
        if not ends:
            return True
        sampled = [job.tokens[end] if end == job.known < len(job.tokens) else None for job, end in ends.items()]
        if stack.call("extend", [job.name for job in ends], list(ends.values()), sampled) is None:
            return False
        for (job, end), token in zip(ends.items(), sampled, strict=True):
            job.computed, job.decoding = end, end == job.known
            job.known += token is not None
            if job.decoding and job.known == len(job.tokens):
                continue
            if stack.call("cache_unfinished_req", job.name, chunked=not job.decoding) is None and not job.decoding:
                if len(self.active) > 1:  # With no state slot for the tree, its next chunk has no prefix.
                    self.retract(stack, job, back_up=False)
                else:
                    self.abort(stack, job)
            elif stack.config.cache == "chunk" or not job.shares:
                _slide(stack, job)
        return True

    def _resume(self, stack: Stack, job: Job) -> bool:
        if stack.call("extend", [job.name], [job.known - 1], [None], compute=False) is None:
            return False
        stack.call("retraction_restore", job.name)
        job.computed, job.decoding, job.backed_up = job.known - 1, True, False
        return True

    def _decode(self, stack: Stack, policy: Policy) -> bool:
        batch = [job for job in self.active if job.decoding]
        if not batch:
            return True
        names = [job.name for job in batch]
        for job in batch:
            _slide(stack, job)
        if stack.config.speculative:
            # How many drafts the model accepts follows from the position, so that it varies within a batch.
            sampled = [[*job.tokens[job.known : job.known + 1 + job.known % (policy.drafts + 1)]] for job in batch]
            reserves = [min(job.known + policy.drafts, stack.config.max_context_len) for job in batch]
            slots = stack.call("spec_decode", names, reserves, sampled)
        elif len(self.active) == 1 or stack.call("check_decode_mem", names):
            sampled = [[job.tokens[job.known]] for job in batch]
            slots = stack.call("decode", names, [token for (token,) in sampled])
        else:
            return False
        if slots is not None:
            for job, tokens in zip(batch, sampled, strict=True):
                job.computed += len(tokens)
                job.known += len(tokens)
        return slots is not None

    def _release_finished(self, stack: Stack, policy: Policy) -> None:
        done = [job for job in self.active if job.decoding and job.known == len(job.tokens)]
        if grouped := policy.grouped and done:
            stack.call("free_group_begin")
        for job in done:
            stack.call("release_kv_cache", job.name, reasoning=job.reasons)
        if grouped:
            stack.call("free_group_end")
        self.active = [job for job in self.active if job not in done]
        self.finished += done


def _room(state: State) -> int:
    return int(state["evictable_size"] + state.get("full_available_size", state.get("available_size")))


def _slide(stack: Stack, job: Job) -> None:
    """Once the request's window slots lag by a page."""
    if (window := stack.config.sliding_window_size) is not None:
        lag = job.computed - window - stack.state["requests"][job.name]["swa_evicted"]
        if lag >= stack.config.page_size:
            stack.call("free_swa_out_of_window_slots", job.name, job.computed)
