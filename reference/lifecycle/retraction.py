"""How a retracted request saves and restores what has been computed for it: every token but its last.

With the backend "cpu_tensor" the request keeps the copy. With "host_pool" the cache keeps it, in its host pool.
"""

from typing import Any, NamedTuple

from torch import Tensor

from kvconform.contract.caches.requests import Req
from kvconform.contract.lifecycle import HostRetraction
from kvconform.reference.caches.rows import row_of
from kvconform.reference.lifecycle import preconditions


class CpuBackup(NamedTuple):
    """A backup of the backend "cpu_tensor": snapshots of `length` slots, and of the Mamba state if there is one."""

    length: int
    kv: Any
    state: Any


def retraction_backup(
    req: Req, tree_cache: Any, req_to_token_pool: Any, token_to_kv_pool_allocator: Any, backend: str
) -> bool:
    """Saves the request's KV and its state, and says whether there was room. Rules: lifecycle.retraction."""
    host = _host_tier(tree_cache, backend)
    if host is not None and _saved_len(req) == 0:
        return True
    slots, state = _saved_slots(req, req_to_token_pool), req.kv.mamba_pool_idx
    if host is not None:
        preconditions.host_backup(req)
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
    """Writes the backup to the request's present slots, and forgets it. Rules: lifecycle.retraction."""
    host, backup = _host_tier(tree_cache, backend), req.kv.retraction_backup
    if host is not None and _saved_len(req) == 0:
        return
    preconditions.restore(_backend_of(backup), backend)
    slots, state = _saved_slots(req, req_to_token_pool), req.kv.mamba_pool_idx
    if host is not None:
        host.retraction_restore(req, backup)
    else:
        preconditions.restore_length(backup.length, len(slots))
        token_to_kv_pool_allocator.load_cpu_copy(backup.kv, slots)
        if state is not None:
            req_to_token_pool.mamba_pool.load_cpu_copy(backup.state, state.reshape(1))
            req.kv.mamba_needs_clear = False
    req.kv.retraction_backup = None


def retraction_discard(req: Req, tree_cache: Any, backend: str) -> None:
    """Forgets the request's backup, if it has one, and frees its host slots. Rules: retraction.host-slots."""
    host, backup = _host_tier(tree_cache, backend), req.kv.retraction_backup
    preconditions.discard(_backend_of(backup), backend)
    if host is not None and backup is not None:
        host.retraction_discard(backup)
    req.kv.retraction_backup = None


def _host_tier(tree_cache: Any, backend: str) -> HostRetraction | None:
    """Gives the cache if it keeps this backend's backups, and None if the request does."""
    preconditions.retraction_backend(tree_cache, backend)
    return tree_cache if backend == "host_pool" else None


def _backend_of(backup: Any) -> str | None:
    if backup is None:
        return None
    return "cpu_tensor" if isinstance(backup, CpuBackup) else "host_pool"


def _saved_len(req: Req) -> int:
    return max(len(req.origin_input_ids) + len(req.output_ids) - 1, 0)


def _saved_slots(req: Req, table: Any) -> Tensor:
    row, length = row_of(req.kv, table), _saved_len(req)
    preconditions.committed(req, length)
    return row[:length]
