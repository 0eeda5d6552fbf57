"""The known defects of SGLang's releases, their minimal cases, and the steering that keeps other cases clear."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from random import Random

import msgspec

from kvconform.conformance.upstream.defect import Defect, Moment, left_out
from kvconform.contract.discovery import modules_of
from kvconform.contract.profiles import VALUES
from kvconform.engine.component import Component
from kvconform.engine.jsonl import parse, read_lines
from kvconform.engine.scenario import Call, Case, Scenario, Session
from kvconform.engine.trace import Header, read_trace

DEFECTS: dict[str, Defect] = {
    defect.id: defect for module in modules_of(__name__) for defect in getattr(module, "DEFECTS", ())
}
"""Each module of this package lists its own in `DEFECTS`."""


@cache
def component_of(name: str) -> str:
    """The component of a defect's minimal case."""
    return parse(*next(read_lines(DEFECTS[name].trace)), Header).component


def defect_cases(components: Mapping[str, Component]) -> Iterator[Case]:
    """Each minimal case is an ordinary one, which a right backend passes."""
    for name in DEFECTS:
        yield Case(f"{component_of(name)}/defect/{name}", "smoke", partial(_minimal, name, components))


def _minimal(name: str, components: Mapping[str, Component], _: Random) -> Scenario:
    """Its options are left open, so that it runs under each release's profile. The reference says what is due."""
    scenario = read_trace(DEFECTS[name].trace, components)
    options = dict.fromkeys(VALUES.keys() & set(scenario.config.__struct_fields__))
    steps = [step.unchecked() for step in scenario.steps if isinstance(step, Call)]
    return replace(scenario, config=msgspec.structs.replace(scenario.config, **options), steps=steps)


@dataclass(frozen=True)
class Steering:
    """Marks each call with the defects whose condition it meets, and changes or drops it for those in `avoided`."""

    known: tuple[str, ...]
    avoided: frozenset[str] = frozenset()

    def steer(self, call: Call, session: Session, earlier: Sequence[Call]) -> tuple[Call | None, list[str]]:
        met: list[str] = []
        avoided: list[str] = []
        for name in self.known:
            defect, at = DEFECTS[name], Moment(session.config, call.operation, session.state, earlier)
            if not defect.meets(at):
                continue
            if name not in self.avoided or defect.config_instead or not defect.is_certain(at):
                met.append(name)
            elif defect.before is not None:
                session.call(defect.before)
                avoided.append(name)
            elif (changed := defect.instead(call)) is None:
                return None, [name]
            else:
                call, avoided = changed, [*avoided, name]
        return replace(call, meets=tuple(met)), avoided

    def applied_to(self, scenario: Scenario) -> Scenario:
        config = scenario.config
        for defect in (DEFECTS[name] for name in self.known if name in self.avoided):
            config = defect.config_instead(config) if defect.config_instead else config
        return replace(scenario, config=config, steering=self)

    def and_milder(self) -> list["Steering"]:
        """Lists this steering, then one that keeps every call and the config, and then one that changes nothing."""
        keeping = frozenset(
            name for name in self.avoided if DEFECTS[name].instead is not left_out or DEFECTS[name].before
        )
        return [replace(self, avoided=each) for each in dict.fromkeys([self.avoided, keeping, frozenset()])]
