"""What the two schedulers do. A move names a request by its place among those that are not over."""

from kvconform.conformance.lifecycle.transfer import operations as op
from kvconform.conformance.lifecycle.transfer.invariants import progress_of, tail_start
from kvconform.contract.lifecycle.transfer import ROLES, Role
from kvconform.engine.scenario import Move, Session


def _choose(names: list[str], number: int) -> str | None:
    return names[number % len(names)] if names else None


def _at_stage(session: Session, *stages: str) -> list[str]:
    return [name for name, progress in session.state["progress"].items() if progress["stage"] in stages]


class Arrive(Move, frozen=True):
    """A request arrives, and the decode end allocates ahead. It shares up to `shared_pages` with another request.

    With two outputs or more it resumes, and has no transfer.
    """

    prompt_len: int
    output_len: int = 0
    shared_pages: int = 0
    lender: int = 0

    def play(self, session: Session) -> None:
        config, number = session.config, len(session.state["progress"])
        prompt_len = min(max(self.prompt_len, 1), config.max_context_len - self.output_len)
        session.call(op.NewRequest(prompt_len, number, self.output_len), name := f"r{number}")
        lender = _choose([*session.state["decode_rows"]], self.lender)
        tail = tail_start(config, prompt_len + max(self.output_len - 1, 0))
        most = min(len(session.state["decode_rows"].get(lender, ())), prompt_len, prompt_len if tail is None else tail)
        prefix_len = min(self.shared_pages, most // config.page_size) * config.page_size
        session.call(op.PreAlloc(name, lender if prefix_len else None, prefix_len))


class Compute(Move, frozen=True):
    """The prefill end computes a chunk. A chunk that ends the prompt takes up to `spare` slots after it."""

    request: int
    num_tokens: int
    spare: int = 0

    def play(self, session: Session) -> None:
        waiting = [name for name in _at_stage(session, "allocated", "named") if _has_work(session, name)]
        if name := _choose(waiting, self.request):
            _compute(session, name, self.num_tokens, self.spare)


def _has_work(session: Session, name: str) -> bool:
    progress = progress_of(session.state, name)
    return progress.output_len <= 1 and progress.computed < progress.prompt_len


def _compute(session: Session, name: str, num_tokens: int, spare: int) -> None:
    progress = progress_of(session.state, name)
    length = progress.computed + max(num_tokens, 1)
    if length >= progress.prompt_len:
        length = min(progress.prompt_len + spare, session.config.max_context_len)
    session.call(op.Prefill(name, length))


def _send(session: Session, name: str) -> None:
    progress = progress_of(session.state, name)
    if progress.stage == "allocated" and progress.output_len <= 1:
        session.call(op.Destination(name))
    if progress_of(session.state, name).stage == "named" and progress.computed:
        session.call(op.Send(name))


def _copy(session: Session, name: str) -> None:
    if progress_of(session.state, name).is_in_flight("prefill"):
        session.call(op.Copy(name))


class Send(Move, frozen=True):
    """The decode end names its pages if it has not, and the prefill end sends what is ready."""

    request: int

    def play(self, session: Session) -> None:
        if name := _choose(_at_stage(session, "allocated", "named"), self.request):
            _send(session, name)


class Copy(Move, frozen=True):
    request: int

    def play(self, session: Session) -> None:
        sent = [name for name in _at_stage(session, "named", "sent") if progress_of(session.state, name).sent]
        if name := _choose(sent, self.request):
            _copy(session, name)


class Deliver(Move, frozen=True):
    """The latest request makes the rest of its way, in chunks of this size, as far as the prefill end has room."""

    chunk: int
    spare: int = 0

    def play(self, session: Session) -> None:
        for name in _at_stage(session, "allocated", "named", "sent")[-1:]:
            computed = -1
            while computed < (computed := progress_of(session.state, name).computed):
                _send(session, name)
                _copy(session, name)
                if _has_work(session, name):
                    _compute(session, name, self.chunk, self.spare)


class Finish(Move, frozen=True):
    """One end releases a request. Unless `aborts`, it chooses among those that have arrived or have no transfer."""

    end: Role
    request: int
    aborts: bool = False

    def play(self, session: Session) -> None:
        config, everyone = (
            session.config,
            {name: progress_of(session.state, name) for name in session.state["progress"]},
        )
        lenders = {each.lender for each in everyone.values() if self.end == "decode"}
        done = {name for name, each in everyone.items() if each.stage in ("arrived", "ended") or each.output_len > 1}
        rows = [
            name for name in session.state[f"{self.end}_rows"] if name not in lenders and (self.aborts or name in done)
        ]
        if name := _choose(rows, self.request):
            others = any(each.is_in_flight(self.end) for other, each in everyone.items() if other != name)
            if not (others and config.kv == "unified" and not config.lazy_compaction):
                session.call(op.Release(self.end, name))


class Idle(Move, frozen=True):
    def play(self, session: Session) -> None:
        for role in ROLES if session.config.lazy_compaction else ():
            session.call(op.Idle(role))
