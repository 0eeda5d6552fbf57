"""Faults against the rules of the allocators and the request tables."""

from typing import Any

import torch

from kvconform.faults.fault import Call, against, alone, configured, first, gives, keeps, skipped, then


def _frees_each_segment(call: Call) -> None:
    for segment in call[0]:
        call([segment])


def _refuses_the_last_slot(call: Call) -> Any:
    return None if call[0] == call.subject.available_size() else call()


def _bound_to_one_page(call: Call, _: object) -> None:
    table = call.subject.swa_v2p_page_table
    table[1:].masked_fill_(table[1:] > 0, int(table.max()))


def _unflags(call: Call, _: object) -> None:
    for req in call[0]:
        req.kv.mamba_needs_clear = False


_HYBRID, _UNIFIED = "pool.hybrid_req_to_token", "allocator.unified_swa"

# fmt: off
FAULTS = [
    against("allocator.alloc", "allocator.token", "Slots come in reverse.", alloc=gives(lambda slots: slots.flip(0))),
    against("allocator.clear", "allocator.token", "`clear` does nothing.", clear=skipped),
    against("allocator.extend", "allocator.paged", "An extend gives int32.", alloc_extend=gives(torch.Tensor.int)),
    against("allocator.decode", "allocator.paged", "A decode never opens a page.",
        kernel__decode=lambda call: call[2].long() + 1),
    against("allocator.free", "allocator.token", "A free leaves out a slot.", free=lambda call: call(call[0][1:])),
    against("allocator.group", "allocator.paged", "A group's end frees nothing.", _apply_held_frees=skipped),
    against("allocator.mapping", "allocator.swa", "Mappings are never cleared.", clear_full_to_swa_mapping=skipped),
    against("allocator.merge", "allocator.paged", "A merge loses a page.",
        merge_and_sort_free=then(lambda call, _: call.subject.alloc(call.subject.page_size))),
    against("allocator.segments", "allocator.paged", "A page that two segments share is freed twice.",
        free_segments=_frees_each_segment),
    against("allocator.sizes", "allocator.swa", "`size` is the full pool's.",
        new=then(lambda call, allocator: setattr(allocator, "size", call[0].size))),
    against("allocator.tail", "allocator.swa", "The tail gets no window slots.",
        alloc_extend_swa_tail=lambda call: call(*call.args[:6], 0)),
    alone("allocator.conserved", "allocator.token", "A free does nothing.", free=skipped),
    alone("allocator.contiguous", "allocator.paged", "An extend's slots come in reverse.",
        alloc_extend=gives(lambda slots: slots.flip(0))),
    alone("allocator.one-owner", "allocator.token", "Slots count from 0.", alloc=gives(lambda slots: slots - 1)),
    alone("allocator.refusal", "allocator.token", "An exact fit is refused.", alloc=_refuses_the_last_slot),

    against("hisparse.buffer", "allocator.hisparse", "A device buffer comes in reverse.",
        alloc_device_buffer=gives(lambda slots: slots.flip(0))),
    against("hisparse.free-device", "allocator.hisparse", "A buffer is never freed.", free_hisparse_indices=skipped),
    against("hisparse.last-loc", "allocator.hisparse_dsv4", "A partial group counts as the last.",
        get_last_loc_compressed=lambda call: call[0] // 4),
    against("hisparse.logical-only", "allocator.hisparse", "A logical allocation takes device slots too.",
        alloc_logical_only=lambda call: call.subject.alloc_extend(*call.args)),
    against("hisparse.mapping", "allocator.hisparse", "A device buffer's slots stay mapped.",
        alloc_device_buffer=keeps(lambda call: call.subject.full_to_hisparse_device_index_mapping)),
    alone("hisparse.capped", "allocator.hisparse_dsv4", "The full side's size ignores the device pool.",
        full_available_size=lambda call: call.subject.logical_attn_allocator.full_available_size()),
    alone("hisparse.newest", "allocator.hisparse_dsv4", "The newest token is not swapped.", _newest_place=skipped),

    against("unified.bytes", _UNIFIED, "A page moves without its bytes.", kernel__move=skipped),
    against("unified.flush", _UNIFIED, "A flush counts one move too many.", flush_opportunistic=gives(lambda n: n + 1)),
    against("unified.placement", _UNIFIED, "The full side binds in reverse.",
        _full__bind=lambda call: call(call[0][::-1])),
    against("unified.transfer", _UNIFIED, "A transfer does nothing.", transfer_swa_pages=skipped),
    against("unified.translate", _UNIFIED, "A slot translates to itself.",
        translate_kv_loc=lambda call: call[0].long()),
    alone("unified.bound", _UNIFIED, "A window free does nothing.", free_swa=skipped),
    alone("unified.disjoint", _UNIFIED, "All pages get one window page.", _bind=then(_bound_to_one_page)),
    alone("unified.packed", _UNIFIED, "Compaction is always lazy.", new=configured(lazy_compaction=True)),

    against("table.alloc", "pool.req_to_token", "Generations do not grow.",
        alloc_rows=keeps(lambda call: call.subject.req_generation)),
    against("table.cells", "pool.req_to_token", "A run loses its last cell.",
        kernel__write_run=lambda call: call(call[0][:-1], call[1][:-1])),
    against("table.clear", "pool.req_to_token", "`clear` keeps the generations.",
        clear=keeps(lambda call: call.subject.req_generation)),
    against("table.free", "pool.req_to_token", "The free list is kept sorted.",
        free_rows=then(lambda call, _: call.subject.free_slots.sort())),
    against("table.last-loc", "pool.req_to_token", "Length 0 gives 0.", get_last_loc=gives(lambda at: at.clamp(min=0))),
    alone("table.one-owner", "pool.req_to_token", "A row is freed twice.", free_rows=first(lambda call: call())),

    against("mamba.reserve", "allocator.mamba", "A group's end keeps the reserve.", alloc_group_end=skipped),
    against("mamba.admit", _HYBRID, "Rows come in reverse.", alloc=gives(lambda rows: rows[::-1])),
    against("mamba.layer", _HYBRID, "A getter does not wait.", register_layer_transfer_counter=skipped),
    against("mamba.maps", _HYBRID, "Admission does not write the map.",
        alloc=keeps(lambda call: call.subject.req_index_to_mamba_index_mapping)),
    against("mamba.release", _HYBRID, "The place to keep is freed too.",
        free_mamba_cache=lambda call: call.real(call[0])),
    against("mamba.request", _HYBRID, "A new slot is not flagged.",
        alloc=then(_unflags)),
    against("mamba.states", _HYBRID, "A copy leaves out the temporal state.",
        mamba_pool__copy_from=keeps(lambda call: call.subject.mamba_pool.mamba_cache.temporal)),
    against("mamba.tracking", _HYBRID, "A donation gives the new slot.",
        donate_mamba_ping_pong_slot=then(lambda call, donated: donated.copy_(call[1]))),
]
# fmt: on
