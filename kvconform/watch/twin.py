"""The reference allocator that repeats a live allocator's calls, and the short traces that show where they part."""

from typing import Any

import msgspec
import numpy as np
import torch

from kvconform.conformance.allocators.snapshot import FreeLists, Start
from kvconform.contract import SwaConfig
from kvconform.contract.configs import AllocatorConfig
from kvconform.engine.trace import TraceStep, header_of
from kvconform.reference.allocators.rows import Growth
from kvconform.reference.backend import REFERENCE
from kvconform.watch.journal import Array

_LONGEST_TRACE = 4096
"""In slots."""


class Twin:
    def __init__(self, config: AllocatorConfig) -> None:
        self._config, self._page_size = config, config.page_size
        self._reference = REFERENCE.create(config)
        self._late: list[tuple[str, list[Any]]] = []

    def take(self, num_pages: int) -> list[Array] | None:
        """Gives the next pages of each pool, or None if there are too few.

        A batch takes its pages in order, as one new row of whole pages does. The reference is asked for that row,
        because its loop over the requests of a decode would take longer than all the rest of the watch.
        """
        self.catch_up()
        size, is_paged = num_pages * self._page_size, self._page_size > 1
        slots = self._reference.extend([Growth(0, size, -1)]) if is_paged else self._reference.alloc(size)
        if slots is None:
            return None
        pools = [slots.numpy()[:: self._page_size]]
        if isinstance(self._config, SwaConfig):
            pools.append(self._reference.full_to_swa_index_mapping.numpy()[pools[0]])
        return [first_slots // self._page_size for first_slots in pools]

    def call(self, name: str, *arguments: Any) -> None:
        """Raises IllegalCallError if the reference refuses the call."""
        if not name.startswith("free_swa"):
            self.catch_up()
        self._call(self._reference, name, list(arguments))

    def free_in_full_pool(self, name: str, *arguments: Any) -> None:
        """Repeats a free that SGLang's tree makes on the full pool inside a window allocator.

        The tree frees those pages' window pages afterwards. With "page_start" the reference takes the two frees only
        in the other order, which gives the same free lists.
        """
        if getattr(self._config, "free_rule", None) == "page_start":
            self._late.append((name.replace("free", "free_full"), list(arguments)))
        else:
            self._call(self._reference.full, name, list(arguments))

    def catch_up(self) -> None:
        late, self._late = self._late, []
        for name, arguments in late:
            self._call(self._reference, name, arguments)

    @staticmethod
    def _call(allocator: Any, name: str, arguments: list[Any]) -> None:
        if name.endswith("segments"):
            getattr(allocator, name)([(torch.from_numpy(slots), start_pos) for slots, start_pos in arguments])
        elif name == "free_swa_segment":
            ((slots, start_pos),) = arguments
            allocator.free_swa_segment(torch.from_numpy(slots), start_pos=start_pos)
        else:
            getattr(allocator, name)(*map(torch.from_numpy, arguments))


def trace_of_a_double_free(config: AllocatorConfig, page: int) -> bytes:
    slots = list(range(page * config.page_size, (page + 1) * config.page_size))
    first = TraceStep("alloc", {"need_size": 1}, returns=slots)
    if config.page_size > 1:
        lengths = {"prefix_lens": [0], "seq_lens": [config.page_size], "last_loc": [-1]}
        first = TraceStep("alloc_extend", lengths, returns=slots)
    pools = [FreeLists([page]), FreeLists([1])][: 1 + isinstance(config, SwaConfig)]
    return _trace(config, Start(pools), [first, *[TraceStep("free", {"indices": slots})] * 2])


def trace_of_an_allocation(
    config: AllocatorConfig, step: TraceStep, due_pages: list[Array], mapped: Array, peers: Array
) -> bytes | None:
    """The trace starts with only those pages free that the reference gave, and has the live allocator's result."""
    if max(len(step.returns or ()), len(due_pages[0]) * config.page_size) > _LONGEST_TRACE:
        return None
    is_mapped = (mapped > 0) & np.array(isinstance(config, SwaConfig))
    pools = [FreeLists(pages.tolist()) for pages in due_pages]
    return _trace(config, Start(pools, mapped[is_mapped].tolist(), peers[is_mapped].tolist()), [step])


def _trace(config: AllocatorConfig, start: Start, steps: list[TraceStep]) -> bytes:
    header = header_of(config, "a watched server", "the calls behind a finding, cut down to its pages", start)
    return msgspec.json.Encoder().encode_lines([header, *steps])
