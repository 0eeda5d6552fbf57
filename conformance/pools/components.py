"""The KV pools as the engine sees them."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch

from kvconform.conformance.pools import casts, layout, queries, rules
from kvconform.conformance.pools import operations as op
from kvconform.conformance.pools.fields import Content
from kvconform.conformance.pools.invariants import PoolInvariants
from kvconform.contract import Backend, MhaConfig, MlaConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Component, Invariants, Operation, State
from kvconform.engine.errors import BadInputError
from kvconform.engine.tensors import MAX_TENSOR_BYTES, pattern
from kvconform.engine.values import Data

MAX_LAYERS = 1024
_FACTS = ("size", "page_size", "layer_num", "start_layer", "end_layer")
_DTYPES = ("dtype", "store_dtype")


class KvPoolComponent(Component):
    def check_size(self, config: Any) -> None:
        if config.layer_num > MAX_LAYERS:
            raise BadInputError(f"layer_num {config.layer_num} is past the limit of {MAX_LAYERS}")
        if (size := layout.num_bytes(config, config.layer_num, config.size + config.page_size)) > MAX_TENSOR_BYTES:
            raise BadInputError(f"a pool of {size} bytes is past the limit of {MAX_TENSOR_BYTES}")

    def fill(self, subject: Any, config: Any, seed: int) -> None:
        dtype, shapes = getattr(torch, config.dtype), layout.shapes(config)
        layout.overwrite(subject, config, {name: pattern(f"{seed} {name}", dtype, shapes[name]) for name in shapes})

    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        def place(layer: int, slot: int, head: int, element: int) -> str:
            page, offset = divmod(slot, config.page_size)
            return (
                f"layer {config.start_layer + layer}, slot {slot} (page {page}, offset {offset}), "
                f"head {head}, element {element}"
            )

        state = {name: getattr(subject, name) for name in _FACTS}
        state |= {name: str(getattr(subject, name)).removeprefix("torch.") for name in _DTYPES}
        first = layout.first_observed(config)
        for name, buffer in layout.content(subject, config, slice(first - 1, None)).items():
            state[name] = Content(
                buffer[:, 1:],
                lambda layer, at, *rest: place(layer, at + first, *rest),
                first,
                page_of=lambda at: (at + first) // config.page_size,
            )
            if backend.keeps_padding_slot and first == 1:
                state[f"{name}_padding"] = Data(buffer[:, :1], place)
        return state

    def invariants(self, config: Any) -> Invariants:
        return PoolInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        if observation in _FACTS + _DTYPES:
            return rules.SIZES
        if observation.endswith("_padding"):
            return rules.PADDING
        if observation == "result" or not index:
            converts = isinstance(operation, op.GetParts) and operation.dst_dtype not in (None, config.dtype)
            return rules.CAST if converts else operation.rule
        layer, at, head, element = index
        slot = at + layout.first_observed(config)
        match operation:
            case op.Write(layer_id) if layer_id == config.start_layer + layer and slot in operation.slots():
                return _blame_write(config, operation, observation, (operation.slots().index(slot), head, element))
            case op.MoveSlots(targets, _) | op.Restore(_, targets) if slot in targets:
                return operation.rule
        return rules.MINUS_ONE if operation.pads_with(-1) else rules.STRAY_WRITE

    def rules_of(self, config: Any, operation: Operation) -> Iterator[Rule]:
        yield rules.STRAY_WRITE
        if operation.pads_with(-1):
            yield rules.MINUS_ONE
        if isinstance(operation, op.Write):
            for part, scale in chain(*operation.sources().values()):
                if part.dtype != config.dtype:
                    kinds = casts.classify(part.tensor(), getattr(torch, config.dtype), scale)
                    yield from (rule for rule, mask in kinds.items() if mask.any())


def _blame_write(config: Any, operation: op.Write, buffer: str, index: tuple[int, int, int]) -> Rule:
    row, head, element = index
    for part, scale in operation.sources()[buffer]:
        if element < part.shape[-1] and part.dtype != config.dtype:
            return casts.rule_of(part.tensor()[row, head, element], getattr(torch, config.dtype), scale)
        if element < part.shape[-1]:
            break
        element -= part.shape[-1]
    return rules.STORE


COMMON: list[type[Operation]] = [
    *(op.Read, op.MoveSlots, op.Backup, op.Restore),
    *(queries.SizeBytes, queries.BufferInfos, queries.ReadPage, queries.LayerWaits),
]
MHA = KvPoolComponent(MhaConfig, [op.SetKv, op.SetPrefixes, *COMMON])
MLA = KvPoolComponent(MlaConfig, [op.SetRow, op.SetParts, op.GetParts, op.FindNans, *COMMON])
