"""The calls on a cache, and on the allocators below it, as a trace has them."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Annotated, Any, TypeVar

import msgspec
from torch import Tensor

from kvconform.conformance.caches import rules
from kvconform.conformance.caches.tensor_memory import tensor_bytes
from kvconform.contract import IllegalCallError
from kvconform.contract.caches import (
    EvictParams,
    IncLockRefResult,
    InsertParams,
    KVDemand,
    MambaPrefixCache,
    MatchPrefixParams,
    PrefixCache,
    RadixKey,
)
from kvconform.contract.rules import INPUTS_UNCHANGED
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError, expect
from kvconform.engine.values import Indices, Int64, Value

T = TypeVar("T")


@dataclass
class NamedNode:
    node: Any


@dataclass
class NamedLock:
    node: Any
    lock: IncLockRefResult
    window_released: bool = False


def named(context: Context, name: str, kind: type[T], noun: str) -> T:
    if not isinstance(found := context.named(name), kind):
        raise BadInputError(f"{name!r} is not the name of a {noun}")
    return found


def slots_of(result: Tensor | None, context: Context) -> Value:
    """An allocator's index width is checked with the allocator, so here only the numbers count."""
    return None if result is None else Indices(result.long(), page_size=context.config.page_size)


class Alloc(Operation, frozen=True):
    op, rule, returns = "alloc", rules.FREE_ORDER, True
    need_size: Int

    def run(self, subject: PrefixCache, context: Context) -> Value:
        allocator, config = subject.token_to_kv_pool_allocator, context.config
        if config.size_swa is None or config.page_size == 1:
            return slots_of(allocator.alloc(self.need_size), context)
        lengths = *context.with_host_copy("prefix_lens", [0]), *context.with_host_copy("seq_lens", [self.need_size])
        return slots_of(allocator.alloc_extend(*lengths, context.slots("last_loc", [-1]), self.need_size), context)


class Free(Operation, frozen=True):
    op, rule = "free", rules.FREE_ORDER
    indices: list[Int]

    def run(self, subject: PrefixCache, context: Context) -> None:
        page_size = context.config.page_size
        in_tree = {slot // page_size for node in subject.describe_nodes() for slot in node.slots}
        _refuse_any([slot for slot in self.indices if slot // page_size in in_tree], "slot")
        getattr(subject.token_to_kv_pool_allocator, self.op)(context.slots("indices", self.indices))


class FreeSwa(Free, frozen=True):
    op = "free_swa"


class MambaAlloc(Operation, frozen=True):
    op, rule, returns = "mamba_alloc", rules.FREE_ORDER, True
    need_size: Int

    def run(self, subject: MambaPrefixCache, context: Context) -> Value:
        slots = subject.mamba_allocator.alloc(self.need_size)
        return None if slots is None else Indices(slots.long())


class MambaFree(Operation, frozen=True):
    op, rule = "mamba_free", rules.FREE_ORDER
    indices: list[Int]

    def run(self, subject: MambaPrefixCache, context: Context) -> None:
        in_tree = {node.mamba_slot for node in subject.describe_nodes()}
        _refuse_any([slot for slot in self.indices if slot in in_tree], "state slot")
        subject.mamba_allocator.free(context.slots("indices", self.indices))


def _refuse_any(in_tree: list[int], noun: str) -> None:
    """An allocator cannot tell the tree's slots from the caller's."""
    if in_tree:
        raise IllegalCallError(f"{noun} {in_tree[0]} belongs to the tree")


class OnKey(Operation, frozen=True, kw_only=True):
    extra_key: str | None = None
    cache_salt: str | None = None

    @contextmanager
    def key(self, tokens: list[int]) -> Iterator[RadixKey]:
        """Afterwards the tokens are overwritten, as a caller may. A tree that kept them then goes wrong."""
        token_ids = array("q", tokens)
        yield RadixKey(token_ids, self.extra_key, cache_salt=self.cache_salt)
        expect(INPUTS_UNCHANGED, "input tokens", tokens, token_ids.tolist())
        token_ids[:] = array("q", bytes(8 * len(tokens)))


class MatchPrefix(OnKey, frozen=True):
    op, rule, returns = "match_prefix", rules.MATCH, True
    tokens: list[Annotated[int, Int64]]

    def run(self, subject: PrefixCache, context: Context) -> Value:
        with self.key(self.tokens) as key:
            match = subject.match_prefix(MatchPrefixParams(key))
        context.keep(NamedNode(match.best_match_node))
        result = {
            "indices": Indices(match.device_indices, "position {}".format, context.config.page_size),
            "full_kv_hit_length": match.full_kv_hit_length,
        }
        if context.config.mamba_size is not None:
            result["mamba_branching_seqlen"] = match.mamba_branching_seqlen
        return result


class MatchEveryPrefix(OnKey, frozen=True):
    """From the longest to the shortest. It cuts a node into a chain, with no observation between the matches."""

    op, rule = "match_every_prefix", rules.MATCH
    tokens: Annotated[list[Annotated[int, Int64]], msgspec.Meta(max_length=4096)]

    def run(self, subject: PrefixCache, context: Context) -> None:
        with self.key(self.tokens) as key:
            for length in range(len(self.tokens), 0, -context.config.page_size):
                subject.match_prefix(MatchPrefixParams(replace(key, token_ids=key.token_ids[:length])))


class Insert(OnKey, frozen=True):
    op, rule, returns = "insert", rules.INSERT, True
    tokens: list[Annotated[int, Int64]]
    value: list[Int]
    prev_prefix_len: Int = 0
    priority: Int = 0
    chunked: bool = False
    swa_evicted_seqlen: Int = 0
    mamba_slot: Int | None = None

    def run(self, subject: PrefixCache, context: Context) -> Value:
        if self.swa_evicted_seqlen and context.config.size_swa is None:
            raise BadInputError("swa_evicted_seqlen needs a window")
        if self.mamba_slot is not None and context.config.mamba_size is None:
            raise BadInputError("mamba_slot needs Mamba states")
        state = None if self.mamba_slot is None else context.slots("mamba_slot", [self.mamba_slot])
        with self.key(self.tokens) as key:
            inserted = subject.insert(
                InsertParams(
                    key=key,
                    value=context.slots("value", self.value),
                    mamba_value=state,
                    prev_prefix_len=self.prev_prefix_len,
                    swa_evicted_seqlen=self.swa_evicted_seqlen,
                    chunked=self.chunked,
                    priority=self.priority,
                )
            )
        return {"prefix_len": inserted.prefix_len} | ({} if state is None else {"mamba_exist": inserted.mamba_exist})


class IncLockRef(Operation, frozen=True):
    op, rule = "inc_lock_ref", rules.LOCK
    node: str

    def run(self, subject: Any, context: Context) -> None:
        """With checkpoints, this and the two calls that release a lock are those of `CheckpointCache`."""
        node = named(context, self.node, NamedNode, "node").node
        take = subject.lock if context.config.has_checkpoints() else subject.inc_lock_ref
        context.keep(NamedLock(node, take(node)))


class DecLockRef(Operation, frozen=True):
    op, rule = "dec_lock_ref", rules.LOCK
    lock: str

    def run(self, subject: Any, context: Context) -> None:
        held = named(context, self.lock, NamedLock, "lock")
        if context.config.has_checkpoints():
            subject.unlock(held.lock)
            return
        subject.dec_lock_ref(held.node, held.lock.to_dec_params(), **{"skip_swa": True} if held.window_released else {})


class DecSwaLockOnly(Operation, frozen=True):
    op, rule = "dec_swa_lock_only", rules.LOCK
    lock: str

    def run(self, subject: Any, context: Context) -> None:
        held = named(context, self.lock, NamedLock, "lock")
        if context.config.has_checkpoints():
            subject.release_swa(held.lock)
        else:
            subject.dec_swa_lock_only(held.node, held.lock.swa_uuid_for_lock)
        held.window_released = True


class PathDeviceIndices(Operation, frozen=True):
    """Reads the path of a locked node, as the scheduler does for a request that it has admitted."""

    op, rule, returns = "path_device_indices", rules.PATH, True
    needs = MappingProxyType({"checkpoint_rule": "checkpoint"})
    lock: str

    def run(self, subject: Any, context: Context) -> Value:
        return slots_of(subject.path_device_indices(named(context, self.lock, NamedLock, "lock").node), context)


class Evict(Operation, frozen=True):
    op, rule, returns = "evict", rules.EVICT, True
    num_tokens: Int = 0
    swa_num_tokens: Int = 0
    mamba_num: Int = 0

    def run(self, subject: PrefixCache, context: Context) -> Value:
        evicted = self.call(subject, self.num_tokens, self.swa_num_tokens, self.mamba_num)
        result = {"num_tokens": evicted.num_tokens_evicted}
        if context.config.size_swa is not None:
            result["swa_num_tokens"] = evicted.swa_num_tokens_evicted
        if context.config.mamba_size is not None:
            result["mamba_num"] = evicted.mamba_num_evicted
        return result

    def call(self, subject: PrefixCache, *amounts: int) -> Any:
        return getattr(subject, self.op)(EvictParams(*amounts))


class EvictForAlloc(Evict, frozen=True):
    op = "evict_for_alloc"


class EvictForDemand(Evict, frozen=True):
    """`evict_for_alloc` with a demand. Its amounts are all that an allocation will take."""

    op, needs = "evict_for_demand", MappingProxyType({"evict_rule": "demand"})

    def call(self, subject: PrefixCache, *amounts: int) -> Any:
        return subject.evict_for_alloc(KVDemand(*amounts))


class Reset(Operation, frozen=True):
    """Resets the cache, then clears its allocators."""

    op, rule = "reset", rules.RESET

    def run(self, subject: Any, context: Context) -> None:
        subject.reset()
        subject.token_to_kv_pool_allocator.clear()
        if context.config.mamba_size is not None:
            subject.mamba_allocator.clear()


class PinnedBytes(Operation, frozen=True):
    """The tensor memory that the cache keeps alive, past an allowance of 32 bytes a slot and 4 KiB."""

    op, rule, returns = "pinned_bytes", rules.MEMORY, True

    def run(self, subject: PrefixCache, context: Context) -> Value:
        held = tensor_bytes(subject, without=subject.token_to_kv_pool_allocator)
        allowed = 32 * (subject.evictable_size() + subject.protected_size() + subject.page_size) + 4096
        return max(held - allowed, 0)


COMMON: list[type[Operation]] = [
    *(Alloc, Free, MatchPrefix, MatchEveryPrefix, Insert, IncLockRef, DecLockRef),
    *(Evict, EvictForAlloc, EvictForDemand, Reset, PinnedBytes),
]
