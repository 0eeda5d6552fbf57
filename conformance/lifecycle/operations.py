"""A scheduler's steps, as a trace has them. A step that finds no room gives None."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import Tensor

from kvconform.conformance.caches.operations import slots_of
from kvconform.conformance.lifecycle import rules
from kvconform.conformance.lifecycle.prefix_kv import FULL, WINDOW, token_of
from kvconform.conformance.lifecycle.server import Server, num_tokens
from kvconform.contract import IllegalCallError
from kvconform.contract.caches.requests import OutOfSlotsError, Req
from kvconform.engine.component import Int, Operation, State
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError
from kvconform.engine.values import Value


def _if_room(call: Callable[..., Tensor], *arguments: Any) -> Tensor | None:
    try:
        return call(*arguments)
    except OutOfSlotsError:
        return None


def _require(condition: object, problem: str) -> None:
    """For the parts of a step that stand in for the model, which no backend sees."""
    if not condition:
        raise IllegalCallError(problem)


class NewRequest(Operation, frozen=True):
    op, rule = "new_request", rules.ADMIT
    tokens: Sequence[Int]
    extra_key: str | None = None
    cache_salt: str | None = None
    priority: Int = 0
    skip_radix_cache_insert: bool = False

    def run(self, subject: Server, context: Context) -> None:
        if context.name is None or context.name in subject.requests:
            raise BadInputError("a request needs a new name in `as`")
        fields = {name: getattr(self, name) for name in self.__struct_fields__ if name != "tokens"}
        subject.requests[context.name] = subject.lifecycle.new_request(array("q", self.tokens), **fields)


class OnRequest(Operation, frozen=True):
    req: str

    def with_row(self, subject: Server) -> Req:
        req = subject.request(self.req)
        _require(req.kv.req_pool_idx is not None, "the request holds no row")
        return req


class Admit(OnRequest, frozen=True):
    op, rule, returns = "admit", rules.ADMIT, True

    def run(self, subject: Server, context: Context) -> Value:
        req = subject.request(self.req)
        if (slots := _if_room(subject.lifecycle.admit, req, subject.cache)) is not None:
            subject.live[self.req] = req
        return slots_of(slots, context)


class OnBatch(Operation, frozen=True):
    reqs: list[str]

    def batch(self, subject: Server, sampled: Sequence[object] | None = None) -> list[Req]:
        _require(sampled is None or len(sampled) == len(self.reqs), "`sampled` needs an entry for each request")
        return [subject.request(name) for name in self.reqs]


class Extend(OnBatch, frozen=True):
    op, rule, returns = "extend", rules.GROW, True
    seq_lens: list[Int]
    sampled: list[Int | None]
    compute: bool = True
    gives_back: bool = False
    """After a refusal, the caller frees the rows and states that the call has kept."""
    turned_away: bool = False
    """The caller refuses the batch itself, and makes no call."""

    def run(self, subject: Server, context: Context) -> Value:
        reqs = self.batch(subject, self.sampled)
        starts = [0 if req.prefix_indices is None else len(req.prefix_indices) for req in reqs]
        if self.turned_away:
            for req in reqs:
                req.extend_refused = True
            return None
        held = [(req, req.kv.req_pool_idx is not None, req.kv.mamba_pool_idx is not None) for req in reqs]
        if (slots := _if_room(subject.lifecycle.alloc_for_extend, reqs, self.seq_lens, subject.cache)) is None:
            for req, had_row, had_state in held if self.gives_back else ():
                if not had_state and req.kv.mamba_pool_idx is not None:
                    subject.table.free_mamba_cache(req)
                if not had_row and req.kv.req_pool_idx is not None:
                    _free_tracking_slots(req, subject)
                    subject.table.free(req)
            return None
        if self.compute:
            subject.compute(dict(zip(self.reqs, starts, strict=True)), extends=True)
        for name, req, start, token in zip(self.reqs, reqs, starts, self.sampled, strict=True):
            if not self.compute:
                subject.skip(name, start)
            if token is not None:
                req.output_ids.append(token)
        return slots_of(slots, context)


def _free_tracking_slots(req: Req, subject: Server) -> None:
    if (slots := req.kv.mamba_ping_pong_track_buffer) is not None:
        subject.table.mamba_allocator.free(slots[slots >= 0])
        req.kv.mamba_ping_pong_track_buffer = req.kv.mamba_next_track_idx = req.kv.mamba_last_track_idx = None


class Decode(OnBatch, frozen=True):
    op, rule, returns = "decode", rules.GROW, True
    sampled: list[Int]

    def run(self, subject: Server, context: Context) -> Value:
        reqs = self.batch(subject, self.sampled)
        starts = [req.kv.kv_committed_len for req in reqs]
        _require(all(req.kv.kv_committed_len < num_tokens(req) for req in reqs), "a request has no token to compute")
        if (slots := _if_room(subject.lifecycle.alloc_for_decode, reqs, subject.cache)) is None:
            return None
        subject.compute(dict(zip(self.reqs, starts, strict=True)))
        for req, token in zip(reqs, self.sampled, strict=True):
            req.output_ids.append(token)
        return slots_of(slots, context)


class SpecDecode(OnBatch, frozen=True):
    op, rule, returns = "spec_decode", rules.GROW, True
    reserve_lens: list[Int]
    sampled: list[list[Int]]

    def run(self, subject: Server, context: Context) -> Value:
        reqs = self.batch(subject, self.sampled)
        starts = [req.kv.kv_committed_len for req in reqs]
        for req, start, length, tokens in zip(reqs, starts, self.reserve_lens, self.sampled, strict=False):
            _require(start + len(tokens) <= max(length, req.kv.kv_allocated_len), "more is accepted than is reserved")
        if (slots := _if_room(subject.lifecycle.alloc_for_spec_decode, reqs, self.reserve_lens, subject.cache)) is None:
            return None
        for req, tokens in zip(reqs, self.sampled, strict=True):
            req.output_ids.extend(tokens)
            req.kv.kv_committed_len += len(tokens)
        subject.compute(dict(zip(self.reqs, starts, strict=True)))
        return slots_of(slots, context)


class CheckDecodeMem(OnBatch, frozen=True):
    op, rule, returns = "check_decode_mem", rules.MAKE_ROOM, True

    def run(self, subject: Server, context: Context) -> Value:
        return subject.lifecycle.check_decode_mem(self.batch(subject), subject.cache)


class CacheUnfinished(OnRequest, frozen=True):
    op, rule, returns = "cache_unfinished_req", rules.SHARE, True
    chunked: bool = False
    sets_prefix: bool = False
    """The caller itself makes the row the prefix of the next extend."""

    def run(self, subject: Server, context: Context) -> Value:
        req = subject.request(self.req)
        try:
            subject.lifecycle.maybe_cache_unfinished_req(
                req, subject.cache, **{"chunked": True} if self.chunked else {}
            )
        except OutOfSlotsError:
            return None
        if self.sets_prefix:
            req.prefix_indices = subject.row(req, end=req.kv.kv_committed_len).long()
        return slots_of(subject.row(req).clone(), context)


class Slide(OnRequest, frozen=True):
    op, rule = "free_swa_out_of_window_slots", rules.SLIDE
    pre_len: Int
    retain_floor: Int | None = None

    def run(self, subject: Server, context: Context) -> None:
        if (window := subject.config.sliding_window_size) is None:
            raise BadInputError("the config has no window")
        subject.lifecycle.free_swa_out_of_window_slots(
            subject.request(self.req),
            self.pre_len,
            sliding_window_size=window,
            page_size=subject.config.page_size,
            req_to_token_pool=subject.table,
            token_to_kv_pool_allocator=subject.allocator,
            is_chunk_cache=subject.cache.is_chunk_cache(),
            retain_floor=self.retain_floor,
            **subject.config.slide_options(),
        )


class MakeRoom(Operation, frozen=True):
    op, rule = "evict_from_tree_cache", rules.MAKE_ROOM
    num_tokens: Int

    def run(self, subject: Server, context: Context) -> None:
        subject.lifecycle.evict_from_tree_cache(subject.cache, self.num_tokens)


class Release(OnRequest, frozen=True):
    op, rule = "release_kv_cache", rules.RELEASE
    is_insert: bool = True
    reasoning: bool = False

    def run(self, subject: Server, context: Context) -> None:
        req = subject.request(self.req)
        req.reasoning_tokens = int(self.reasoning)
        subject.lifecycle.release_kv_cache(req, subject.cache, **{} if self.is_insert else {"is_insert": False})
        subject.live.pop(self.req, None)


class FreeRowSegments(OnRequest, frozen=True):
    """The ranges must reach every page of a row that has no match."""

    op, rule = "free_kv_row_segments", rules.RELEASE
    ranges: list[tuple[Int, Int]]

    def run(self, subject: Server, context: Context) -> None:
        req, config = self.with_row(subject), subject.config
        row, size = subject.row(req), config.page_size
        _require(req.kv.cache_protected_len == 0, "a part of the row is the tree's")
        _require(all(0 <= start <= end <= len(row) for start, end in self.ranges), "a range is outside the row")
        reached = {at // size for start, end in self.ranges for at in range(start, end)}
        _require(len(reached) == -(-len(row) // size), "the ranges leave out a page of the row")
        subject.lifecycle.free_kv_row_segments(
            subject.allocator,
            [(context.slots(f"segment {start}", row[start:end].tolist()), start) for start, end in self.ranges],
            swa_evicted_seqlen=req.kv.swa_evicted_seqlen,
            dead_side_rule=config.dead_side_rule or "joined",
        )
        if config.mamba_size is not None:
            subject.table.free_mamba_cache(req)
        subject.table.free(req)
        req.prefix_indices = req.lock = None  # Its lock was on the root, and so held nothing.
        del subject.live[self.req]


class GroupBegin(Operation, frozen=True):
    op, rule = "free_group_begin", rules.RELEASE

    def run(self, subject: Server, context: Context) -> None:
        subject.allocator.free_group_begin()


class GroupEnd(Operation, frozen=True):
    op, rule = "free_group_end", rules.RELEASE

    def run(self, subject: Server, context: Context) -> None:
        subject.allocator.free_group_end()


class ReadKv(OnRequest, frozen=True):
    op, rule, returns = "read_kv", rules.READS_BACK, True

    def run(self, subject: Server, context: Context) -> Value:
        req, store = self.with_row(subject), subject.store
        row = subject.row(req)[: req.kv.kv_committed_len]
        result: dict[str, Value] = {"full": [token_of(mark) for mark in store.read(FULL, row)]}
        if WINDOW in subject.sides:
            pairs = zip(store.read(WINDOW, row), store.places(WINDOW, row).tolist(), strict=True)
            result["swa"] = [token_of(mark) if place else None for mark, place in pairs]
        return result


class PageInfo(OnRequest, frozen=True):
    op, rule, returns = "page_info", rules.PAGE_INFO, True

    def run(self, subject: Server, context: Context) -> Value:
        row, size, lifecycle = subject.row(self.with_row(subject)).tolist(), subject.config.page_size, subject.lifecycle
        return {
            "kv_to_page_indices": lifecycle.kv_to_page_indices(context.slots("kv_indices", row), size).tolist(),
            "kv_to_page_num": lifecycle.kv_to_page_num(len(row), size),
            "page_align_floor": lifecycle.page_align_floor(len(row), size),
        }


class Backup(OnRequest, frozen=True):
    op, rule, returns = "retraction_backup", rules.RETRACTION, True
    backend: str = "cpu_tensor"

    def run(self, subject: Server, context: Context) -> Value:
        req = subject.request(self.req)
        saved = subject.lifecycle.retraction_backup(req, subject.cache, subject.table, subject.allocator, self.backend)
        subject.note_backup(self.req)
        return saved


class Restore(OnRequest, frozen=True):
    op, rule = "retraction_restore", rules.RETRACTION
    backend: str = "cpu_tensor"

    def run(self, subject: Server, context: Context) -> None:
        req = subject.request(self.req)
        subject.lifecycle.retraction_restore(req, subject.cache, subject.table, subject.allocator, self.backend)
        subject.note_restore(self.req)


class Discard(OnRequest, frozen=True):
    op, rule = "retraction_discard", rules.RETRACTION
    backend: str = "cpu_tensor"

    def run(self, subject: Server, context: Context) -> None:
        subject.lifecycle.retraction_discard(subject.request(self.req), subject.cache, self.backend)


ALL: list[type[Operation]] = [
    *(NewRequest, Admit, Extend, Decode, SpecDecode, CheckDecodeMem, CacheUnfinished, Slide, MakeRoom, Release),
    *(FreeRowSegments, GroupBegin, GroupEnd, ReadKv, PageInfo, Backup, Restore, Discard),
]
_BY_NAME = {each.op: each for each in ALL}


class Calls:
    """Gives a scheduler its stack: each call becomes an operation on `session`."""

    def __init__(self, session: Any) -> None:
        self._session, self.config = session, session.config

    @property
    def state(self) -> State:
        return cast(State, self._session.state)

    def call(self, op: str, /, *args: Any, name: str | None = None, **fields: Any) -> Value:
        return self._session.call(_BY_NAME[op](*args, **fields), name)
