"""The unified allocator as the engine sees it."""

from typing import Any

import torch
from torch import Tensor

from kvconform.conformance.allocators import rules
from kvconform.conformance.allocators.components import AllocatorComponent, check_slots
from kvconform.conformance.allocators.unified import operations as op
from kvconform.conformance.allocators.unified.invariants import UnifiedInvariants
from kvconform.conformance.allocators.unified.layout import buffer_bytes, sides
from kvconform.contract import Backend
from kvconform.contract.allocators.unified import UnifiedSwaConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Invariants, Operation, State
from kvconform.engine.errors import BadInputError
from kvconform.engine.tensors import pattern
from kvconform.engine.values import Data, Mapping

MAX_BYTES = 1 << 26
MAX_PAGES = 1 << 18


class UnifiedComponent(AllocatorComponent):
    def check_size(self, config: Any) -> None:
        if buffer_bytes(config) > MAX_BYTES or any(len(side.pages) > MAX_PAGES for side in sides(config)):
            raise BadInputError(f"the buffer is past the limit of {MAX_BYTES} bytes or {MAX_PAGES} pages on a side")
        check_slots("the full side's size", len(sides(config)[0].pages) * config.page_size)

    def fill(self, subject: Any, config: Any, seed: int) -> None:
        subject.buffer.copy_(pattern(f"{seed} buffer", torch.uint8, (buffer_bytes(config),)))

    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        num_pages = sides(config)[0].pages[0] + 1
        return {
            "full_page_table": _page_table(subject.full_v2p_page_table, num_pages),
            "swa_page_table": _page_table(subject.swa_v2p_page_table, num_pages),
            "full_available_size": subject.full_available_size(),
            "swa_available_size": subject.swa_available_size(),
            **super().observe(subject, config, backend),
            "size_swa": subject.size_swa,
            "buffer": Data(subject.buffer.to("cpu", copy=True), "byte {}".format),
        }

    def invariants(self, config: Any) -> Invariants:
        return UnifiedInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        if observation.endswith("_page_table") and not isinstance(operation, op.Transfer):
            return rules.UNIFIED_PLACEMENT
        return rules.UNIFIED_BYTES if observation == "buffer" else super().blame(config, operation, observation, index)


def _page_table(table: Tensor, num_pages: int) -> Mapping:
    """An entry for each virtual page, then the one for key -1. How long a port's table is does not matter."""
    entries = table[: min(num_pages, len(table) - 1)].cpu()
    missing = entries.new_full((num_pages - len(entries),), -1)
    return Mapping(torch.cat([entries, missing, table[-1:].cpu()]), "virtual page {}".format)


UNIFIED = UnifiedComponent(UnifiedSwaConfig, op.ALL)
