"""The calls on a host pool, as a trace has them."""

from torch import Tensor

from kvconform.conformance.pools import rules
from kvconform.conformance.pools.operations import check_size
from kvconform.contract.pools import KvPool
from kvconform.contract.pools.host import HostPool
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.tensors import TensorRecord
from kvconform.engine.values import Data, Indices, Value

_IO_BACKENDS = {"page_first_direct": "direct", "page_first_kv_split": "kernel_ascend"}
"""The one that SGLang has for a layout, where it is not "kernel"."""


class Alloc(Operation, frozen=True):
    op, rule, returns = "alloc", rules.HOST_ORDER, True
    need_size: Int

    def run(self, subject: HostPool, context: Context) -> Value:
        slots = subject.alloc(self.need_size)
        return None if slots is None else Indices(slots, page_size=context.config.page_size)


class Free(Operation, frozen=True):
    op, rule, returns = "free", rules.HOST_ORDER, True
    indices: list[Int]

    def run(self, subject: HostPool, context: Context) -> Value:
        return subject.free(context.slots("indices", self.indices))


class Clear(Operation, frozen=True):
    op, rule = "clear", rules.HOST_ORDER

    def run(self, subject: HostPool, context: Context) -> None:
        subject.clear()


class _Transfer(Operation, frozen=True):
    host_indices: list[Int]
    device_indices: list[Int]

    def arguments(self, subject: HostPool, context: Context) -> tuple[KvPool, Tensor, Tensor]:
        check_size(context.config, context.config.layer_num, self.host_indices)
        host = context.slots("host_indices", self.host_indices)
        return subject.device_pool, host, context.slots("device_indices", self.device_indices)


class Backup(_Transfer, frozen=True):
    op, rule = "backup_from_device_all_layer", rules.HOST_BACKUP

    def run(self, subject: HostPool, context: Context) -> None:
        io_backend = _IO_BACKENDS.get(context.config.layout, "kernel")
        subject.backup_from_device_all_layer(*self.arguments(subject, context), io_backend)


class Load(_Transfer, frozen=True):
    op, rule, target_fields = "load_to_device_per_layer", rules.HOST_LOAD, ("device_indices",)
    layer_id: Int

    def run(self, subject: HostPool, context: Context) -> None:
        io_backend = _IO_BACKENDS.get(context.config.layout, "kernel")
        subject.load_to_device_per_layer(*self.arguments(subject, context), self.layer_id, io_backend)


class GetPage(Operation, frozen=True):
    op, rule, returns = "get_data_page", rules.HOST_FLAT_PAGE, True
    index: Int
    flat: bool = True

    def run(self, subject: HostPool, context: Context) -> Value:
        return Data(subject.get_data_page(self.index, self.flat).clone())  # A port may give a view.


class DummyPage(Operation, frozen=True):
    op, rule, returns = "get_dummy_flat_data_page", rules.HOST_FLAT_PAGE, True

    def run(self, subject: HostPool, context: Context) -> Value:
        return Data(subject.get_dummy_flat_data_page())


class SetPage(Operation, frozen=True):
    op, rule = "set_from_flat_data_page", rules.HOST_FLAT_PAGE
    index: Int
    data_page: TensorRecord

    def run(self, subject: HostPool, context: Context) -> None:
        subject.set_from_flat_data_page(self.index, context.data("data_page", self.data_page).cpu())


ALL: list[type[Operation]] = [Alloc, Free, Clear, Backup, Load, GetPage, DummyPage, SetPage]
