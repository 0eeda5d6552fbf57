"""The allocators as the engine sees them."""

from collections.abc import Sequence
from typing import Any

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators import rules
from kvconform.conformance.allocators.invariants import PlainInvariants, SwaInvariants
from kvconform.conformance.allocators.relocation import Numbering, relocated
from kvconform.conformance.allocators.snapshot import Start
from kvconform.contract import Backend, PagedConfig, SwaConfig, TokenConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Component, Invariants, Operation, State
from kvconform.engine.errors import BadInputError
from kvconform.engine.scenario import Call, Step
from kvconform.engine.values import Mapping

MAX_SLOTS = 1 << 25
_FACTS = ("size", "size_full", "size_swa", "page_size", "need_sort")


def check_slots(name: str, size: int) -> None:
    if size > MAX_SLOTS:
        raise BadInputError(f"{name} {size} is past the limit of {MAX_SLOTS} slots")


class AllocatorComponent(Component):
    shows_free_order = True
    numbering = Numbering()

    def check_size(self, config: Any) -> None:
        for name in ("size", "size_swa"):
            check_slots(name, getattr(config, name, 0))

    def fill(self, subject: Any, config: Any, seed: int) -> None:
        """An allocator has no buffer."""

    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        facts = {name: getattr(subject, name) for name in _FACTS if name != "size_swa"}
        return {"available_size": subject.available_size(), **facts}

    def invariants(self, config: Any) -> Invariants:
        return PlainInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        if observation in _FACTS:
            return rules.SIZES
        return rules.MAPPING if observation == "swa_mapping" else operation.rule

    def loosen(self, calls: Sequence[Call]) -> Sequence[Step]:
        return list(relocated(calls, self.numbering))


class SwaComponent(AllocatorComponent):
    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        mapping = subject.full_to_swa_index_mapping.to("cpu", copy=True)
        return {
            "full_available_size": subject.full_available_size(),
            "swa_available_size": subject.swa_available_size(),
            **super().observe(subject, config, backend),
            "size_swa": subject.size_swa,
            "swa_mapping": Mapping(mapping, "full slot {}".format, config.page_size),
        }

    def invariants(self, config: Any) -> Invariants:
        return SwaInvariants(config)


TOKEN = AllocatorComponent(TokenConfig, [*op.COMMON, op.Merge, Start])
PAGED = AllocatorComponent(PagedConfig, [*op.EXTENDING, op.Merge, Start])
SWA = SwaComponent(SwaConfig, [*op.EXTENDING, *op.WINDOW, op.FreeSwaSegment, Start])
