"""pool.mla_indexed as the engine sees it: an MLA pool with one more buffer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec
import torch

from kvconform.conformance.pools import casts, layout, rules
from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools.components import MLA, KvPoolComponent
from kvconform.conformance.pools.mla_indexed import operations as op
from kvconform.conformance.pools.mla_indexed.invariants import IndexedInvariants
from kvconform.contract import Backend
from kvconform.contract.pools.mla_indexed import MlaIndexedConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Invariants, Operation, State
from kvconform.engine.tensors import bits, pattern


class IndexedComponent(KvPoolComponent):
    def check_size(self, config: Any) -> None:
        super().check_size(msgspec.structs.replace(config, kv_lora_rank=config.kv_lora_rank + config.index_head_dim))

    def fill(self, subject: Any, config: Any, seed: int) -> None:
        super().fill(subject, config, seed)
        shape = (config.layer_num, config.size + config.page_size, 1, config.index_head_dim)
        layers = bits(pattern(f"{seed} index_k", getattr(torch, config.dtype), shape))
        for view, layer in zip(op.index_views(subject, config), layers, strict=True):
            bits(view).copy_(layer.reshape(view.shape))

    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        state, views = dict(super().observe(subject, config, backend)), op.index_views(subject, config)
        slots = slice(layout.first_observed(config) - 1, None)
        content = torch.stack([layout.as_rows(view, config, slots) for view in views]).view(views[0].dtype)
        state["index_k"] = replace(state["kv"], tensor=content[:, 1:])
        if "kv_padding" in state:
            state["index_k_padding"] = replace(state["kv_padding"], tensor=content[:, :1])
        return state

    def invariants(self, config: Any) -> Invariants:
        return IndexedInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        if observation != "index_k" or not index:
            return super().blame(config, operation, observation, index)
        layer, at, _, element = index
        slot = at + layout.first_observed(config)
        match operation:
            case op.SetIndexK(layer_id, loc, rows) if layer_id == config.start_layer + layer and slot in loc:
                if rows.dtype == config.dtype:
                    return rules.INDEX_K
                value = rows.tensor().flatten(1)[loc.index(slot), element]
                return casts.rule_of(value, getattr(torch, config.dtype), None)
            case pool_op.Write() if not operation.pads_with(-1):
                return rules.STRAY_WRITE
        return super().blame(config, operation, observation, index)

    def rules_of(self, config: Any, operation: Operation) -> Iterator[Rule]:
        yield from super().rules_of(config, operation)
        if isinstance(operation, op.SetIndexK) and operation.index_k.dtype != config.dtype:
            kinds = casts.classify(operation.index_k.tensor(), getattr(torch, config.dtype), None)
            yield from (rule for rule, mask in kinds.items() if mask.any())


# An operation replaces the one of pool.mla that has its name.
INDEXED = IndexedComponent(
    MlaIndexedConfig,
    [
        *MLA.operations.values(),
        *(op.SetKv, op.SetIndexK, op.ReadIndexK, op.Views, op.BufferInfos, op.StateInfos, op.ReadPage),
    ],
)
