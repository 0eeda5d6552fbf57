"""The calls of pool.mla_indexed that are not those of pool.mla."""

from types import SimpleNamespace
from typing import Any

import torch

from kvconform.conformance.pools import layout, queries, rules
from kvconform.conformance.pools.operations import SetRow, rows_of
from kvconform.contract import IllegalCallError
from kvconform.contract.pools.mla_indexed import MlaIndexedPool
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError
from kvconform.engine.tensors import MAX_TENSOR_BYTES, TensorRecord, dtype_name
from kvconform.engine.values import Data, Value


class SetKv(SetRow, frozen=True):
    """`cache_k` is the latent part and `cache_v` the rope part. Without `cache_v`, `cache_k` holds both."""

    def sources(self) -> dict[str, list[tuple[TensorRecord, float | None]]]:
        return {"kv": [(part, None) for part in (self.cache_k, self.cache_v) if part is not None]}


class SetIndexK(Operation, frozen=True):
    op, rule, target_fields = "set_index_k_buffer", rules.INDEX_K, ("loc",)
    layer_id: Int
    loc: list[Int]
    index_k: TensorRecord

    def run(self, subject: MlaIndexedPool, context: Context) -> None:
        subject.set_index_k_buffer(self.layer_id, context.slots("loc", self.loc), context.data("index_k", self.index_k))


class ReadIndexK(Operation, frozen=True):
    """These rows of `get_index_k_buffer`."""

    op, rule, returns = "read_index_k", rules.INDEX_K, True
    layer_id: Int
    loc: list[Int]

    def run(self, subject: MlaIndexedPool, context: Context) -> Value:
        config = context.config
        if len(self.loc) * config.index_head_dim * getattr(torch, config.dtype).itemsize > MAX_TENSOR_BYTES:
            raise BadInputError(f"a copy of {len(self.loc)} slots is past the limit of {MAX_TENSOR_BYTES} bytes")
        if outside := [slot for slot in self.loc if not 0 <= slot < config.size + config.page_size]:
            raise IllegalCallError(f"slot {outside[0]} is outside the pool")
        view = subject.get_index_k_buffer(self.layer_id)
        return rows_of(self.loc, layout.as_rows(view, config)[self.loc].view(view.dtype))


class Views(Operation, frozen=True):
    """Each buffer's getter: the dtype and shape of its view, and the layers that it waited for."""

    op, rule, returns = "views", rules.SPLIT_VIEWS, True
    layer_id: Int

    def run(self, subject: MlaIndexedPool, context: Context) -> Value:
        seen = {}
        try:
            for getter in ("get_key_buffer", "get_value_buffer", "get_index_k_buffer"):
                waits: set[int] = set()
                subject.register_layer_transfer_counter(SimpleNamespace(wait_until=waits.add))
                view = getattr(subject, getter)(self.layer_id)
                seen[getter] = {"dtype": dtype_name(view.dtype), "shape": list(view.shape), "waits": sorted(waits)}
        finally:
            subject.register_layer_transfer_counter(None)
        return seen


class BufferInfos(queries.BufferInfos, frozen=True):
    """As the pool lists them: this component has one layout."""

    def run(self, subject: Any, context: Context) -> Value:
        _, lens, item_lens = getattr(subject, self.op)()
        return {"lens": list(map(int, lens)), "item_lens": list(map(int, item_lens))}


class StateInfos(BufferInfos, frozen=True):
    op = "get_state_buf_infos"


class ReadPage(queries.ReadPage, frozen=True):
    """The index layers are in both lists of buffers, so their page is read through each."""

    def run(self, subject: Any, context: Context) -> Value:
        config, pages = context.config, super().run(subject, context)
        views = index_views(subject, config)
        lists = {"index_k": subject.get_contiguous_buf_infos(), "state": subject.get_state_buf_infos()}
        for name, (addresses, _, item_lens) in lists.items():
            layers = zip(views, addresses[-len(views) :], item_lens[-len(views) :], strict=True)
            page = torch.stack([self._read(*layer, config) for layer in layers])
            pages[name] = Data(page.view(getattr(torch, config.dtype)), pages["kv"].place)
        return pages


def index_views(pool: MlaIndexedPool, config: Any) -> layout.Views:
    return [pool.get_index_k_buffer(config.start_layer + layer) for layer in range(config.layer_num)]
