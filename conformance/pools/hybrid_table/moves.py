"""What a scheduler and a cache do with Mamba slots."""

from collections.abc import Hashable
from random import Random

from kvconform.conformance.allocators import mamba, moves
from kvconform.conformance.pools.hybrid_table import operations as op
from kvconform.conformance.pools.moves import used_slots
from kvconform.conformance.pools.req_to_token import operations as table
from kvconform.engine.scenario import Move, Session


class _Caller:
    def __init__(self) -> None:
        self.requests: dict[str, dict[str, object]] = {}
        """What `read_req` last gave for each."""
        self.cached: list[int] = []
        """Slots that no request has."""


def holders(session: Session) -> Hashable:
    """Slots are alike, so for a search a state is what each request has, and how many slots are cached or free."""
    caller = session.memory(_Caller)
    held = {
        (name, bool(each["row"]), each["next_track"], _tracks(session, name).count(-1))
        for name, each in caller.requests.items()
        if each["mamba_slot"]
    }
    return (
        frozenset(held),
        len(caller.cached),
        session.state["mamba_available_size"],
        session.memory(moves.Caller).in_group,
    )


class Reset(Move, frozen=True):
    def play(self, session: Session) -> None:
        session.call(table.Clear())
        session.memory(moves.Caller).in_group = False
        caller = session.memory(_Caller)
        caller.requests, caller.cached = {}, []


class Drain(mamba.Drain, frozen=True):
    alloc, observation = op.MambaAlloc, "mamba_available_size"


def _read(session: Session, name: str) -> None:
    session.memory(_Caller).requests[name] = session.call(op.ReadRequest(name))


def _tracks(session: Session, name: str) -> list[int]:
    """Its tracking places, if it has a row too."""
    request = session.memory(_Caller).requests.get(name, {})
    tracks = request.get("tracks")
    return tracks if isinstance(tracks, list) and request["row"] else []


def _take_slot(session: Session) -> int | None:
    taken = session.call(op.MambaAlloc(1))
    return None if taken is None else int(taken.tensor)


class Admit(Move, frozen=True):
    requests: list[int]

    def play(self, session: Session) -> None:
        names = [f"r{number}" for number in dict.fromkeys(self.requests)]
        for name in names:
            if name not in session.memory(_Caller).requests:
                session.call(op.NewRequest(), name)
        if names:
            session.call(op.Admit(names))
        for name in names:
            _read(session, name)


class Finish(Move, frozen=True):
    """Frees a request's row, and unless it `keeps_states` for a later chunk, its slots first."""

    request: int
    keep: int | None = None
    """The tracking place whose slot the cache takes."""
    keeps_states: bool = False

    def play(self, session: Session) -> None:
        name, caller = f"r{self.request}", session.memory(_Caller)
        if not caller.requests.get(name, {}).get("row"):
            return
        if not self.keeps_states:
            tracks = _tracks(session, name)
            keep = self.keep % len(tracks) if tracks and self.keep is not None else None
            session.call(op.FreeStates(name, keep))
            caller.cached += [slot for place, slot in enumerate(tracks) if place == keep and slot != -1]
        session.call(table.Free(name))
        _read(session, name)


class Donate(Move, frozen=True):
    request: int

    def play(self, session: Session) -> None:
        name = f"r{self.request}"
        if _tracks(session, name) and (slot := _take_slot(session)):
            session.memory(_Caller).cached += session.call(op.Donate(name, slot)).tensor.tolist()
            _read(session, name)


class ToggleSecondTrack(Move, frozen=True):
    """Lazy tracking fills its second place when it needs it, and empties it again."""

    request: int

    def play(self, session: Session) -> None:
        name = f"r{self.request}"
        tracks = _tracks(session, name)
        if len(tracks) < 2 or not session.config.enable_mamba_extra_buffer_lazy:
            return
        if tracks[1] != -1:
            session.call(op.SetTrack(name, 1, -1))
            session.call(op.MambaFree([tracks[1]]))
        elif slot := _take_slot(session):
            session.call(op.SetTrack(name, 1, slot))
        _read(session, name)


class Cache(Move, frozen=True):
    count: int

    def play(self, session: Session) -> None:
        if (taken := session.call(op.MambaAlloc(self.count))) is not None:
            session.memory(_Caller).cached += taken.tensor.tolist()


class Evict(Move, frozen=True):
    """The latest first."""

    count: int

    def play(self, session: Session) -> None:
        cached = session.memory(_Caller).cached
        session.call(op.MambaFree([cached.pop() for _ in range(min(self.count, len(cached)))]))


class LookUp(Move, frozen=True):
    layer: int

    def play(self, session: Session) -> None:
        layers = session.config.mamba_layer_ids
        session.call(op.SlotsOfRows(list(range(session.config.size, -1, -1))))
        session.call(op.ReadLayer(layers[self.layer % len(layers)]))


class Overwrite(Move, frozen=True):
    """Copies into `count` states that `seed` picks, or clears them."""

    count: int
    seed: int
    through_host: bool = False
    clear: bool = False

    def play(self, session: Session) -> None:
        random, used = Random(self.seed), used_slots(session.config.mamba_size + 1)
        targets = random.sample(used[1:], min(self.count, len(used) - 1))
        others = [slot for slot in used if self.through_host or slot not in targets]
        copy = op.CopyThroughHost if self.through_host else op.CopyStates
        session.call(op.ClearStates(targets) if self.clear else copy(random.choices(others, k=len(targets)), targets))
