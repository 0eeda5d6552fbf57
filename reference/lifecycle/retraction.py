"""A retracted request may save what has been computed: every token but its last."""

from typing import Any, NamedTuple

from torch import Tensor

from kvconform.contract.caches.requests import Req
from kvconform.contract.lifecycle import HostRetraction
from kvconform.reference.caches.rows import row_of
from kvconform.reference.preconditions import require


class CpuBackup(NamedTuple):
    length: int
    kv: Any
    state: Any


def retraction_backup(
    req: Req, tree_cache: Any, req_to_token_pool: Any, token_to_kv_pool_allocator: Any, backend: str
) -> bool:
    host = _host_tier(tree_cache, backend)
    if host is not None and _saved_len(req) == 0:
        return True
    slots, state = _saved_slots(req, req_to_token_pool), req.kv.mamba_pool_idx
    if host is not None:
        require(req.kv.retraction_backup is None, "the request has a backup already")
        req.kv.retraction_backup = host.retraction_backup(req)
        return req.kv.retraction_backup is not None
    req.kv.retraction_backup = CpuBackup(
        length=len(slots),
        kv=token_to_kv_pool_allocator.get_cpu_copy(slots),
        state=None if state is None else req_to_token_pool.mamba_pool.get_cpu_copy(state.reshape(1)),
    )
    return True


def retraction_restore(
    req: Req, tree_cache: Any, req_to_token_pool: Any, token_to_kv_pool_allocator: Any, backend: str
) -> None:
    host, backup = _host_tier(tree_cache, backend), req.kv.retraction_backup
    if host is not None and _saved_len(req) == 0:
        return
    require(backup is not None and isinstance(backup, CpuBackup) == (host is None), f"there is no {backend} backup")
    slots, state = _saved_slots(req, req_to_token_pool), req.kv.mamba_pool_idx
    if host is not None:
        host.retraction_restore(req, backup)
    else:
        require(backup.length == len(slots), f"the backup has {backup.length} positions, not {len(slots)}")
        token_to_kv_pool_allocator.load_cpu_copy(backup.kv, slots)
        if state is not None:
            req_to_token_pool.mamba_pool.load_cpu_copy(backup.state, state.reshape(1))
            req.kv.mamba_needs_clear = False
    req.kv.retraction_backup = None


def retraction_discard(req: Req, tree_cache: Any, backend: str) -> None:
    host, backup = _host_tier(tree_cache, backend), req.kv.retraction_backup
    require(backup is None or isinstance(backup, CpuBackup) == (host is None), f"the backup is not of {backend}")
    if host is not None and backup is not None:
        host.retraction_discard(backup)
    req.kv.retraction_backup = None


def _host_tier(tree_cache: Any, backend: str) -> HostRetraction | None:
    """The cache that keeps the backup, or None if the request does."""
    require(backend in ("cpu_tensor", "host_pool"), f"unknown backend {backend!r}; there are cpu_tensor, host_pool")
    require(backend == "cpu_tensor" or hasattr(tree_cache, "retraction_backup"), "host_pool needs a tiered cache")
    return tree_cache if backend == "host_pool" else None


def _saved_len(req: Req) -> int:
    return max(len(req.origin_input_ids) + len(req.output_ids) - 1, 0)


def _saved_slots(req: Req, table: Any) -> Tensor:
    row, length = row_of(req.kv, table), _saved_len(req)
    require(length <= req.kv.kv_committed_len, f"only {req.kv.kv_committed_len} of {length} positions are committed")
    return row[:length]
