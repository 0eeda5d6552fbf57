"""What happens to a server with sessions. The moves go by the observations, so they cope with a call left out."""

from dataclasses import dataclass

from kvconform.conformance.lifecycle import operations as lifecycle
from kvconform.conformance.lifecycle.session import operations as op
from kvconform.engine.scenario import Move, Session


@dataclass(eq=False)
class _Job:
    name: str
    prompt_len: int
    output_len: int
    known: int
    """How many of its tokens exist so far."""
    goal: int
    """How many will exist when the server notices its end."""
    is_turn: bool
    phase: str = "prefill"
    """It is "prefill", "decode", or "stalled" after a chunk that did not become the next prefix."""
    has_resumed: bool = False


class _Jobs:
    def __init__(self) -> None:
        self.all: list[_Job] = []
        self.count = 0

    def pick(self, which: int) -> list[_Job]:
        return [self.all[which % len(self.all)]] if self.all else []


def _opening(length: int, shared: int, serial: int) -> list[int]:
    """All prompts start alike, so that they share nodes and split them."""
    return [at % 7 + 100 * serial * (at >= shared) for at in range(length)]


class Say(Move, frozen=True):
    """A session's next turn. The model samples `overshoot` more tokens than the turn keeps."""

    session: str
    input_len: int
    output_len: int = 0
    overshoot: int = 0
    shared: int = 0

    def play(self, session: Session) -> None:
        jobs, config = session.memory(_Jobs), session.config
        jobs.count += 1
        length = self.input_len or int(self.session not in session.state["computed"])  # A first turn needs a token.
        name = f"t{jobs.count}"
        if (prompt := session.call(op.NewTurn(self.session, _opening(length, self.shared, jobs.count)), name)) is None:
            return
        overshoot = min(self.overshoot, self.overshoot if config.speculative else 1) * (self.output_len > 0)
        job = _Job(name, len(prompt), self.output_len, len(prompt), len(prompt) + self.output_len + overshoot, True)
        jobs.all.append(job)


class Ask(Move, frozen=True):
    """A request of no session."""

    input_len: int
    output_len: int = 0
    shared: int = 0

    def play(self, session: Session) -> None:
        jobs, length = session.memory(_Jobs), max(self.input_len, 1)
        jobs.count += 1
        session.call(lifecycle.NewRequest(_opening(length, self.shared, jobs.count)), name := f"r{jobs.count}")
        jobs.all.append(_Job(name, length, self.output_len, length, length + self.output_len, False))


class Admit(Move, frozen=True):
    """Admits every waiting request, and aborts those that cannot be served."""

    def play(self, session: Session) -> None:
        for job in [job for job in session.memory(_Jobs).all if job.name not in session.state["rows"]]:
            if job.goal > session.config.max_context_len or session.call(op.Admit(job.name)) is None:
                _abort(session, job)
            job.phase, job.has_resumed = "prefill", job.name in session.state["requests"]


class Tick(Move, frozen=True):
    """One step of the scheduler: admission, a decode batch, a prefill batch, and the ends of requests."""

    chunk: int = 1 << 20
    """The most tokens that one request computes in a prefill."""
    drafts: int = 0
    grouped: bool = False

    def play(self, session: Session) -> None:
        Admit().play(session)
        for phase, run in (("decode", self._decode), ("prefill", self._prefill)):
            if (batch := _running(session, phase)) and not run(session, batch):
                _give_way(session, batch[-1])
        done = [job for job in _running(session, "decode") if job.known == job.goal]
        if grouped := self.grouped and done:
            session.call(lifecycle.GroupBegin())
        for job in done:
            _finish(session, job)
        if grouped:
            session.call(lifecycle.GroupEnd())

    def _prefill(self, session: Session, batch: list[_Job]) -> bool:
        """Like `_decode`, it says whether there was room."""
        ends = [min(job.known, len(session.state["rows"][job.name]["slots"]) + max(self.chunk, 1)) for job in batch]
        sampled = [
            _sample(job, 1)[0] if end == job.known < job.goal else None for job, end in zip(batch, ends, strict=True)
        ]
        if session.call(lifecycle.Extend([job.name for job in batch], ends, sampled)) is None:
            return False
        for job, end, token in zip(batch, ends, sampled, strict=True):
            is_chunk = end < job.known
            job.phase = "prefill" if is_chunk else "decode"
            job.known += token is not None
            if not is_chunk and job.known == job.goal:
                continue
            if session.call(op.CacheUnfinished(job.name, is_chunk)) is None and is_chunk:
                job.phase = "stalled"
                _give_way(session, job)
            elif job.has_resumed:
                _slide(session, job)
        return True

    def _decode(self, session: Session, batch: list[_Job]) -> bool:
        names, config = [job.name for job in batch], session.config
        for job in batch:
            _slide(session, job)
        if config.speculative:  # How many drafts are accepted follows from the position, so that it varies.
            sampled = [_sample(job, 1 + job.known % (self.drafts + 1)) for job in batch]
            reserves = [min(job.known + self.drafts, config.max_context_len) for job in batch]
            slots = session.call(lifecycle.SpecDecode(names, reserves, sampled))
        else:
            sampled = [_sample(job, 1) for job in batch]
            slots = session.call(lifecycle.Decode(names, [token for (token,) in sampled]))
        for job, tokens in zip(batch, sampled, strict=True):
            job.known += len(tokens) * (slots is not None)
        return slots is not None


class Serve(Move, frozen=True):
    """Ticks until no request is left, or for long enough that one which fits has ended."""

    tick: Tick = Tick()

    def play(self, session: Session) -> None:
        for _ in range(40):
            if session.memory(_Jobs).all:
                self.tick.play(session)


class Abort(Move, frozen=True):
    which: int = 0

    def play(self, session: Session) -> None:
        for job in session.memory(_Jobs).pick(self.which):
            _abort(session, job)


class Retract(Move, frozen=True):
    which: int = 0

    def play(self, session: Session) -> None:
        for job in session.memory(_Jobs).pick(self.which):
            if job.is_turn and job.name in session.state["rows"]:
                session.call(op.Retract(job.name))


class Drain(Move, frozen=True):
    """Ends every request and session, empties the tree, and fills the pool once, which shows the free order."""

    def play(self, session: Session) -> None:
        config = session.config
        for job in list(session.memory(_Jobs).all):
            _abort(session, job)
        for name in session.state["sessions"]:
            session.call(op.Close(name))
        session.call(lifecycle.MakeRoom(max(config.size, config.size_swa or 0)))
        Ask(min(config.size, config.size_swa or config.size) - 2 * config.page_size * config.unified).play(session)
        Tick().play(session)


def _running(session: Session, phase: str) -> list[_Job]:
    return [job for job in session.memory(_Jobs).all if job.phase == phase and job.name in session.state["rows"]]


def _sample(job: _Job, count: int) -> list[int]:
    """Each request has an output of its own, so that no turn can pass with the KV of an aborted one."""
    return [100 * int(job.name[1:]) + 10 + at % 7 for at in range(job.known, min(job.known + count, job.goal))]


def _slide(session: Session, job: _Job) -> None:
    if (window := session.config.sliding_window_size) is not None:
        lengths = session.state["requests"][job.name]
        if lengths["committed"] - window - lengths["swa_evicted"] >= session.config.page_size:
            session.call(lifecycle.Slide(job.name, lengths["committed"]))


def _finish(session: Session, job: _Job) -> None:
    session.memory(_Jobs).all.remove(job)
    if job.is_turn:  # A turn that matched anew after a retraction has shared its output, and cannot end before that.
        shared = session.state["rows"][job.name]["protected"] + 1 - job.prompt_len
        session.call(op.Finish(job.name, max(job.output_len, shared)))
    else:
        session.call(lifecycle.Release(job.name))


def _give_way(session: Session, job: _Job) -> None:
    """A turn is retracted once. That frees next to nothing, so the second time it is aborted."""
    if job.is_turn and job.name in session.state["requests"] and not session.state["turns"][job.name]["retractions"]:
        session.call(op.Retract(job.name))
    else:
        _abort(session, job)


def _abort(session: Session, job: _Job) -> None:
    if job.is_turn:
        session.call(op.Abort(job.name))
    elif job.name in session.state["rows"]:
        if job.name not in session.state["requests"]:  # Only a refusal lets a request with no row be released.
            session.call(lifecycle.Extend([job.name], [job.known], [None], turned_away=True))
        session.call(lifecycle.Release(job.name, is_insert=False))
    if job.name not in session.state["turns"]:
        session.memory(_Jobs).all.remove(job)
