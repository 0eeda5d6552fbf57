"""The steps on sessions and their turns, as a trace has them. The other steps are the lifecycle's."""

from array import array
from collections.abc import Sequence
from typing import ClassVar

from kvconform.conformance.lifecycle import operations as lifecycle
from kvconform.conformance.lifecycle.session import rules
from kvconform.conformance.lifecycle.session.server import Flight, SessionServer
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError
from kvconform.engine.values import Value


class Open(Operation, frozen=True):
    op, rule, returns = "open_session", rules.OPEN, True
    session: str

    def run(self, subject: SessionServer, context: Context) -> Value:
        return subject.lifecycle.open_session(self.session)


class Close(Operation, frozen=True):
    op, rule = "close_session", rules.CLOSE
    session: str

    def run(self, subject: SessionServer, context: Context) -> None:
        subject.lifecycle.close_session(self.session)


class Reap(Operation, frozen=True):
    op, rule = "reap_sessions", rules.CLOSE

    def run(self, subject: SessionServer, context: Context) -> None:
        subject.lifecycle.reap_sessions()


class NewTurn(Operation, frozen=True):
    """It gives the turn's whole prompt, or None if the session refuses it."""

    op, rule, returns = "new_turn", rules.TURN, True
    skip_radix_cache_insert: ClassVar[bool] = False
    session: str
    tokens: Sequence[Int]
    extra_key: str | None = None

    def run(self, subject: SessionServer, context: Context) -> Value:
        if context.name is None or context.name in subject.requests:
            raise BadInputError("a turn needs a new name in `as`")
        turn = subject.lifecycle.new_turn(self.session, array("q", self.tokens), extra_key=self.extra_key)
        if turn is None:
            return None
        subject.requests[context.name], subject.turns[context.name] = turn, Flight(self.session)
        return list(turn.origin_input_ids)


class Admit(lifecycle.Admit, frozen=True):
    rule = rules.RESUME


class CacheUnfinished(lifecycle.CacheUnfinished, frozen=True):
    rule = rules.SHARE


class Finish(lifecycle.OnRequest, frozen=True):
    op, rule = "finish_turn", rules.FINISH
    finished_len: Int | None = None

    def run(self, subject: SessionServer, context: Context) -> None:
        with subject.parking(self.req, self.finished_len):
            subject.lifecycle.finish_turn(subject.turn(self.req), subject.cache, self.finished_len)
        del subject.turns[self.req]


class Retract(lifecycle.OnRequest, frozen=True):
    op, rule = "retract_turn", rules.RETRACT

    def run(self, subject: SessionServer, context: Context) -> None:
        with subject.parking(self.req):
            subject.lifecycle.retract_turn(subject.turn(self.req), subject.cache)


class Abort(lifecycle.OnRequest, frozen=True):
    op, rule = "abort_turn", rules.ABORT

    def run(self, subject: SessionServer, context: Context) -> None:
        subject.lifecycle.abort_turn(subject.turn(self.req), subject.cache)
        subject.live.pop(self.req, None)
        del subject.turns[self.req]


ALL: list[type[Operation]] = [
    *(Open, Close, Reap, NewTurn, Admit, CacheUnfinished, Finish, Retract, Abort),
    *(lifecycle.NewRequest, lifecycle.Extend, lifecycle.Decode, lifecycle.SpecDecode, lifecycle.Slide),
    *(lifecycle.MakeRoom, lifecycle.Release, lifecycle.GroupBegin, lifecycle.GroupEnd, lifecycle.ReadKv),
]
