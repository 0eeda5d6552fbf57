"""The pools of all ranks as the engine sees them: each field of a pool is observed once for each rank."""

from typing import Any

import msgspec
import torch

from kvconform.conformance.pools import layout
from kvconform.conformance.pools.components import MAX_LAYERS
from kvconform.conformance.pools.dcp import operations as op
from kvconform.conformance.pools.dcp import rules
from kvconform.conformance.pools.dcp.invariants import DeviceInvariants, HostInvariants, field_name
from kvconform.conformance.pools.fields import Field, FieldComponent, Fields
from kvconform.conformance.pools.host import layout as host_layout
from kvconform.conformance.pools.host.components import HOST_MLA
from kvconform.contract import Backend, MhaConfig
from kvconform.contract.pools.dcp import DcpDsaConfig, DcpHostMlaConfig, DcpMhaConfig, DcpMlaConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Invariants, Operation, State
from kvconform.engine.errors import BadInputError
from kvconform.engine.tensors import MAX_TENSOR_BYTES

MAX_RANKS = 64
_INDEX_BYTES = 128 + 4


class DeviceComponent(FieldComponent):
    def build(self, backend: Backend, config: Any) -> op.Ranks:
        return [backend.create(msgspec.structs.replace(config, dcp_rank=rank)) for rank in range(config.dcp_size)]

    def check_size(self, config: Any) -> None:
        if config.dcp_rank:
            raise BadInputError("a trace runs every rank, so its dcp_rank must be 0")
        if config.dcp_size > MAX_RANKS or config.layer_num > MAX_LAYERS:
            raise BadInputError(f"the pools are past the limit of {MAX_RANKS} ranks or {MAX_LAYERS} layers")
        num_slots = (config.size + config.page_size) * config.dcp_size
        size = layout.num_bytes(config, config.layer_num, num_slots)
        if isinstance(config, DcpDsaConfig):
            size += config.dcp_size * config.layer_num * num_slots * _INDEX_BYTES
        if size > MAX_TENSOR_BYTES:
            raise BadInputError(f"pools of {size} bytes are past the limit of {MAX_TENSOR_BYTES}")

    def fields(self, subject: op.Ranks, config: Any) -> Fields:
        return {
            field_name(name, rank): field
            for rank, pool in enumerate(subject)
            for name, field in self._fields_of(pool, config).items()
        }

    def _fields_of(self, pool: Any, config: Any) -> Fields:
        ids, page_size = range(config.start_layer, config.start_layer + config.layer_num), config.page_size
        parts = layout.parts(pool, config)
        if isinstance(config, MhaConfig):
            return {name: Field(views, ids, page_size) for name, (views,) in parts.items()}
        found = {
            "latent": Field([view[..., : config.kv_lora_rank] for view in parts["kv"][0]], ids, page_size),
            "rope": Field([view[..., -config.qk_rope_head_dim :] for view in parts["kv"][-1]], ids, page_size),
        }
        if isinstance(config, DcpDsaConfig):
            pages = [pool.get_index_k_with_scale_buffer(layer_id).view(torch.uint8) for layer_id in ids]
            for name, columns in (("index_k", slice(128 * page_size)), ("index_scale", slice(128 * page_size, None))):
                views = [each[:, columns].view(len(each), page_size, 1, -1) for each in pages]
                found[name] = Field(views, ids, page_size)
        return found

    def facts(self, subject: op.Ranks, config: Any) -> State:
        return {}

    def invariants(self, config: Any) -> Invariants:
        return DeviceInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        if observation.startswith("index_") and not observation.endswith("_padding"):
            return rules.INDEX
        if getattr(config, "dcp_replicated", False) and not observation.endswith("_padding"):
            return rules.REPLICATED
        return super().blame(config, operation, observation, index)


class HostComponent(DeviceComponent):
    def check_size(self, config: Any) -> None:
        super().check_size(config)
        host_size = host_layout.num_slots(config) * config.dcp_size
        HOST_MLA.check_size(msgspec.structs.replace(config, host_size=host_size))

    def _fields_of(self, pool: Any, config: Any) -> Fields:
        return host_layout.fields(pool, config)

    def facts(self, subject: op.Ranks, config: Any) -> State:
        """Each has an entry for each rank."""
        names = ("size", "page_size", "logical_size", "logical_page_size")
        sizes = {name: [getattr(pool, name) for pool in subject] for name in names}
        return {"available_size": [pool.available_size() for pool in subject], **sizes}

    def invariants(self, config: Any) -> Invariants:
        return HostInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        return (
            rules.HOST_SLOTS if observation.endswith("size") else super().blame(config, operation, observation, index)
        )


MHA = DeviceComponent(DcpMhaConfig, op.MHA)
MLA = DeviceComponent(DcpMlaConfig, op.MLA)
DSA = DeviceComponent(DcpDsaConfig, op.DSA)
HOST = HostComponent(DcpHostMlaConfig, op.HOST)
