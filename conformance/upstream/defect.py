"""What is known of one defect of SGLang's, and the ways in which a case can steer around it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import msgspec
from packaging.version import Version

from kvconform.contract.profiles import RELEASES
from kvconform.engine.component import Operation, State
from kvconform.engine.scenario import Call
from kvconform.fixtures import TRACES

_KNOWN = [Version(name.removeprefix("sglang-")) for name in RELEASES]
FIRST, LAST = str(_KNOWN[0]), str(_KNOWN[-1])
PAGE = "docs/sglang-defects.md"


class Moment(NamedTuple):
    """A call that is about to be made, with the observations and the calls before it."""

    config: Any
    call: Any
    """Its operation."""
    state: State
    earlier: Sequence[Call]

    def named(self, *names: str) -> bool:
        return self.call.op in names

    def back_to(self, *names: str) -> Iterator[Any]:
        """Yields the earlier operations, the latest first, up to and with the latest one that has such a name."""
        for call in reversed(self.earlier):
            yield call.operation
            if call.operation.op in names:
                return

    def latest(self, *names: str) -> Any:
        """Gives the latest earlier operation that has one of these names, or None."""
        return next((each for each in self.back_to(*names) if each.op in names), None)

    def in_group(self) -> bool:
        latest = self.latest("free_group_begin", "free_group_end", "clear")
        return latest is not None and bool(latest.op == "free_group_begin")


def left_out(call: Call) -> None:
    """The case makes no call. To its moves, that looks like a refusal."""


def giving_up_inputs(call: Call) -> Call:
    return replace(call, gives_up_inputs=True)


def with_arguments(**fields: Any) -> Callable[[Call], Call]:
    def changed(call: Call) -> Call:
        operation: Operation = msgspec.structs.replace(call.operation, **fields)
        return replace(call, operation=operation)

    return changed


def turned_away(call: Call) -> Call | None:
    """The case makes no call. But the requests of a refused extend may be released, so they learn of the refusal."""
    return with_arguments(turned_away=True)(call) if call.operation.op == "extend" else None


@dataclass(frozen=True)
class Defect:
    id: str
    summary: str
    releases: tuple[str, str]
    """The first and the last release that have it."""
    components: Sequence[str]
    """Each is a name, or a pattern with `*`."""
    rules: Sequence[str]
    """The ids of the rules that it breaks."""
    when: str
    """Its condition in words, for its entry."""
    meets: Callable[[Moment], Any]
    instead: Callable[[Call], Call | None] = left_out
    """What a case does in place of a call that meets the condition."""
    before: Operation | None = None
    """A call after which the condition no longer holds. A case then makes both, and `instead` does not count."""
    is_certain: Callable[[Moment], Any] = lambda at: True
    """A call that meets the condition but not this is still made, as it nearly always works."""
    config_instead: Callable[[Any], Any] | None = None
    """Gives a config in which no call meets the condition, where the calls cannot do without."""
    shows_later: bool = False
    """The failure may come at a later call than the one that meets the condition."""
    device: str | None = None
    """The type of device on which SGLang takes the code that has it, if that is not every type."""
    owner: str = "SGLang"

    @property
    def trace(self) -> Any:
        """Its minimal case."""
        return TRACES.parent / "defects" / f"{self.id}.jsonl"

    @property
    def link(self) -> str:
        return f"{PAGE}#{self.id}"

    def concerns(self, component: str) -> bool:
        """A stack with sessions makes the lifecycle's calls too, and so has its defects."""
        names = (component, "lifecycle") if component == "lifecycle.session" else (component,)
        return any(fnmatchcase(name, each) for name in names for each in self.components)

    def is_in(self, release: str) -> bool:
        """A version between two known releases may have the defects of either, and a newer one those of the last."""
        version = Version(release)
        version = version if version.is_prerelease else Version(version.base_version)
        before = max((each for each in _KNOWN if each <= version), default=_KNOWN[0])
        after = min((each for each in _KNOWN if each >= version), default=_KNOWN[-1])
        first, last = map(Version, self.releases)
        return first <= after and before <= last
