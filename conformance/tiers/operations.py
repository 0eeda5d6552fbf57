"""The calls on a tiered cache, and the steps that move its surroundings, as a trace has them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, cast

from msgspec import Meta

from kvconform.conformance.caches import operations as base
from kvconform.conformance.tiers import rules
from kvconform.conformance.tiers.harness import Harness
from kvconform.contract import IllegalCallError
from kvconform.contract.caches import MatchPrefixParams
from kvconform.contract.tiers import InitLoadBackParams, Lane
from kvconform.contract.tiers.group import KV, PoolEntry
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError
from kvconform.engine.values import Indices, Int64, Value

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
QueueName = Literal["writes", "loads", "hits", "revokes", "reads", "backups", "releases"]
Topic = Literal[
    "host_room", "device_room", "stored", "may_prefetch", "found", "completed", "may_wait", "may_stop", "read_all"
]


@dataclass
class NamedMatch(base.NamedNode):
    """`node`, which a lock takes, is the deepest one on the device."""

    deepest: Any
    host_hit_length: int = 0


def _check_slots(slots: list[int], harness: Harness) -> None:
    if wrong := [slot for slot in slots if not 0 <= slot < harness.marks.num_slots]:
        raise IllegalCallError(f"slot {wrong[0]} is outside the device pool")


def _entry(name: str, context: Context) -> PoolEntry:
    entries = {entry.name: entry for entry in context.config.pool_entries()}
    if name not in entries:
        raise BadInputError(f"unknown pool {name!r}; there are {', '.join(entries)}")
    return cast(PoolEntry, entries[name])


class MatchPrefix(base.MatchPrefix, frozen=True):
    def run(self, subject: Any, context: Context) -> Value:
        with self.key(self.tokens) as key:
            match = subject.match_prefix(MatchPrefixParams(key))
        context.keep(NamedMatch(match.last_device_node, match.best_match_node, match.host_hit_length))
        return {
            "indices": Indices(match.device_indices, "position {}".format, context.config.page_size),
            "full_kv_hit_length": match.full_kv_hit_length,
            "host_hit_length": match.host_hit_length,
        }


class Insert(base.Insert, frozen=True):
    """It first writes each token's id to its slot, from `prev_prefix_len` on."""

    rule = rules.WRITE

    def computed(self) -> dict[int, int]:
        return dict(list(zip(self.value, self.tokens, strict=False))[self.prev_prefix_len :])

    def run(self, subject: Any, context: Context) -> Value:
        _check_slots(slots := list(self.computed()), subject)
        before = subject.marks.read_all(slots)
        subject.marks.write(slots, subject.marks.of(list(self.computed().values())))
        try:
            return super().run(subject, context)
        except IllegalCallError:
            subject.marks.write(slots, before)
            raise


class IncLockRef(base.IncLockRef, frozen=True):
    """With `deepest`, it names the match's deepest node to the cache, even a host-only one."""

    deepest: bool = False

    def run(self, subject: Any, context: Context) -> None:
        match = base.named(context, self.node, NamedMatch, "match")
        node = match.deepest if self.deepest else match.node
        take = subject.lock if context.config.has_checkpoints() else subject.inc_lock_ref
        context.keep(base.NamedLock(node, take(node)))


class ReadKv(Operation, frozen=True):
    """As a model does: a layer's getter, then its rows. With `layers`, only that many leading ones.

    With `pool`, it calls the getters of that sidecar, for the layers that it has.
    """

    op, rule, returns = "read_kv", rules.CONTENT, True
    indices: list[Int]
    layers: Annotated[int, Meta(ge=1)] | None = None
    pool: str = KV

    def run(self, subject: Harness, context: Context) -> Value:
        _check_slots(self.indices, subject)
        _entry(self.pool, context)
        rows = []
        for layer in range(subject.marks.num_layers)[: self.layers or None]:
            subject.await_layer(layer, self.pool)
            rows.append(subject.marks.read(self.indices, layer))
        return subject.marks.ids(rows)


class Evict(base.Evict, frozen=True):
    rule = rules.EVICT


class EvictForAlloc(Evict, frozen=True):
    op = "evict_for_alloc"


class EvictHost(Operation, frozen=True):
    op, rule, returns = "evict_host", rules.EVICT_HOST, True
    num_tokens: Int

    def run(self, subject: Harness, context: Context) -> Value:
        return subject.evict_host(self.num_tokens)


class LoadBack(Operation, frozen=True):
    op, rule, returns = "load_back", rules.LOAD, True
    node: str

    def run(self, subject: Harness, context: Context) -> Value:
        match = base.named(context, self.node, NamedMatch, "match")
        slots, node = subject.init_load_back(InitLoadBackParams(match.deepest, match.host_hit_length))
        context.keep(NamedMatch(node, node))
        return base.slots_of(slots, context)


class CheckEvents(Operation, frozen=True):
    """`peer` has the other rank's queue lengths."""

    op, rule = "check_hicache_events", rules.EVENTS
    peer: dict[QueueName, Count] | None = None

    def run(self, subject: Harness, context: Context) -> None:
        standing = subject.peer.values
        subject.peer.values = {**standing, **{str(name): length for name, length in (self.peer or {}).items()}}
        subject.check_hicache_events()
        subject.peer.values = standing


class Prefetch(base.OnKey, frozen=True):
    op, rule, returns = "prefetch", rules.PREFETCH, True
    rid: str
    node: str
    tokens: list[Annotated[int, Int64]]

    def run(self, subject: Harness, context: Context) -> Value:
        anchor = base.named(context, self.node, NamedMatch, "match").deepest
        with self.key(self.tokens) as key:
            namespace = {"extra_key": key.extra_key, "cache_salt": key.cache_salt}
            return subject.prefetch_from_storage(self.rid, anchor, key.token_ids, **namespace)


class CheckProgress(Operation, frozen=True):
    op, rule, returns = "check_prefetch_progress", rules.STOP, True
    rid: str

    def run(self, subject: Harness, context: Context) -> Value:
        done = subject.check_prefetch_progress(self.rid)
        return {"done": done, "loaded": subject.pop_prefetch_loaded_tokens(self.rid) if done else 0}


class Abort(Operation, frozen=True):
    op, rule = "release_aborted_request", rules.STOP
    rid: str

    def run(self, subject: Harness, context: Context) -> None:
        subject.release_aborted_request(self.rid)


class WaitForTransfers(Operation, frozen=True):
    op, rule = "wait_for_transfers", rules.BACKGROUND

    def run(self, subject: Harness, context: Context) -> None:
        subject.wait_for_transfers()


class Reset(base.Reset, frozen=True):
    rule = rules.RESET


class AdvanceClock(Operation, frozen=True):
    op, rule = "advance_clock", rules.STOP
    seconds: Annotated[float, Meta(ge=0, le=1e9)]

    def run(self, subject: Harness, context: Context) -> None:
        subject.now += self.seconds


class Hold(Operation, frozen=True):
    """From now on the jobs of these lanes stay in flight. Those of the other lanes finish."""

    op, rule = "hold", rules.BACKGROUND
    lanes: list[Lane]

    def run(self, subject: Harness, context: Context) -> None:
        subject.work.hold(self.lanes)


class Finish(Operation, frozen=True):
    op, rule = "finish", rules.BACKGROUND
    lane: Lane
    jobs: Count = 1

    def run(self, subject: Harness, context: Context) -> None:
        subject.work.finish(self.lane, self.jobs)


class FailJob(Operation, frozen=True):
    """One of a lane's held jobs fails, and all others finish. It says which calls then raise, and ends the scenario.

    It calls each layer's getter if the job is a load, and then it polls.
    """

    op, rule, returns = "fail_job", rules.FAILED_COPY, True
    lane: Lane
    job: Count = 0

    def run(self, subject: Harness, context: Context) -> Value:
        if self.job >= len(jobs := subject.work.waiting[self.lane]):
            raise BadInputError(f"the lane {self.lane} holds only {len(jobs)} jobs")
        jobs[self.job].fails = True
        subject.work.hold([])
        layers = range(subject.marks.num_layers)
        raised = {"getter": _raises(lambda: [*map(subject.await_layer, layers)])} if self.lane == "loads" else {}
        raised["poll"] = _raises(subject.check_hicache_events)
        subject.has_failed = True
        return raised


def _raises(call: Callable[[], object]) -> bool:
    """A cache may wrap a job's error in one of its own."""
    try:
        call()
    except Exception:
        return True
    return False


class SetPeer(Operation, frozen=True):
    """What the other rank gives in each agreement from now on. Lengths are in tokens, and a verdict is 0 or 1."""

    op, rule = "set_peer", rules.RANKS
    values: dict[Topic, Count]

    def run(self, subject: Harness, context: Context) -> None:
        for name in ("host_room", "device_room", "stored", "found", "completed"):
            if self.values.get(name, 0) % context.config.page_size:
                raise BadInputError(f"the peer's {name} is not a whole number of pages")
        subject.peer.values = {str(name): value for name, value in self.values.items()}


class SetStorage(Operation, frozen=True):
    """The store is full after `room` more pages. While `failing`, each call on it raises OSError."""

    op, rule = "set_storage", rules.STORED
    room: Count | None = None
    failing: bool = False

    def run(self, subject: Harness, context: Context) -> None:
        subject.disk.room, subject.disk.failing = self.room, self.failing


class StorageDrop(Operation, frozen=True):
    """The page is lost. With `torn`, a careless store serves its first half. With `pool`, only that one's is."""

    op, rule = "storage_drop", rules.STORED
    hash: str
    torn: bool = False
    pool: str | None = None

    def run(self, subject: Harness, context: Context) -> None:
        subject.disk.drop(self.hash.lower(), self.torn, self.pool and _entry(self.pool, context).name)


class StorageKeys(Operation, frozen=True):
    op, rule, returns = "storage_keys", rules.STORED, True

    def run(self, subject: Harness, context: Context) -> Value:
        return sorted(key for _, key in subject.disk.pages)


ALL: list[type[Operation]] = [
    *(base.Alloc, base.Free, IncLockRef, base.DecLockRef, MatchPrefix, Insert, ReadKv, Evict, EvictForAlloc),
    *(EvictHost, LoadBack, CheckEvents, Prefetch, CheckProgress, Abort, WaitForTransfers, Reset),
    *(AdvanceClock, Hold, Finish, FailJob, SetPeer, SetStorage, StorageDrop, StorageKeys),
]
