"""Every short history of a component, and every pair of consecutive moves from each state within a bound.

The search runs on the reference alone, and gives scenarios. Those then run on a candidate as any others do.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvconform.contract import Backend
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.plan import Trial
from kvconform.engine.runner import run
from kvconform.engine.scenario import Plan, Scenario, Session, Step

TOUR_LENGTH = 60
"""After this many moves a tour ends, so that a failure is quick to shrink and a waived one hides little."""

History = tuple[int, ...]
"""Moves, each by its place in the space's steps."""


class Bounds(NamedTuple):
    depth: int
    """Every history of up to this many moves runs on a new instance."""
    reach: int
    """Every pair of moves runs from each state that is at most this many moves from the start."""


@dataclass(frozen=True, kw_only=True)
class Space(Scenario):
    """A component with a pool of a few pages. Its `steps` are the moves that the search combines.

    The first move resets the component. A move that makes no call is not possible in that state.
    """

    state: Callable[[Session], Hashable]
    """Is equal for states that differ only by symmetry, such as which page is which."""
    opening: Sequence[Step] = ()
    closing: Sequence[Step] = ()
    """These end each history, and show what no observation does, such as the order of the free pages."""

    def scenario(self, moves: Sequence[Step]) -> Scenario:
        return Scenario(self.component, self.config, [*self.opening, *moves, *self.closing], self.fill)


class _LackingError(Exception):
    """The step makes a call that the backend lacks, so the search must do without it."""

    def __init__(self, trial: Trial) -> None:
        self.step, self.reason = trial.step, trial.lacking


def search(space: Space, bounds: Bounds, target: Backend) -> Plan:
    """`target` is the reference with the candidate's limits."""
    resets, notes = True, list[str]()
    while True:
        try:
            return replace(_Search(space, bounds, target, resets).plan(), fitted=notes)
        except _LackingError as lacking:
            if lacking.step in space.opening or space.steps == [lacking.step]:
                raise UnsupportedError(lacking.reason) from None
            resets = resets and lacking.step != space.steps[0]
            notes.append(f"the search does without a move, as {lacking.reason}")
            steps, closing = ([step for step in each if step != lacking.step] for each in (space.steps, space.closing))
            space = replace(space, steps=steps, closing=closing)


@dataclass
class _Play:
    """A step that is a function."""

    function: Callable[[Session], None]

    def play(self, session: Session) -> None:
        self.function(session)


class _Search:
    def __init__(self, space: Space, bounds: Bounds, target: Backend, resets: bool) -> None:
        self._space, self._bounds, self._target, self._resets = space, bounds, target, resets
        self._moves = range(len(space.steps))
        self._paths: dict[Hashable, History] = {}
        """A shortest history to each state."""
        self._next: dict[Hashable, dict[int, Hashable]] = {}
        """The moves that are possible in each state, and where they lead."""
        self._untried: dict[tuple[Hashable, int], list[int]] = {}
        """For a state and a move from it, the moves that have not yet followed that one."""
        self._num_pairs = 0

    def plan(self) -> Plan:
        depth, reach = self._bounds
        self._discover(max(reach, depth - 1))
        states = [state for state, path in self._paths.items() if len(path) <= reach]
        self._untried = {(state, move): list(self._moves) for state in states for move in self._next[state]}
        histories, tours = list(self._histories(next(iter(self._paths)), depth)), []
        while self._untried:
            tours.append(self._tour())
        scenarios = [self._space.scenario([self._space.steps[move] for move in each]) for each in histories + tours]
        counts = {"states": len(states), "pairs": self._num_pairs, "histories": len(histories), "depth": depth}
        return Plan(scenarios, counts)

    def _on_new_instance(self, function: Callable[[Session], None]) -> None:
        def opened(session: Session) -> None:
            for step in self._space.opening:
                self._try(session, step)
            function(session)

        run(replace(self._space.scenario([]), steps=[_Play(opened)]), self._target, None)

    def _try(self, session: Session, step: Step) -> bool:
        """Plays the step, and says whether it made a call."""
        trial = Trial(step, self._space, self._target)
        trial.play(session)
        if trial.lacking:
            raise _LackingError(trial)
        return trial.num_calls > 0

    def _discover(self, distance: int) -> None:
        """Finds the states in the order of their distance from the start."""
        start = self._state_after((), closed=True)
        self._paths[start] = ()
        waiting = deque([start])
        while waiting:
            path = self._paths[state := waiting.popleft()]
            after = {move: self._state_after((*path, move)) for move in self._moves}
            self._next[state] = {move: reached for move, reached in after.items() if reached is not None}
            for move, reached in self._next[state].items():
                if reached not in self._paths and len(path) < distance:
                    self._paths[reached] = (*path, move)
                    waiting.append(reached)

    def _state_after(self, history: History, closed: bool = False) -> Hashable:
        """Gives None if the last move is not possible. With `closed`, it also tries the closing steps."""
        reached = []

        def replay(session: Session) -> None:
            possible = [True, *(self._try(session, self._space.steps[move]) for move in history)]
            reached.append(self._space.state(session) if possible[-1] else None)
            for step in self._space.closing if closed else ():
                self._try(session, step)

        self._on_new_instance(replay)
        return reached[0]

    def _histories(self, state: Hashable, depth: int) -> Iterator[History]:
        """Gives those of exactly this depth. Each shorter one is the start of some of them."""
        for move, reached in self._next[state].items():
            yield from ((move, *rest) for rest in (self._histories(reached, depth - 1) if depth > 1 else [()]))

    def _tour(self) -> History:
        """Walks the reference through as many untried pairs as it can, and notes each that it really makes."""
        tour: list[int] = []

        def walk(session: Session) -> None:
            state, last = self._space.state(session), None
            goal = next(iter(self._untried))
            way = deque([*self._paths[goal[0]], goal[1]])
            while way or ((len(tour) < TOUR_LENGTH or last in self._untried) and self._untried):
                if not way:
                    way += self._way_on(last, state)
                    if not way:
                        return
                move = way.popleft()
                is_possible = self._try(session, self._space.steps[move])
                if last is not None and move in self._untried.get(last, ()):
                    self._num_pairs += is_possible
                    self._untried[last].remove(move)
                    if not self._untried[last]:
                        del self._untried[last]
                if is_possible:
                    tour.append(move)
                    state, last = self._space.state(session), (state, move)

        self._on_new_instance(walk)
        return tuple(tour)

    def _way_on(self, last: tuple[Hashable, int] | None, state: Hashable) -> History:
        """The next moves of a tour: an untried pair's second move, or else the way to one's first."""
        promising = [move for move in self._moves if (state, move) in self._untried]
        if last is not None and last in self._untried:
            return (next((move for move in self._untried[last] if move in promising), self._untried[last][0]),)
        if promising:
            return (promising[0],)
        for move, reached in self._next.get(state, {}).items():
            if any((reached, then) in self._untried for then in self._moves):
                return (move,)
        goal, first = next(iter(self._untried))
        if self._paths.get(state) == ():
            return *self._paths[goal], first
        return (0,) if self._resets and last and last[1] != 0 else ()  # A reset may not lead back to the start.
