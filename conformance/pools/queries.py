"""The calls that ask a KV pool about itself."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kvconform.conformance.pools import layout, rules
from kvconform.contract import IllegalCallError, MlaConfig
from kvconform.contract.pools import KvPool
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BrokenRuleError, Difference
from kvconform.engine.values import Data, Value


class SizeBytes(Operation, frozen=True):
    op, rule, returns = "get_kv_size_bytes", rules.SIZES, True

    def run(self, subject: KvPool, context: Context) -> Value:
        return torch.tensor(subject.get_kv_size_bytes()).tolist()  # Ports give NumPy integers, too.


class BufferInfos(Operation, frozen=True):
    """An MLA pool with latent and rope buffers counts as one that has a layer's two in one."""

    op, rule, returns = "get_contiguous_buf_infos", rules.BUFFER_INFOS, True

    def run(self, subject: KvPool, context: Context) -> Value:
        _, *lengths = subject.get_contiguous_buf_infos()
        num_parts = max(map(len, layout.parts(subject, context.config).values()))
        lens, item_lens = torch.tensor(lengths).view(2, num_parts, -1).sum(dim=1).tolist()
        return {"lens": lens, "item_lens": item_lens}


class ReadPage(Operation, frozen=True):
    """One page of every layer, as a transfer engine reads it: through the addresses and item lengths alone."""

    op, rule, returns = "read_page", rules.BUFFER_INFOS, True
    calls_op = BufferInfos.op
    page: Int

    def run(self, subject: KvPool, context: Context) -> Value:
        config = context.config
        if not 1 <= self.page <= config.size // config.page_size:
            raise IllegalCallError(f"page {self.page} is outside the pool")
        addresses, _, item_lens = subject.get_contiguous_buf_infos()
        infos = zip(addresses, item_lens, strict=True)
        pages = {}
        for name, split in layout.parts(subject, config).items():
            columns = [torch.stack([self._read(view, *next(infos), config) for view in views]) for views in split]
            page = torch.cat(columns, dim=-1).view(getattr(torch, config.dtype))
            pages[name] = Data(page, "layer number {}, offset {}, head {}, element {}".format)
        return pages

    def _read(self, view: Tensor, address: int, item_len: int, config: Any) -> Tensor:
        """It reads from the memory behind `view` only, so a wrong address is a failure and not a crash."""
        storage = view.untyped_storage()
        start = address + self.page * item_len - storage.data_ptr()
        due_len = view.nbytes // (config.size + config.page_size) * config.page_size
        if item_len != due_len or not 0 <= start <= storage.nbytes() - item_len:
            seen = f"{item_len} bytes at byte {start} of {storage.nbytes()}"
            raise BrokenRuleError(self.rule, Difference(f"page {self.page}", f"{due_len} bytes of the buffer", seen))
        page = torch.empty(0, dtype=torch.uint8, device=view.device).set_(storage, start, (item_len,), (1,))
        width = view.shape[-1] * view.itemsize
        if view.shape[-3] == config.page_size and view.stride(-2) > view.stride(-3):  # A page of a head-major pool.
            return page.cpu().view(-1, config.page_size, width).transpose(0, 1)
        return page.cpu().view(config.page_size, -1, width)


class LayerWaits(Operation, frozen=True):
    """Calls each getter with a transfer counter in place, and gives the layers that it waited for."""

    op, rule, returns = "layer_waits", rules.LAYER_WAIT, True
    layer_id: Int

    def run(self, subject: Any, context: Context) -> Value:
        calls: dict[str, tuple[Any, ...]] = dict.fromkeys(
            ("get_key_buffer", "get_value_buffer", "get_kv_buffer"), (self.layer_id,)
        )
        if isinstance(context.config, MlaConfig):
            calls["get_mla_kv_buffer"] = (SimpleNamespace(layer_id=self.layer_id), context.slots("loc", [1]))
        waits: dict[str, set[int]] = {getter: set() for getter in calls}
        try:
            for getter, arguments in calls.items():
                subject.register_layer_transfer_counter(SimpleNamespace(wait_until=waits[getter].add))
                getattr(subject, getter)(*arguments)
        finally:
            subject.register_layer_transfer_counter(None)
        return {getter: sorted(layers) for getter, layers in waits.items()}
