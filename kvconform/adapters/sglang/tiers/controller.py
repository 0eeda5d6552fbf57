"""SGLang's hybrid cache controller, over its own group of host pools.

The adapter stands in for the tree. It describes each pool's transfer, and it discards a read of which a window or a
state fell short.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, accepted, real, takes
from kvconform.adapters.sglang.tiers import building_controller, run_storage_threads, sides
from kvconform.contract.configs import Config
from kvconform.contract.tiers.controller import ControllerConfig
from kvconform.contract.tiers.group import KV, PoolEntry, Slots
from kvconform.contract.tiers.stores import PageStore, Scope
from kvconform.engine.errors import UnsupportedError

_MODULE, _GROUP = "mem_cache.hybrid_cache.hybrid_cache_controller", "mem_cache.pool_host.group"
_CALLS = ("write", "load", "start_loading", "write_storage", "_page_transfer")


class Controller:
    def __init__(
        self, sglang: Installation, controller: Any, entries: Sequence[PoolEntry], group: sides.Group, allocators: Any
    ) -> None:
        self.host_pool_group, self.allocators = group, allocators
        self._sglang, self._controller, self._sides = sglang, controller, entries[1:]
        self._records, self._none = sglang.find(sides.RECORDS), torch.empty(0, dtype=torch.int64)

    def _transfers(self, field: str, slots: Slots, keys: Sequence[str] | None = None) -> list[Any]:
        """Describes each side pool that these slots cover. SGLang itself finds a sidecar's slots."""
        names, policies, transfers = self._records.PoolName, self._records.PoolHitPolicy, []
        for entry in (each for each in self._sides if each.indices_from_pool in slots):
            policy = policies.TRAILING_PAGES if entry.trailing_pages else policies.ALL_PAGES
            transfer = self._records.PoolTransfer(names(entry.name), hit_policy=policy)
            own = slots[entry.indices_from_pool].long().clone()
            if entry.indices_from_pool == entry.name:
                setattr(transfer, field, own)
            else:
                transfer.indices_from_pool = names(entry.indices_from_pool)
            if keys is not None:
                transfer.keys = list(keys[len(keys) - len(own) // entry.page_size :])
            transfers.append(transfer)
        return transfers

    def _move(self, method: Any, slots: Slots, given: str, made: str, no_kv: torch.Tensor) -> Slots | None:
        transfers = self._transfers(given, slots)
        if (kv := method(slots.get(KV, no_kv).long().clone(), extra_pools=transfers or None)) is None:
            return None
        moved = {KV: kv} | {str(transfer.name): getattr(transfer, made) for transfer in transfers}
        return {name: moved[name] for name in slots}

    def write(self, device_indices: Slots) -> Slots | None:
        no_kv = self._none.to(self._sglang.device)
        moved = self._move(self._controller.write, device_indices, "device_indices", "host_indices", no_kv)
        self._synchronize()
        return moved

    def load(self, host_indices: Slots) -> Slots | None:
        moved = self._move(self._controller.load, host_indices, "host_indices", "device_indices", self._none)
        self._controller.start_loading()
        self._synchronize()
        return moved

    def _synchronize(self) -> None:
        """SGLang copies on streams of its own, and its tree would wait for them."""
        torch.get_device_module(self._sglang.device).synchronize()

    def write_storage(self, host_indices: Slots, keys: Sequence[str]) -> None:
        transfers = self._transfers("host_indices", host_indices, keys)
        self._controller.write_storage(
            host_indices[KV], [0] * len(host_indices[KV]), list(keys), None, transfers or None
        )
        run_storage_threads(self._controller)

    def batch_exists(self, keys: Sequence[str]) -> Any:
        needed = {
            entry.indices_from_pool: torch.zeros(min(entry.trailing_pages or len(keys), len(keys)) * entry.page_size)
            for entry in self._sides
        }
        transfers = self._transfers("host_indices", needed, keys)
        return self._controller.storage_backend.batch_exists_v2(list(keys), transfers).kv_hit_pages

    def read_storage(self, host_indices: Slots, keys: Sequence[str]) -> Any:
        controller, transfers = self._controller, self._transfers("host_indices", host_indices, keys)
        kind, records = (
            self._sglang.find(f"{_MODULE}:PrefetchOperation"),
            self._sglang.find("mem_cache.base_prefix_cache"),
        )
        request = records.CacheRequestHandle("r", 0) if takes(kind, "handle") else "r"
        operation = kind(request, [0] * len(host_indices[KV]), pool_transfers=transfers or None)
        operation.hash_value, operation.host_indices = list(keys), host_indices[KV]
        controller._page_transfer(operation)
        acks = [controller.prefetch_sync_queue.get() for _ in range(controller.prefetch_sync_queue.qsize())]
        pages = max(ack.completed_tokens or 0 for ack in acks) // controller.page_size
        hits = {str(name): count for ack in acks for name, count in (ack.pool_hits or {}).items()}
        trailing = [each for each in transfers if each.indices_from_pool != KV]
        return pages if all(hits.get(str(each.name)) == len(each.keys) for each in trailing) else 0


def _host_pool_of_states(sglang: Installation, entry: PoolEntry, table: Any, layout: str) -> Any:
    if layout not in ("page_first", "page_first_direct"):
        raise UnsupportedError(f"SGLang keeps no states on the host in the layout {layout}")
    cls, pool = sglang.find("mem_cache.pool_host.mamba:MambaPoolHost"), table.mamba_pool
    states = pool.get_device_pool_infos()[0].buffer_info if takes(cls, "buffer_info") else pool
    ratio = (entry.host_size - 0.5) / pool.size  # SGLang adds one slot to what the ratio gives.
    return cls(states, ratio, 0, layout=layout, **accepted(cls, device_capacity=pool.size))


def controller(
    sglang: Installation,
    cls: Any,
    config: ControllerConfig,
    create: Callable[..., Any],
    store: PageStore | None = None,
    model: str = "",
) -> Controller:
    if store is None:
        raise UnsupportedError("the adapter builds SGLang's controller only with a store")
    entries = config.pool_entries()
    io = sides.choose_io(sglang, entries, config.layout)
    if any(spec.kind not in ("mha", "mla", "mamba") for spec in config.pools):
        raise UnsupportedError("the adapter tests SGLang's index keys in cache.tiered_sidecars only")
    devices = {entry.name: create(entry.device) for entry in entries}
    allocators: dict[str, Any] = {
        name: create(allocator, kvcache=devices[name]) for name, allocator in config.allocators().items()
    }
    allocators |= {spec.name: devices[spec.name].mamba_allocator for spec in config.pools if spec.kind == "mamba"}
    hosts = {}
    for entry in entries:
        if isinstance(entry.host, Config):
            hosts[entry.name] = sides.host_pool_of_rows(sglang, create, entry, devices[entry.name])
        else:
            with sides.plain_host_memory(sglang):
                hosts[entry.name] = _host_pool_of_states(sglang, entry, devices[entry.name], config.layout)
    group = _group(sglang, config, hosts, devices, allocators)
    layers = max(spec.layer_num for spec in config.pools)
    sglang.configure(hicache_mem_layout=config.layout, hicache_io_backend=io, hicache_storage_backend="file")
    with building_controller(sglang, sides.SideStorage(sglang, store, Scope(model, entries[0].page_layout), entries)):
        built = cls(
            *(real(allocators[KV]), group, config.page_size, None, threading.Event()),
            io_backend=io,
            storage_backend="file",
            model_name=model,
            **accepted(cls, transfer_layer_num=layers, transfer_layer_id_max=layers),
        )
    return Controller(sglang, built, entries, sides.Group(sglang, group, devices), allocators)


def _group(
    sglang: Installation, config: ControllerConfig, hosts: Any, devices: Any, allocators: Mapping[str, Any]
) -> Any:
    """Each pool's layers come first in the order of a load."""
    records, names = sglang.find(_GROUP), sglang.find(f"{sides.RECORDS}:PoolName")
    return records.HostPoolGroup(
        [
            records.PoolEntry(
                names(spec.name),
                hosts[spec.name],
                devices[spec.name].mamba_pool if spec.kind == "mamba" else real(devices[spec.name]),
                {layer: layer for layer in range(spec.layer_num)}.get,
                is_primary_index_anchor=spec.name == KV,
                device_alloc_fn=getattr(allocators.get(spec.name), "alloc", None),
                device_free_fn=getattr(allocators.get(spec.name), "free", None),
            )
            for spec in config.pools
        ]
    )


def _obstacle(sglang: Installation) -> str | None:
    if reason := sides.sides_obstacle(sglang):
        return reason
    if missing := [name for name in (_STOCK, f"{_GROUP}:PoolEntry", f"{_MODULE}:PrefetchAck") if not sglang.has(name)]:
        return f"there is no {missing[0]}"
    return next((f"its controller has no {name}" for name in _CALLS if not hasattr(sglang.find(_STOCK), name)), None)


_STOCK = f"{_MODULE}:HybridCacheController"
PARTS = {
    ControllerConfig.component: Part(
        _STOCK, controller, obstacle=_obstacle, left_out=lambda _: ["call_with_slots"], caveat=lambda _: sides.CAVEAT
    )
}
