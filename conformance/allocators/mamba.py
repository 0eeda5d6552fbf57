"""The Mamba allocator as the engine sees it: its calls, its invariants and its moves. The hybrid table has one."""

from typing import Any, ClassVar

from kvconform.conformance.allocators import moves, rules
from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.components import AllocatorComponent
from kvconform.conformance.allocators.ledger import Ledger
from kvconform.contract import Backend
from kvconform.contract.allocators.mamba import MambaAllocator, MambaConfig
from kvconform.engine.component import Int, Invariants, Operation, State
from kvconform.engine.context import Context
from kvconform.engine.errors import expect
from kvconform.engine.scenario import Move, Session
from kvconform.engine.values import Value


class ReserveBegin(Operation, frozen=True):
    op, rule = "alloc_group_begin", rules.MAMBA_RESERVE
    num_reqs: Int

    def run(self, subject: Any, context: Context) -> None:
        _allocator(subject).alloc_group_begin(self.num_reqs)


class ReserveEnd(Operation, frozen=True):
    op, rule = "alloc_group_end", rules.MAMBA_RESERVE

    def run(self, subject: Any, context: Context) -> None:
        _allocator(subject).alloc_group_end()


def _allocator(subject: Any) -> MambaAllocator:
    allocator: MambaAllocator = getattr(subject, "mamba_allocator", subject)
    return allocator


class SlotInvariants:
    """Which slots are in the reserve does not show, so only their number is followed."""

    def __init__(self, size: int, observation: str) -> None:
        self.ledger = Ledger("state pool", size, 1)
        self._observation = observation
        self._reserved = 0

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        match operation:
            case op.Alloc(need_size):
                expect(rules.REFUSAL, "refused", not self.fits([need_size]), result is None)
                if result is not None:
                    expect(rules.ALLOC, "slots", need_size, len(result.tensor))
                    self.take(result.tensor.tolist())
            case op.Free(indices):
                self.ledger.give_back(indices, hold=False)
            case ReserveBegin(num_reqs):
                self._reserved = num_reqs if num_reqs <= self.ledger.available() else 0
            case ReserveEnd():
                self._reserved = 0
            case _ if operation.op == "clear":
                self.ledger.clear()
                self._reserved = 0
        due = self.ledger.available() - self._reserved
        expect(rules.CONSERVED, self._observation, due, after[self._observation])

    def fits(self, need_sizes: list[int]) -> bool:
        return sum(need_sizes) + max(self._reserved - need_sizes.count(1), 0) <= self.ledger.available()

    def take(self, taken: list[int]) -> None:
        """The result of one `alloc`."""
        self.ledger.own(taken)
        if len(taken) == 1 and self._reserved:
            self._reserved -= 1


class MambaComponent(AllocatorComponent):
    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        sizes = [name for name in ("available_size", "schedulable_available_size") if name not in backend.unobserved]
        return {**{name: getattr(subject, name)() for name in sizes}, "size": subject.size}

    def invariants(self, config: Any) -> Invariants:
        return SlotInvariants(config.size, "available_size")


MAMBA = MambaComponent(MambaConfig, [op.Alloc, op.Free, op.Clear, ReserveBegin, ReserveEnd])


class ToggleReserve(Move, frozen=True):
    num_reqs: int

    def play(self, session: Session) -> None:
        caller = session.memory(moves.Caller)
        session.call(ReserveEnd() if caller.in_group else ReserveBegin(self.num_reqs))
        caller.in_group = not caller.in_group


class EndReserve(Move, frozen=True):
    """Ends the reserve, whether or not there is one."""

    def play(self, session: Session) -> None:
        session.call(ReserveEnd())
        session.memory(moves.Caller).in_group = False


class BeginReserve(Move, frozen=True):
    num_reqs: int

    def play(self, session: Session) -> None:
        if not session.memory(moves.Caller).in_group:
            ToggleReserve(self.num_reqs).play(session)


class Drain(Move, frozen=True):
    """Takes every free slot and asks for one more, which shows the free order."""

    alloc: ClassVar[type[op.Alloc]] = op.Alloc
    observation: ClassVar[str] = "available_size"

    def play(self, session: Session) -> None:
        if session.memory(moves.Caller).in_group:
            ToggleReserve(0).play(session)
        for need_size in (session.state[self.observation], 1):
            session.call(self.alloc(need_size))
