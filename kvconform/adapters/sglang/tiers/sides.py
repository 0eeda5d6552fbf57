"""What SGLang needs around it to move more pools than the KV: a store with side pages, and on a CPU its copies.

The stand-ins replace only the three operators of the I/O backend "direct". SGLang's host pools still choose the
buffers, the layers and the pages that those copy.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.limits import is_sglangs
from kvconform.adapters.sglang.part import real
from kvconform.adapters.sglang.pools.host import BACKUP, LOAD, io_backend
from kvconform.adapters.sglang.tiers import Storage, check_host_pool, tiers_obstacle
from kvconform.contract.configs import Config
from kvconform.contract.tiers.group import KV, PoolEntry
from kvconform.contract.tiers.stores import PageStore, Scope
from kvconform.engine.errors import UnsupportedError

RECORDS = "mem_cache.hicache_storage"
CAVEAT = "its storage threads run in line, and on a CPU indexing stands in for its three direct copy operators"
_FILES = f"{RECORDS}:HiCacheFile"
_HOST_POOLS = [f"mem_cache.pool_host.{name}" for name in ("mha", "mla", "dsa", "mamba")]
_ALLOCATORS = "mem_cache.pool_host.common:ALLOC_MEMORY_FUNCS"
_FILE_CALLS = ("_collect_existing_component_keys", "_get_suffixed_key", "_log_key", "_read_page", "_write_page")


def transfer_kv_direct(
    src_layers: Sequence[Tensor], dst_layers: Sequence[Tensor], src_indices: Tensor, dst_indices: Tensor, page_size: int
) -> None:
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def transfer_kv_all_layer_direct_lf_pf(
    src_ptrs: Sequence[Tensor], dst_ptrs: Sequence[Tensor], src_indices: Tensor, dst_indices: Tensor, page_size: int
) -> None:
    """The sources are all layers of the first host buffer, and then those of the next."""
    for at, source in enumerate(src_ptrs):
        number, layer = divmod(at, len(src_ptrs) // len(dst_ptrs))
        dst_ptrs[number][dst_indices // page_size, layer, dst_indices % page_size] = source[src_indices]


def transfer_kv_per_layer_direct_pf_lf(
    src_ptrs: Sequence[Tensor],
    dst_ptrs: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    layer_id: int,
    page_size: int,
) -> None:
    for source, target in zip(src_ptrs, dst_ptrs, strict=True):
        target[dst_indices] = source[src_indices // page_size, layer_id, src_indices % page_size]


_STAND_INS = (transfer_kv_direct, transfer_kv_all_layer_direct_lf_pf, transfer_kv_per_layer_direct_pf_lf)


def sides_obstacle(sglang: Installation) -> str | None:
    if reason := tiers_obstacle(sglang):
        return reason
    if sglang.device.type == "npu":
        return "the adapter does not build the host pools that SGLang has for side buffers on Ascend"
    if missing := [name for name in (*_HOST_POOLS, _ALLOCATORS, _FILES) if not sglang.has(name)]:
        return f"there is no {missing[0]}"
    if missing := [name for name in _FILE_CALLS if not hasattr(sglang.find(_FILES), name)]:
        return f"this SGLang's file backend has no {missing[0]}, through which the scenario's store is put in"
    for module in map(sglang.find, _HOST_POOLS if sglang.device.type == "cpu" else ()):
        if not all(each.__name__ in inspect.getsource(module) for each in _STAND_INS[1:]):
            return f"{module.__name__} copies by other operators than those that have a stand-in"
    return None


def choose_io(sglang: Installation, entries: Sequence[PoolEntry], layout: str) -> str:
    """Gives the I/O backend for a group, and on a CPU puts the stand-ins in."""
    if unknown := [entry.name for entry in entries if entry.name not in set(sglang.find(f"{RECORDS}:PoolName"))]:
        raise UnsupportedError(f"SGLang has no pool named {unknown[0]}")
    if not isinstance(host := entries[0].host, Config):
        raise UnsupportedError(f"SGLang's tiers do not take a {entries[0].device.component} on this device")
    if sglang.device.type != "cpu":
        return io_backend(sglang, host)
    if layout not in ("layer_first", "page_first_direct"):
        raise UnsupportedError("the stand-ins for SGLang's copies have the layouts layer_first and page_first_direct")
    for module in map(sglang.find, _HOST_POOLS):
        vars(module).update({each.__name__: each for each in _STAND_INS})
    return "direct"


def host_pool_of_rows(sglang: Installation, create: Callable[..., Any], entry: PoolEntry, device_pool: Any) -> Any:
    """Builds SGLang's host pool for an entry of rows. On a CPU its copies then go to the stand-ins."""
    host: Any = entry.host
    pool = real(create(host, device_pool=device_pool))
    check_host_pool(sglang, pool, host, storage=True)
    for name in (BACKUP, LOAD) if sglang.device.type == "cpu" else ():
        if not is_sglangs(pool, name):
            raise UnsupportedError(f"on a CPU, the adapter has no stand-in for the {name} of {type(pool).__name__}")
        vars(pool).pop(name, None)
    return pool


@contextmanager
def plain_host_memory(sglang: Installation) -> Iterator[None]:
    """The host pools that SGLang builds by itself would pin their memory through CUDA, even on a CPU."""

    def zeros(dims: Sequence[int], dtype: torch.dtype, **_: Any) -> Tensor:
        return torch.zeros(tuple(dims), dtype=dtype)

    on_a_cpu = dict.fromkeys(("cpu", torch.device("cpu")), zeros) if sglang.device.type == "cpu" else {}
    with mock.patch.dict(sglang.find(_ALLOCATORS), on_a_cpu):
        yield


class _Files:
    """The calls through which SGLang's file backend reaches its files, which are here the pages of a store."""

    _unified_pool_plans = _unified_suffixes = None

    def __init__(self, store: PageStore, scopes: Mapping[str, Scope]) -> None:
        self._store, self._scopes = store, scopes

    def _place(self, name: str) -> tuple[Scope, list[str]]:
        key, _, pool = name.partition(".")
        return self._scopes[pool or KV], [key]

    def _get_suffixed_key(self, key: str) -> str:
        return key

    def _collect_existing_component_keys(self, keys: Sequence[str], pool_transfers: Any = None) -> set[str]:
        names = [key if pool == KV else f"{key}.{pool}" for key in keys for pool in self._scopes]
        return {f"{name}.bin" for name in names if self._store.batch_exists(*self._place(name))}

    def get(self, key: str, target: Tensor) -> Tensor | None:
        pages = [page for page in self._store.batch_get(*self._place(key)) if len(page) == target.nbytes]
        return torch.frombuffer(bytearray(pages[0]), dtype=target.dtype) if pages else None

    def set(self, key: str, value: Tensor) -> bool:
        return bool(self._store.batch_set(*self._place(key), [value.contiguous().view(torch.uint8).numpy().tobytes()]))


class SideStorage(Storage):
    """A store whose calls for side pools are those of SGLang's file backend, so SGLang decides what is a hit."""

    def __init__(self, sglang: Installation, store: PageStore, scope: Scope, entries: Sequence[PoolEntry]) -> None:
        super().__init__(store, scope)
        scopes = {entry.name: entry.scope(scope) for entry in entries}
        files = type("Files", (_Files, sglang.find(_FILES)), {})(store, scopes)
        self.register_mem_host_pool_v2, self.batch_exists_v2 = files.register_mem_host_pool_v2, files.batch_exists_v2
        self.batch_get_v2, self.batch_set_v2 = files.batch_get_v2, files.batch_set_v2


class Group:
    """SGLang's group of host pools, with the device pools that they mirror."""

    def __init__(self, sglang: Installation, group: Any, device_pools: Mapping[str, Any]) -> None:
        self.get_pool, self.device_pools = group.get_pool, device_pools
        for entry in group.entries if sglang.device.type == "cpu" else ():
            entry.host_pool.pin_memory = False  # It would pin each flat page too.
