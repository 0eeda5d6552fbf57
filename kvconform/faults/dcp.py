"""Faults of the pools under decode context parallelism. Each is planted on every rank."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvconform.faults.fault import Call, Hook, against, alone, configured, gives, kind, near, skipped, then
from kvconform.optimized.pools.base import KvPool
from kvconform.optimized.pools.mla import MlaPool

_MHA, _MLA, _DSA, _HOST = "pool.dcp_mha", "pool.dcp_mla", "pool.dcp_dsa", "pool.dcp_host_mla"


def _stores_at(rows: Callable[[Tensor, int, int], Tensor]) -> Hook:
    """The MLA store writes to `rows(slots, span, rank)`."""
    return lambda call: MlaPool.set_mla_kv_buffer(
        call.subject, call[0], rows(call[1], *call.subject._share).clamp(min=0), *call.args[2:]
    )


def _owner_by_place(slots: Tensor, span: int, rank: int) -> Tensor:
    return slots // span * (torch.arange(len(slots)) % span == rank)


def _whole_turns(call: Call) -> Any:
    *others, slots = call.args
    return call(*others, slots[: len(slots) - len(slots) % call.subject._span])


def _remembers_its_slots(call: Call) -> Any:
    return call(), call[0].clone()


def _transfers_device_slots(call: Call) -> None:
    pool, (span, rank) = call.subject, call.subject._share
    pool._rows.backup_from_device_all_layer(call[0], call[1][rank::span] // span, call[2][rank::span])


def _short_index(_: Call, pool: Any) -> None:
    """The index has room for `size * dcp_size` slots and one page of rows."""
    index = pool._index
    index.block = index.block[:, : pool.size * pool._span // pool.page_size + 1]


def _own_index_keys(call: Call) -> None:
    call(call[0], call[1] * (call[1] % call.subject._span == call.subject._rank))


def _moves_all_pairs(call: Call) -> None:
    KvPool.move_kv_cache(call.subject, *(slots // call.subject._span for slots in call.args))


def _as_one_rank(method: str) -> Hook:
    return lambda call: getattr(KvPool, method)(call.subject, *call.args)


# fmt: off
FAULTS = [
    near("rank-1-backs-up", kind("global-slots-on-one-rank", _MLA, "A backup takes slots for this rank's rows.",
        get_cpu_copy=_as_one_rank("get_cpu_copy"), load_cpu_copy=_as_one_rank("load_cpu_copy"))),
    near("last-token", kind("dcp-ragged-backup-cut", _MLA, "A backup leaves out the ranks' last, unfinished turn.",
        get_cpu_copy=_whole_turns, load_cpu_copy=_whole_turns)),
    near("rank-1-backs-up", kind("dcp-restore-to-old-rows", _MLA, "A restore writes to the rows that were saved.",
        get_cpu_copy=_remembers_its_slots, load_cpu_copy=lambda call: call(*call[0]))),
    kind("dcp-store-not-divided", _MLA, "A store picks its own slots, and does not divide them.",
        set_mla_kv_buffer=_stores_at(lambda slots, span, rank: slots * (slots % span == rank))),
    kind("dcp-owner-by-batch-place", _MLA, "A store takes a token's place in the batch for its position.",
        set_mla_kv_buffer=_stores_at(_owner_by_place)),
    near("3-ranks", kind("dcp-cast-forgets-owner", _MLA, "The store that casts to fp8 keeps the tokens of all ranks.",
        set_mla_kv_buffer=lambda call: call() if call[2].dtype == call.subject.dtype
        else _stores_at(lambda slots, span, _: slots // span)(call))),
    near("a-batch-of", kind("dcp-bulk-store-forgets-owner", _MLA, "The store for 768 or more tokens keeps all of them.",
        set_mla_kv_buffer=lambda call: call() if len(call[1]) < 768
        else _stores_at(lambda slots, span, _: slots // span)(call))),
    kind("dcp-mask-ignored", _MHA, "The store takes `dcp_kv_mask`, and ignores it.",
        set_kv_buffer=lambda call: call(dcp_kv_mask=None)),
    kind("dcp-index-one-page-short", _DSA, "The index has a padding page of rows, and not a widened one.",
        new=then(_short_index)),
    near("own-rows", kind("dcp-transfer-divides-one-side", _HOST, "A backup divides its host slots only.",
        backup_from_device_all_layer=_transfers_device_slots)),

    near("take-turns", against("dcp.owner", _MLA, "A rank selects its slots, and does not divide them.",
        filter_dcp_local_kv_indices=lambda call: call() * call.subject._span + call.subject._rank)),
    near("take-turns", against("dcp.lens", _MLA, "Every range counts as starting at 0.",
        get_dcp_lens=lambda call: call(call[0], None))),
    against("dcp.store", _MHA, "Each rank stores the tokens of the others.",
        set_kv_buffer=lambda call: call(dcp_kv_mask=~call.kwargs["dcp_kv_mask"])),
    near("take-turns", against("dcp.read", _MLA, "A read divides its rows again.",
        get_mla_kv_buffer=lambda call: call(call[0], call[1] // call.subject._span))),
    near("a-move", against("dcp.move", _MLA, "A move divides its slots, and every rank makes all pairs.",
        move_kv_cache=_moves_all_pairs)),
    near("rank-1-backs-up", against("dcp.backup", _MHA, "A restore does nothing.", load_cpu_copy=skipped)),
    near("replicated", against("dcp.replicated", _MLA, "A replicated pool keeps one rank's share.",
        new=configured(dcp_replicated=False))),
    against("dcp.index", _DSA, "A rank stores the index keys of its own slots only.",
        set_index_k_scale_buffer=_own_index_keys),
    against("dcp.host-slots", _HOST, "An allocation gives rows.", alloc=gives(lambda slots: slots // 2)),
    near("own-rows", against("dcp.host-transfer", _HOST, "A load does nothing, except on rank 0.",
        load_to_device_per_layer=lambda call: None if call.subject._share.rank else call())),
    near("own-rows", against("dcp.host-page", _HOST, "Every page that is read is the first.",
        get_data_page=lambda call: call(0))),
    near("traffic", alone("dcp.held-once", _MLA, "Only rank 0 stores its tokens.",
        set_mla_kv_buffer=lambda call: None if call.subject._rank else call())),
    near("traffic", alone("dcp.not-owned", _MLA, "Every rank stores every token.",
        set_mla_kv_buffer=_stores_at(lambda slots, span, _: slots // span))),
]
# fmt: on
