"""What a scheduler does with a cache, with no request table between them."""

import itertools

import msgspec

from kvconform.conformance.caches import operations as op
from kvconform.engine.scenario import Move, Session

_TOKENS = (7, 8, 7 + 2**32, -1)


class Caller:
    def __init__(self) -> None:
        self.names = (f"n{number}" for number in itertools.count())
        self.locks: dict[str, bool] = {}
        """For each lock that is held, whether it still has its window part."""


class Prompt(msgspec.Struct, frozen=True):
    """A run of equal tokens for each entry of `path`. A run is a page and a half, so keys part inside pages too."""

    path: list[int]
    cut: int = 0
    """How many tokens are left off the end."""
    extra_key: str | None = None
    cache_salt: str | None = None

    def tokens(self, page_size: int) -> list[int]:
        whole = [_TOKENS[each % len(_TOKENS)] for each in self.path for _ in range(page_size + -(-page_size // 2))]
        return whole[: max(len(whole) - self.cut, 0)]


class Match(Move, frozen=True):
    prompt: Prompt
    lock: bool = False

    def play(self, session: Session) -> None:
        _match(session, self.prompt, self.lock)


def _match(session: Session, prompt: Prompt, lock: bool) -> list[int]:
    caller = session.memory(Caller)
    tokens, node = prompt.tokens(session.config.page_size), next(caller.names)
    match = session.call(op.MatchPrefix(tokens, extra_key=prompt.extra_key, cache_salt=prompt.cache_salt), node)
    if lock:
        session.call(op.IncLockRef(node), name := next(caller.names))
        caller.locks[name] = session.config.size_swa is not None
    slots: list[int] = match["indices"].tensor.tolist()
    return slots


class Insert(Move, frozen=True):
    """It evicts for its slots first, and inserts nothing if they still do not fit."""

    prompt: Prompt
    from_match: bool = False
    """Otherwise it brings slots of its own for the whole key."""
    dead_pages: int = 0
    """With a window, that many leading pages of its own have no window slots."""
    priority: int = 0
    chunked: bool = False

    def play(self, session: Session) -> None:
        config, prompt = session.config, self.prompt
        tokens = prompt.tokens(config.page_size)
        known = _match(session, prompt, lock=True) if self.from_match else []
        length = max(len(tokens) - config.is_eagle, 0) // config.page_size * config.page_size
        if _make_room(session, length - len(known)):
            row = known + session.call(op.Alloc(length - len(known))).tensor.tolist()
            dead = 0 if config.size_swa is None else self.dead_pages * config.page_size
            if row[len(known) : dead]:
                session.call(op.FreeSwa(row[len(known) : dead]))
            state = None if config.mamba_size is None else int(session.call(op.MambaAlloc(1)).tensor)
            namespace = {"extra_key": prompt.extra_key, "cache_salt": prompt.cache_salt}
            result = session.call(
                op.Insert(tokens, row, len(known), self.priority, self.chunked, dead, state, **namespace)
            )
            if state is not None and result["mamba_exist"]:
                session.call(op.MambaFree([state]))
            if config.component == "cache.chunk":
                session.call(op.Free(row))
        if self.from_match:
            Unlock(which=-1).play(session)


def _make_room(session: Session, num_slots: int) -> bool:
    def shortfalls() -> list[int]:
        state = session.state
        full = state.get("full_available_size", state.get("available_size"))
        window, states = state.get("swa_available_size", num_slots), state.get("mamba_available_size", 1)
        return [max(num_slots - full, 0), max(num_slots - window, 0), max(1 - states, 0)]

    config = session.config
    if config.evict_rule == "demand":
        session.call(op.EvictForDemand(num_slots, num_slots * bool(config.size_swa), int(bool(config.mamba_size))))
    elif any(shortfalls()):
        session.call(op.EvictForAlloc(*shortfalls()))
    return not any(shortfalls())


class Unlock(Move, frozen=True):
    which: int = 0
    window_only: bool = False

    def play(self, session: Session) -> None:
        if locks := session.memory(Caller).locks:
            name = list(locks)[self.which % len(locks)]
            if session.config.has_checkpoints() and session.config.component.endswith("radix"):
                session.call(op.PathDeviceIndices(name))
            if self.window_only and locks[name]:
                session.call(op.DecSwaLockOnly(name))
                locks[name] = False
            else:
                session.call(op.DecLockRef(name))
                del locks[name]


class Evict(Move, frozen=True):
    slots: int = 0
    side: int = 0
    """Window slots or states."""

    def play(self, session: Session) -> None:
        config = session.config
        session.call(op.Evict(self.slots, self.side * bool(config.size_swa), self.side * bool(config.mamba_size)))


class Reset(Move, frozen=True):
    def play(self, session: Session) -> None:
        session.call(op.Reset())
        session.memory(Caller).locks.clear()


class Drain(Move, frozen=True):
    """Empties the tree and takes every free slot, which shows the order of eviction and of the frees."""

    def play(self, session: Session) -> None:
        config = session.config
        while session.memory(Caller).locks:
            Unlock().play(session)
        session.call(op.Evict(config.size))
        session.call(op.Alloc(min(config.size, config.size_swa or config.size) // config.page_size * config.page_size))
        if config.mamba_size is not None:
            session.call(op.MambaAlloc(config.mamba_size))
