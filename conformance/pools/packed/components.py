"""These pools as the engine sees them."""

from typing import Any

from kvconform.conformance.pools import mapping, queries, rules
from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools.components import MAX_LAYERS, MLA
from kvconform.conformance.pools.fields import FieldComponent, Fields
from kvconform.conformance.pools.packed import layout
from kvconform.conformance.pools.packed import operations as op
from kvconform.conformance.pools.packed.invariants import PackedInvariants
from kvconform.contract import Backend
from kvconform.contract.pools.dsa import DsaConfig, HiSparseDsaConfig
from kvconform.contract.pools.dsv4 import Dsv4Config, Dsv4IndexConfig, Dsv4KvConfig, HiSparseC4Config
from kvconform.contract.rules import Rule
from kvconform.engine.component import Invariants, Operation, State
from kvconform.engine.errors import BadInputError
from kvconform.engine.tensors import MAX_TENSOR_BYTES

_FACTS = ("page_size", "layer_num", "size", "rings", "key_dtypes")


class PackedPoolComponent(FieldComponent):
    def check_size(self, config: Any) -> None:
        if isinstance(config, DsaConfig):
            MLA.check_size(config)
        layers = len(config.compression_ratios) if isinstance(config, Dsv4Config) else config.layer_num
        if layers > MAX_LAYERS:
            raise BadInputError(f"{layers} layers are past the limit of {MAX_LAYERS}")
        size = 0
        for part, ids in layout.layer_ids(config).items():
            own = layout.part_config(config, part)
            size += (
                len(ids)
                * (own.size + (getattr(own, "spare_slots", None) or 0) + own.page_size)
                * (132 if part == "index" else 656)
            )
        if isinstance(config, Dsv4Config):
            size += config.compression_ratios.count(4) * (config.c4_state_pool_size + 20) * 4 * (2048 + 512)
            size += config.compression_ratios.count(128) * (config.c128_state_pool_size + 384) * 4 * 1024
            size += len(config.compression_ratios) * config.page_size * (584 + 132)  # Room for spare pages.
        if size > MAX_TENSOR_BYTES:
            raise BadInputError(f"a pool of about {size} bytes is past the limit of {MAX_TENSOR_BYTES}")

    def build(self, backend: Backend, config: Any) -> Any:
        """State rows start undefined, so they are made zeros here."""
        pool = backend.create(config)
        for states in layout.state_pools(pool, config).values():
            for state in states:
                state.kv_score_buffer.kv_score[:-1] = 0
        return pool

    def fields(self, subject: Any, config: Any) -> Fields:
        return layout.fields(subject, config)

    def facts(self, subject: Any, config: Any) -> State:
        facts = {"page_size": subject.page_size, "layer_num": subject.layer_num}
        if isinstance(config, Dsv4Config):
            pools = layout.state_pools(subject, config)
            facts["rings"] = {part: [state.ring_size for state in states] for part, states in pools.items()}
        else:
            facts["size"] = subject.size
        if config.fp8_dtype != "float8_e4m3fn":  # Attention would misread the right bytes through an e4m3fn view.
            facts["key_dtypes"] = layout.key_dtypes(subject, config)
        if "register_mapping" in self.operations:
            holder = layout.mapping_holder(subject, config)
            to = "swa" if isinstance(config, Dsv4Config) and holder is subject else "hisparse_device"
            facts["mapping"] = mapping.observe(getattr(holder, f"full_to_{to}_index_mapping", None))
        return facts

    def invariants(self, config: Any) -> Invariants:
        return PackedInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        if observation in _FACTS:
            return rules.SIZES
        if observation == "mapping":
            return rules.TRANSLATE
        return (
            rules.DSV4_POOL_STATE
            if observation.endswith("_state")
            else super().blame(config, operation, observation, index)
        )


_Operations = list[type[Operation]]
_INDEX: _Operations = [op.SetIndex, op.GetIndex, op.ReadBytes]
_KEYS: _Operations = [op.SetPack, op.SetFused, op.ReadBytes]
_MAPPING: _Operations = [op.Register, mapping.SetEntries]
_HISPARSE: _Operations = [*_MAPPING, op.Compress, op.ToDevice, op.ToDeviceWide, op.FullToDevice, op.NoBackup]
_DSA: _Operations = [
    *(pool_op.SetRow, op.SetParts, pool_op.GetParts, op.MoveSlots, pool_op.Backup, op.Restore),
    *_INDEX,
    *(op.GetIndexKeys, op.GetIndexScales, op.Infos, op.StateInfos, queries.SizeBytes, op.LayerWaits),
]
_DSV4: _Operations = [
    *(op.SetWindowPack, op.SetWindowFused, op.SetExtraPack, op.SetExtraFused, op.ClearRing),
    *_INDEX,
    *_MAPPING,
    *(op.ToWindow, op.Infos, op.StateInfos, op.RingInfos, op.LayerWaits),
]

DSA = PackedPoolComponent(DsaConfig, _DSA)
HISPARSE_DSA = PackedPoolComponent(HiSparseDsaConfig, [*_DSA, *_HISPARSE, op.Transfer])
INDEX = PackedPoolComponent(Dsv4IndexConfig, _INDEX)
KEYS = PackedPoolComponent(Dsv4KvConfig, _KEYS)
HISPARSE_C4 = PackedPoolComponent(HiSparseC4Config, [*_KEYS, *_HISPARSE])
DSV4 = PackedPoolComponent(Dsv4Config, _DSV4)
BY_NAME = {each.name: each for each in (DSA, HISPARSE_DSA, INDEX, KEYS, HISPARSE_C4, DSV4)}
