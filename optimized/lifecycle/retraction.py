"""Backups of retracted requests. With `cpu_tensor` the request holds the data, and with `host_pool` the cache."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvconform.contract.caches.requests import Req
from kvconform.optimized.checks import check
from kvconform.optimized.lifecycle.allocation import num_tokens_of


@dataclass(frozen=True, slots=True)
class CpuTensors:
    num_slots: int
    rows: Any
    state: Any = None


def retraction_backup(
    req: Req, tree_cache: Any, req_to_token_pool: Any, token_to_kv_pool_allocator: Any, backend: str
) -> bool:
    kv = req.kv
    if not _in_host_pool(backend, tree_cache):
        slots, state = _computed(req, req_to_token_pool), None
        if kv.mamba_pool_idx is not None:
            state = req_to_token_pool.mamba_pool.get_cpu_copy(kv.mamba_pool_idx.view(1))
        kv.retraction_backup = CpuTensors(len(slots), token_to_kv_pool_allocator.get_cpu_copy(slots), state)
    elif num_tokens_of(req) > 1:
        _computed(req, req_to_token_pool)
        check(kv.retraction_backup is None, "the request is backed up twice")
        kv.retraction_backup = tree_cache.retraction_backup(req)
        return kv.retraction_backup is not None
    return True


def retraction_restore(
    req: Req, tree_cache: Any, req_to_token_pool: Any, token_to_kv_pool_allocator: Any, backend: str
) -> None:
    kv, saved = req.kv, req.kv.retraction_backup
    if not _in_host_pool(backend, tree_cache):
        slots = _computed(req, req_to_token_pool)
        check(isinstance(saved, CpuTensors) and saved.num_slots == len(slots), "no backup fits the request")
        token_to_kv_pool_allocator.load_cpu_copy(saved.rows, slots)
        if kv.mamba_pool_idx is not None:
            req_to_token_pool.mamba_pool.load_cpu_copy(saved.state, kv.mamba_pool_idx.view(1))
            kv.mamba_needs_clear = False
        kv.retraction_backup = None
    elif num_tokens_of(req) > 1:
        _computed(req, req_to_token_pool)
        check(saved is not None and not isinstance(saved, CpuTensors), "the request has no backup in the host pool")
        tree_cache.retraction_restore(req, saved)
        kv.retraction_backup = None


def retraction_discard(req: Req, tree_cache: Any, backend: str) -> None:
    in_host_pool, saved = _in_host_pool(backend, tree_cache), req.kv.retraction_backup
    if saved is not None:
        check(in_host_pool != isinstance(saved, CpuTensors), "another backend made the backup")
        if in_host_pool:
            tree_cache.retraction_discard(saved)
        req.kv.retraction_backup = None


def _in_host_pool(backend: str, tree_cache: Any) -> bool:
    if backend == "cpu_tensor":
        return False
    check(backend == "host_pool", f"the backend is cpu_tensor or host_pool, not {backend!r}")
    check(hasattr(tree_cache, "retraction_backup"), "the cache has no host pool")
    return True


def _computed(req: Req, table: Any) -> Tensor:
    """Gives a view of the slots of every token but the request's last."""
    length = max(num_tokens_of(req) - 1, 0)
    check(req.kv.req_pool_idx is not None and length <= req.kv.kv_committed_len, "the row lacks some of the tokens")
    slots: Tensor = table.req_to_token[req.kv.req_pool_idx, :length]
    return slots
