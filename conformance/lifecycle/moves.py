"""What happens to a server: requests arrive, time passes, and clients hang up."""

from dataclasses import dataclass

from kvconform.conformance.lifecycle import operations as op
from kvconform.engine.scenario import Move, Session
from kvconform.scheduling.scheduler import Job, Policy, Scheduler


class Arrive(Move, frozen=True):
    """Its first `shared` tokens are its topic's, and the rest its variant's. So later turns repeat earlier output."""

    prompt_len: int
    output_len: int = 0
    shared: int = 0
    topic: int = 0
    variant: int = 0
    extra_key: str | None = None
    priority: int = 0
    skips_tree: bool = False
    reasons: bool = False

    def play(self, session: Session) -> None:
        scheduler = session.memory(Scheduler)
        length = min(self.prompt_len + self.output_len, session.config.max_context_len)
        tokens = [1000 * self.topic + at % 7 + 10 * (self.variant + 1) * (at >= self.shared) for at in range(length)]
        if prompt_len := min(self.prompt_len, length):
            job = Job(f"r{scheduler.arrivals}", tokens, prompt_len, not self.skips_tree, self.reasons)
            scheduler.submit(op.Calls(session), job, extra_key=self.extra_key, priority=self.priority)


class Tick(Move, frozen=True):
    policy: Policy = Policy()

    def play(self, session: Session) -> None:
        session.memory(Scheduler).step(op.Calls(session), self.policy)


def cached_prompt(length: int) -> list[Move]:
    """Serves a prompt of its own topic. It then holds the low slots, until the pool runs short."""
    return [Arrive(length, topic=9), Tick(Policy(chunk=length))] if length else []


class Abort(Move, frozen=True):
    which: int = 0
    keep: bool = False

    def play(self, session: Session) -> None:
        scheduler = session.memory(Scheduler)
        if jobs := [*scheduler.active, *scheduler.waiting]:
            scheduler.abort(op.Calls(session), jobs[self.which % len(jobs)], self.keep)


class Retract(Move, frozen=True):
    """With no pressure, as when a more urgent request needs the room."""

    which: int = 0
    back_up: bool = False

    def play(self, session: Session) -> None:
        scheduler = session.memory(Scheduler)
        if scheduler.active:
            scheduler.retract(op.Calls(session), scheduler.active[self.which % len(scheduler.active)], self.back_up)


class Inspect(Move, frozen=True):
    def play(self, session: Session) -> None:
        for name in list(session.state["requests"])[:1]:
            session.call(op.PageInfo(name))
            session.call(op.ReadKv(name))


@dataclass(frozen=True)
class Drain:
    """Ends every request, empties the tree, and serves one long prompt, which shows the free order."""

    def play(self, session: Session) -> None:
        scheduler, config = session.memory(Scheduler), session.config
        for job in [*scheduler.active, *scheduler.waiting]:
            scheduler.abort(op.Calls(session), job, keep=True)
        session.call(op.MakeRoom(max(config.size, config.size_swa or 0)))
        Arrive(min(config.size, config.size_swa or config.size) - 2 * config.page_size * config.unified).play(session)
        Tick().play(session)
