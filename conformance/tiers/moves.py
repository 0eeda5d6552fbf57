"""A scheduler's steps on a tiered cache. Each makes the match that it needs, so any of them may be deleted."""

import itertools
from dataclasses import dataclass, field

from kvconform.conformance.caches import operations as base
from kvconform.conformance.tiers import operations as op
from kvconform.contract.tiers.group import KV
from kvconform.engine.scenario import Move, Session


@dataclass
class Holdings:
    names: "itertools.count[int]" = field(default_factory=itertools.count)
    locks: list[str] = field(default_factory=list)
    prefetches: list[str] = field(default_factory=list)

    def name(self, kind: str) -> str:
        return f"{kind}{next(self.names)}"


class OnPrompt(Move, frozen=True):
    path: list[int]
    """For each block of the prompt, which of three ways it goes on. The same path always gives the same tokens."""
    extra_key: str | None = None

    def tokens(self, session: Session) -> list[int]:
        """A block is whole pages, and at least 4 tokens. One more token follows the last."""
        length = max(session.config.page_size, 4)
        blocks = itertools.accumulate(self.path, lambda block, way: 3 * block + way % 3 + 1, initial=0)
        return [(block * length + at) % 2**32 for block in list(blocks)[1:] for at in range(length)] + [7]

    def match(self, session: Session) -> tuple[str, list[int], int]:
        """Its name, its device slots and its whole length."""
        name = session.memory(Holdings).name("n")
        match = session.call(op.MatchPrefix(self.tokens(session), extra_key=self.extra_key), name)
        return name, match["indices"].tensor.tolist(), match["full_kv_hit_length"]


class Read(OnPrompt, frozen=True):
    def play(self, session: Session) -> None:
        session.call(op.ReadKv(self.match(session)[1]))


class Serve(OnPrompt, frozen=True):
    """Matches, loads the host part back, computes the rest and inserts it."""

    load: bool = True
    layers_read: int = 0
    """A read waits for the load of these layers."""
    priority: int = 0
    chunked: bool = False
    keep_lock: bool = False
    pool: str = KV
    """The read calls this pool's getters."""

    def play(self, session: Session) -> None:
        held, tokens = session.memory(Holdings), self.tokens(session)
        node, row, known = self.match(session)
        if self.load and known > len(row):
            row += session.call(op.LoadBack(node), node := held.name("n")).tensor.tolist()
        session.call(op.IncLockRef(node), lock := held.name("l"))
        if self.layers_read and row:
            session.call(op.ReadKv(row, self.layers_read, self.pool))
        missing = len(tokens) - 1 - len(row)
        if (short := missing - session.state["available_size"]) > 0:
            session.call(op.EvictForAlloc(short))
        if (new := session.call(base.Alloc(missing))) is not None:
            value, key = row + new.tensor.tolist(), tokens if session.config.is_eagle else tokens[:-1]
            session.call(op.Insert(key, value, len(row), self.priority, self.chunked, extra_key=self.extra_key))
        if self.keep_lock:
            held.locks.append(lock)
        else:
            session.call(base.DecLockRef(lock))


class Unlock(Move, frozen=True):
    def play(self, session: Session) -> None:
        if locks := session.memory(Holdings).locks:
            session.call(base.DecLockRef(locks.pop(0)))


class Fetch(OnPrompt, frozen=True):
    polls: int = 0

    def play(self, session: Session) -> None:
        held = session.memory(Holdings)
        node, _, known = self.match(session)
        if session.call(
            op.Prefetch(rid := held.name("p"), node, self.tokens(session)[known:], extra_key=self.extra_key)
        ):
            held.prefetches.append(rid)
            for _ in range(self.polls):
                session.call(op.CheckEvents())


class Progress(Move, frozen=True):
    which: int = 0
    abort: bool = False

    def play(self, session: Session) -> None:
        if rids := session.memory(Holdings).prefetches:
            rid = rids[self.which % len(rids)]
            if self.abort:
                session.call(op.Abort(rid))
            if session.call(op.CheckProgress(rid))["done"]:
                rids.remove(rid)


class LosePage(Move, frozen=True):
    which: int
    torn: bool = False
    pool: str | None = None

    def play(self, session: Session) -> None:
        if keys := session.call(op.StorageKeys()):
            session.call(op.StorageDrop(keys[self.which % len(keys)], self.torn, self.pool))


class Settle(Move, frozen=True):
    """Handles all background work. Handling one entry starts at most three more in a row."""

    def play(self, session: Session) -> None:
        for _ in range(4):
            FinishJobs().play(session)
        session.call(op.WaitForTransfers())


class FinishJobs(Move, frozen=True):
    """Lets the background jobs end, and polls once."""

    def play(self, session: Session) -> None:
        session.call(op.WaitForTransfers())
        session.call(op.CheckEvents())


class Drain(Move, frozen=True):
    """Ends every request and empties both tiers, which shows leaks and the free order."""

    def play(self, session: Session) -> None:
        held, config = session.memory(Holdings), session.config
        while held.prefetches:
            session.call(op.Abort(held.prefetches.pop()))
        while held.locks:
            Unlock().play(session)
        Settle().play(session)
        session.call(op.Evict(config.size))
        Settle().play(session)
        session.call(op.EvictHost(config.host_size))
        session.call(op.WaitForTransfers())


class Restart(Move, frozen=True):
    def play(self, session: Session) -> None:
        session.call(op.Reset())
        session.memory(Holdings).locks.clear()
