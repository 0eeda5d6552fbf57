"""A pool of any layout as named fields, each `[layers, slots, heads, dim]`. The other pools' families build on it."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvconform.conformance.pools import rules
from kvconform.contract import Backend
from kvconform.contract.rules import Rule
from kvconform.engine.component import Component, Operation, State
from kvconform.engine.context import Context
from kvconform.engine.tensors import MAX_TENSOR_BYTES, bits, pattern
from kvconform.engine.values import Data, Value

OBSERVED_SLOTS = 4096
"""A pool that is past the limit for a trace is too large to copy at each step. Only its last slots are observed."""


class Field(NamedTuple):
    views: Sequence[Tensor]
    """The pool's own memory, per layer. The last two axes are heads and elements, and the others count slots."""
    layer_ids: Sequence[int]
    page_size: int
    padded: bool = True
    """Slot 0 takes padding writes."""

    first_slot: int = 0
    """The views start at this slot."""

    def end(self) -> "Field":
        """Gives the field's last `OBSERVED_SLOTS` slots, or a few more to begin with a page."""
        slots_per_entry = self.shape()[1] // len(self.views[0])
        skipped = max(self.shape()[1] - OBSERVED_SLOTS, 0) // slots_per_entry
        views = [view[skipped:] for view in self.views]
        return self._replace(views=views, first_slot=skipped * slots_per_entry, padded=self.padded and not skipped)

    def shape(self) -> tuple[int, ...]:
        first = self.views[0]
        return len(self.views), first.shape[:-2].numel(), *first.shape[-2:]

    def place(self, first_slot: int) -> Callable[..., str]:
        layer_ids, page_size = self.layer_ids, self.page_size

        def words(layer: int, at: int, head: int, element: int) -> str:
            page, offset = divmod(first_slot + at, page_size)
            slot = f"slot {first_slot + at} (page {page}, offset {offset})"
            return f"layer {layer_ids[layer]}, {slot}, head {head}, element {element}"

        return words


Fields = dict[str, Field]


@dataclass(frozen=True, eq=False)
class Content(Data):
    """A copy of a field, from `first_slot` on."""

    first_slot: int = 0

    def places(self, slots: list[int]) -> Tensor:
        """Gives each slot's index in the copy, or -1 for a slot that is not in it."""
        return (torch.tensor(slots, dtype=torch.int64) - self.first_slot).clamp(min=-1)


class FieldComponent(Component):
    @abstractmethod
    def fields(self, subject: Any, config: Any) -> Fields:
        """Those on the device come first: copying them waits for transfers into the others."""

    @abstractmethod
    def facts(self, subject: Any, config: Any) -> State:
        """The other observations."""

    def _observed(self, subject: Any, config: Any) -> Fields:
        fields = self.fields(subject, config)
        is_huge = sum(view.nbytes for field in fields.values() for view in field.views) > 4 * MAX_TENSOR_BYTES
        return {name: field.end() for name, field in fields.items()} if is_huge else fields

    def fill(self, subject: Any, config: Any, seed: int) -> None:
        for name, field in self._observed(subject, config).items():
            layers = bits(pattern(f"{seed} {name}", field.views[0].dtype, field.shape()))
            for view, layer in zip(field.views, layers, strict=True):
                bits(view).copy_(layer.view(view.shape))

    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        state = dict(self.facts(subject, config))
        for name, field in self._observed(subject, config).items():
            content = torch.stack([bits(view) for view in field.views]).cpu().reshape(field.shape())
            content, first = content.view(field.views[0].dtype), int(field.padded)
            state[name] = Content(content[:, first:], field.place(field.first_slot + first), field.first_slot + first)
            if field.padded and backend.keeps_padding_slot:
                state[f"{name}_padding"] = Data(content[:, :1], field.place(0))
        return state

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        if observation.endswith("_padding"):
            return rules.PADDING
        if operation.returns and observation != "result" and index:
            return rules.STRAY_WRITE
        return rules.MINUS_ONE if index and operation.pads_with(-1) else operation.rule

    def rules_of(self, config: Any, operation: Operation) -> list[Rule]:
        return [rules.MINUS_ONE] * operation.pads_with(-1)


class ListBuffers(Operation, frozen=True):
    """Calls the method that `op` names. In place of each address, it gives the field and the layer that start there."""

    rule, returns = rules.BUFFER_INFOS, True

    def fields(self, subject: Any, config: Any) -> Fields:
        raise NotImplementedError

    def run(self, subject: Any, context: Context) -> Value:
        addresses, lens, item_lens = getattr(subject, self.op)()
        starts = {
            view.data_ptr(): f"{name} {layer_id}"
            for name, field in self.fields(subject, context.config).items()
            for view, layer_id in zip(field.views, field.layer_ids, strict=True)
        }
        return {
            "starts": [
                starts.get(address) if length else None for address, length in zip(addresses, lens, strict=True)
            ],
            "lens": [int(length) for length in lens],
            "item_lens": [int(length) for length in item_lens],
        }
