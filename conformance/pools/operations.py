"""The calls that write and read a KV pool's rows, as a trace has them."""

from types import SimpleNamespace
from typing import Annotated, Any, ClassVar

import msgspec
import torch
from torch import Tensor

from kvconform.conformance.pools import layout, rules
from kvconform.contract import IllegalCallError, MlaConfig
from kvconform.contract.configs import DtypeName
from kvconform.contract.pools import KvPool, MlaPool, Scale
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError
from kvconform.engine.tensors import MAX_TENSOR_BYTES, TensorRecord
from kvconform.engine.values import Data, Value


class Write(Operation, frozen=True):
    rule, target_fields = rules.STORE, ("loc",)
    layer_id: Int
    loc: list[Int]

    def slots(self) -> list[int]:
        """Where each row goes."""
        return self.loc

    def sources(self) -> dict[str, list[tuple[TensorRecord, float | None]]]:
        """For each buffer that it writes: the parts of the rows, side by side, each with its scale."""
        raise NotImplementedError


def _layer_arguments(layer_id: int, override: bool) -> tuple[SimpleNamespace, dict[str, int]]:
    if override:
        return SimpleNamespace(layer_id=layer_id + 1), {"layer_id_override": layer_id}
    return SimpleNamespace(layer_id=layer_id), {}


class SetKv(Write, frozen=True):
    op = "set_kv_buffer"
    cache_k: TensorRecord
    cache_v: TensorRecord
    k_scale: float | None = None
    v_scale: float | None = None
    tensor_scales: bool = False
    override: bool = False
    """The id goes in `layer_id_override`, and the layer object has another."""

    def sources(self) -> dict[str, list[tuple[TensorRecord, float | None]]]:
        return {"k": [(self.cache_k, self.k_scale)], "v": [(self.cache_v, self.v_scale)]}

    def run(self, subject: Any, context: Context) -> None:
        layer, keywords = _layer_arguments(self.layer_id, self.override)
        rows = context.data("cache_k", self.cache_k), context.data("cache_v", self.cache_v)
        scales = self._scale("k_scale", self.k_scale, context), self._scale("v_scale", self.v_scale, context)
        getattr(subject, self.op)(layer, *self._targets(context), *rows, *scales, **keywords)

    def _targets(self, context: Context) -> tuple[Tensor, ...]:
        return (context.slots("loc", self.loc),)

    def _scale(self, name: str, scale: float | None, context: Context) -> Scale:
        if scale is None or not self.tensor_scales:
            return scale
        return context.data(name, TensorRecord.of(torch.tensor([scale], dtype=torch.float64).float()))[0]


class SetPrefixes(SetKv, frozen=True, kw_only=True):
    """`loc` has equally many slots for each commit length, request after request."""

    op = "set_kv_buffer_prefix_valid"
    commit_lens: Annotated[list[Int], msgspec.Meta(min_length=1)]

    def slots(self) -> list[int]:
        width = len(self.loc) // len(self.commit_lens)
        return [slot if at % width < self.commit_lens[at // width] else 0 for at, slot in enumerate(self.loc)]

    def _targets(self, context: Context) -> tuple[Tensor, ...]:
        width, rest = divmod(len(self.loc), len(self.commit_lens))
        if rest:
            raise BadInputError(f"{len(self.loc)} slots are not {len(self.commit_lens)} rows of one length")
        loc_2d = context.slots("loc", self.loc).view(len(self.commit_lens), width)
        return loc_2d, context.slots("commit_lens", self.commit_lens)


class SetRow(Write, frozen=True):
    """MLA's `set_kv_buffer`. Servers pass the latent part as `cache_v`, and the pool ignores it."""

    op = "set_kv_buffer"
    cache_k: TensorRecord
    cache_v: TensorRecord | None = None
    override: bool = False

    def sources(self) -> dict[str, list[tuple[TensorRecord, float | None]]]:
        return {"kv": [(self.cache_k, None)]}

    def run(self, subject: KvPool, context: Context) -> None:
        layer, keywords = _layer_arguments(self.layer_id, self.override)
        cache_k = context.data("cache_k", self.cache_k)
        cache_v = None if self.cache_v is None else context.data("cache_v", self.cache_v)
        subject.set_kv_buffer(layer, context.slots("loc", self.loc), cache_k, cache_v, **keywords)


class SetParts(Write, frozen=True):
    op = "set_mla_kv_buffer"
    cache_k_nope: TensorRecord
    cache_k_rope: TensorRecord

    def sources(self) -> dict[str, list[tuple[TensorRecord, float | None]]]:
        return {"kv": [(self.cache_k_nope, None), (self.cache_k_rope, None)]}

    def run(self, subject: MlaPool, context: Context) -> None:
        rows = context.data("cache_k_nope", self.cache_k_nope), context.data("cache_k_rope", self.cache_k_rope)
        subject.set_mla_kv_buffer(SimpleNamespace(layer_id=self.layer_id), context.slots("loc", self.loc), *rows)


def rows_of(loc: list[int], rows: Tensor) -> Data:
    return Data(rows, lambda row, head, element: f"row {row} (slot {loc[row]}), head {head}, element {element}")


def check_size(config: Any, num_layers: int, loc: list[int]) -> None:
    """Reads may repeat a slot, so a short line could ask for any amount of memory."""
    if layout.num_bytes(config, num_layers, len(loc)) > MAX_TENSOR_BYTES:
        raise BadInputError(f"a copy of {len(loc)} slots is past the limit of {MAX_TENSOR_BYTES} bytes")


def _check_copy(config: Any, loc: list[int]) -> None:
    for part in config.parts() or [config]:
        check_size(part, part.layer_num, loc)


class GetParts(Operation, frozen=True):
    op, rule, returns = "get_mla_kv_buffer", rules.READ, True
    layer_id: Int
    loc: list[Int]
    dst_dtype: DtypeName | None = None

    def run(self, subject: MlaPool, context: Context) -> Value:
        check_size(context.config, 1, self.loc)
        layer, dtype = SimpleNamespace(layer_id=self.layer_id), self.dst_dtype and getattr(torch, self.dst_dtype)
        nope, rope = subject.get_mla_kv_buffer(layer, context.slots("loc", self.loc), dtype)
        return {"nope": rows_of(self.loc, nope), "rope": rows_of(self.loc, rope)}


class FindNans(Operation, frozen=True):
    """Which elements of a `get_mla_kv_buffer` are NaN, counted along whole rows. Devices differ in a NaN's bits."""

    op, rule, returns = "find_nans", rules.READ, True
    layer_id: Int
    loc: list[Int]
    dst_dtype: DtypeName

    def run(self, subject: MlaPool, context: Context) -> Value:
        parts = GetParts(self.layer_id, self.loc, self.dst_dtype).run(subject, context)
        rows = torch.cat([part.tensor.float() for part in parts.values()], -1)
        return rows.flatten().isnan().nonzero()[:, 0].tolist()


class Read(Operation, frozen=True):
    """These rows of `get_kv_buffer`. For MLA, `k` is the whole row and `v` its latent part, in any layout."""

    op, rule, returns = "read", rules.READ, True
    layer_id: Int
    loc: list[Int]

    def run(self, subject: KvPool, context: Context) -> Value:
        return self.rows(subject, context.config)

    def rows(self, subject: KvPool, config: Any) -> Value:
        check_size(config, 1, self.loc)
        if outside := [slot for slot in self.loc if not 0 <= slot < config.size + config.page_size]:
            raise IllegalCallError(f"slot {outside[0]} is outside the pool")
        views = subject.get_kv_buffer(self.layer_id)
        k, v = (layout.as_rows(view, config, self.loc) for view in views)
        if isinstance(config, MlaConfig) and k.shape[-1] == config.kv_lora_rank:
            k, v = torch.cat([k, v], dim=-1), k
        return {"k": rows_of(self.loc, k.view(views[0].dtype)), "v": rows_of(self.loc, v.view(views[1].dtype))}


class MoveSlots(Operation, frozen=True):
    op, rule, target_fields = "move_kv_cache", rules.MOVE, ("tgt_loc",)
    tgt_loc: list[Int]
    src_loc: list[Int]

    def run(self, subject: KvPool, context: Context) -> None:
        _check_copy(context.config, self.src_loc)
        subject.move_kv_cache(context.slots("tgt_loc", self.tgt_loc), context.slots("src_loc", self.src_loc))


class Backup(Operation, frozen=True):
    op, rule = "get_cpu_copy", rules.BACKUP
    indices: list[Int]

    def run(self, subject: KvPool, context: Context) -> None:
        _check_copy(context.config, self.indices)
        context.keep(subject.get_cpu_copy(context.slots("indices", self.indices)))


class Restore(Operation, frozen=True):
    op, rule = "load_cpu_copy", rules.BACKUP
    target_fields: ClassVar[tuple[str, ...]] = ("indices",)
    backup: str
    indices: list[Int]

    def run(self, subject: KvPool, context: Context) -> None:
        subject.load_cpu_copy(context.named(self.backup), context.slots("indices", self.indices))
