"""The calls on these pools, as a trace has them. Where pools name one call differently, `op` is the method."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kvconform.conformance.pools import mapping, rules
from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools.fields import Fields, ListBuffers
from kvconform.conformance.pools.packed import layout
from kvconform.contract import IllegalCallError
from kvconform.contract.pools.dsa import DsaConfig
from kvconform.contract.pools.dsv4 import PackedRows
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError
from kvconform.engine.tensors import MAX_TENSOR_BYTES, TensorRecord
from kvconform.engine.values import Data, Value


class SetIndex(Operation, frozen=True):
    op, rule, target_fields = "set_index_k_scale_buffer", rules.INDEX_STORE, ("loc",)
    layer_id: Int
    loc: list[Int]
    index_k: TensorRecord
    index_k_scale: TensorRecord

    def run(self, subject: Any, context: Context) -> None:
        rows = context.data("index_k", self.index_k), context.data("index_k_scale", self.index_k_scale)
        subject.set_index_k_scale_buffer(self.layer_id, context.slots("loc", self.loc), *rows)


def _token_bytes(rows: Tensor) -> Data:
    return Data(rows, "token {}, byte {}".format)


def _check_tokens(count: int) -> None:
    if 132 * count > MAX_TENSOR_BYTES:
        raise BadInputError(f"a read of {count} index keys is past the limit of {MAX_TENSOR_BYTES} bytes")


class GetIndex(Operation, frozen=True):
    op, rule, returns = "get_index_k_scale_buffer", rules.INDEX_READ, True
    layer_id: Int
    seq_lens: list[Int]
    page_indices: list[list[Int]]

    def run(self, subject: Any, context: Context) -> Value:
        _check_tokens(sum(self.seq_lens))
        if len(widths := {len(row) for row in self.page_indices}) != 1:
            raise BadInputError("page_indices needs one or more rows of one length")
        flat = context.slots("page_indices", [page for row in self.page_indices for page in row])
        lens, pages = context.slots("seq_lens", self.seq_lens), flat.view(len(self.page_indices), *widths)
        sizes = sum(self.seq_lens), max(self.seq_lens, default=0)
        keys, scales = subject.get_index_k_scale_buffer(self.layer_id, lens, pages, *sizes)
        return {"k": _token_bytes(keys), "scale": _token_bytes(scales)}


class GetIndexKeys(Operation, frozen=True):
    op, rule, returns = "get_index_k_continuous", rules.INDEX_READ, True
    layer_id: Int
    seq_len: Int
    page_indices: list[Int]

    def run(self, subject: Any, context: Context) -> Value:
        _check_tokens(self.seq_len)
        pages = context.slots("page_indices", self.page_indices)
        return _token_bytes(getattr(subject, self.op)(self.layer_id, self.seq_len, pages))


class GetIndexScales(GetIndexKeys, frozen=True):
    op = "get_index_k_scale_continuous"


class SetParts(pool_op.SetParts, frozen=True):
    rule = rules.DSA_POOL_ROW


class MoveSlots(pool_op.MoveSlots, frozen=True):
    rule = rules.DSA_POOL_MOVE


class NoBackup(Operation, frozen=True):
    """On a HiSparse pool, where it is always illegal."""

    op, rule = "get_cpu_copy", rules.BACKUP
    indices: list[Int]

    def run(self, subject: Any, context: Context) -> None:
        subject.get_cpu_copy(context.slots("indices", self.indices))


class Restore(pool_op.Restore, frozen=True):
    """Its slots are a row from the start of a page, so none is padding."""

    rule = rules.DSA_POOL_BACKUP
    target_fields = ()


class Transfer(Operation, frozen=True):
    op, rule, target_fields = "transfer_values_on_device", rules.DSA_POOL_TRANSFER, ("dst_indices",)
    dst_indices: list[Int]
    src_indices: list[Int]

    def run(self, subject: Any, context: Context) -> None:
        pool_op.check_size(context.config, context.config.layer_num, self.src_indices)
        slots = context.slots("dst_indices", self.dst_indices), context.slots("src_indices", self.src_indices)
        subject.transfer_values_on_device(*slots)


class WriteKeys(Operation, frozen=True):
    target_fields = ("loc",)
    layer_id: Int
    loc: list[Int]

    def part(self, config: Any) -> str:
        if "extra" in self.op:
            return f"c{config.compression_ratios[self.layer_id - config.start_layer]}"
        return "swa" if "swa" in self.op else "key"


class SetPack(WriteKeys, frozen=True):
    op, rule = "set_key_buffer", rules.DSV4_POOL_PAGE
    nope: TensorRecord
    rope: TensorRecord
    scales: TensorRecord

    def run(self, subject: Any, context: Context) -> None:
        pack = PackedRows(*(context.data(name, getattr(self, name)) for name in ("nope", "rope", "scales")))
        getattr(subject, self.op)(self.layer_id, context.slots("loc", self.loc), pack)


class SetWindowPack(SetPack, frozen=True):
    op = "set_swa_key_buffer"


class SetExtraPack(SetPack, frozen=True):
    op = "set_extra_key_buffer"


class SetFused(WriteKeys, frozen=True):
    op, rule = "set_key_buffer_fused", rules.DSV4_POOL_QUANTIZE
    cache_k: TensorRecord

    def run(self, subject: Any, context: Context) -> None:
        getattr(subject, self.op)(self.layer_id, context.slots("loc", self.loc), context.data("cache_k", self.cache_k))


class SetWindowFused(SetFused, frozen=True):
    op = "set_swa_key_buffer_radix_fused"


class SetExtraFused(SetFused, frozen=True):
    op = "set_extra_key_buffer_fused"


class ClearRing(Operation, frozen=True):
    op, rule = "clear_c128_req_state", rules.DSV4_POOL_STATE
    req_pool_idx: Int

    def run(self, subject: Any, context: Context) -> None:
        subject.clear_c128_req_state(self.req_pool_idx)


class ReadBytes(Operation, frozen=True):
    """Bytes `start` to `stop - 1` of a page, from the buffer that the getter gives. For `kv`, a page is one row."""

    op, rule, returns = "read_bytes", rules.READ, True
    part: str
    layer_id: Int
    page: Int
    start: Int
    stop: Int

    def run(self, subject: Any, context: Context) -> Value:
        if self.layer_id not in layout.layer_ids(context.config).get(self.part, ()):
            raise IllegalCallError(f"layer {self.layer_id} has no part {self.part!r}")
        buffer = getattr(subject, layout.GETTERS[self.part])(self.layer_id).flatten(1).view(torch.uint8)
        if not (0 <= self.page < len(buffer) and 0 <= self.start <= self.stop <= buffer.shape[1]):
            raise IllegalCallError(f"those bytes are outside a buffer of shape {list(buffer.shape)}")
        return bytes(buffer[self.page, self.start : self.stop].tolist()).hex(" ")


class Register(mapping.Register, frozen=True):
    def run(self, subject: Any, context: Context) -> None:
        super().run(layout.mapping_holder(subject, context.config), context)


class ToWindow(mapping.Translate, frozen=True):
    op = "translate_loc_from_full_to_swa"


class Compress(mapping.Translate, frozen=True):
    op, rule = "translate_loc_from_full_to_compressed", rules.HISPARSE_POOL_COMPRESS


class ToDevice(mapping.Translate, frozen=True):
    op = "translate_loc_to_hisparse_device"


class ToDeviceWide(mapping.Translate, frozen=True):
    op = "_translate_loc_to_hisparse_device"


class FullToDevice(mapping.Translate, frozen=True):
    op = "translate_loc_from_full_to_hisparse_device"


class Infos(ListBuffers, frozen=True):
    op = "get_contiguous_buf_infos"

    def fields(self, subject: Any, config: Any) -> Fields:
        return layout.fields(subject, config)


class StateInfos(Infos, frozen=True):
    op = "get_state_buf_infos"


class RingInfos(Infos, frozen=True):
    op = "get_c128_state_buf_infos"


class LayerWaits(Operation, frozen=True):
    """Calls each getter that the layer has with a transfer counter in place, and gives the layers waited for."""

    op, rule, returns = "layer_waits", rules.LAYER_WAIT, True
    layer_id: Int

    def run(self, subject: Any, context: Context) -> Value:
        parts = [part for part, ids in layout.layer_ids(context.config).items() if self.layer_id in ids]
        calls: dict[str, tuple[Any, ...]] = {layout.GETTERS[part]: () for part in parts}
        if not isinstance(context.config, DsaConfig):
            calls |= {layout.STATE_GETTERS[part]: () for part in parts if part != "swa"}
        if "index" in parts:
            one = context.slots("one", [1])
            calls["get_index_k_scale_buffer"] = (one, one[None], 1, 1)
        waits: dict[str, set[int]] = {getter: set() for getter in calls}
        try:
            for getter, arguments in calls.items():
                subject.register_layer_transfer_counter(SimpleNamespace(wait_until=waits[getter].add))
                getattr(subject, getter)(self.layer_id, *arguments)
        finally:
            subject.register_layer_transfer_counter(None)
        return {getter: sorted(layers) for getter, layers in waits.items()}
