"""Faults against the rules of the KV pools and the host pools."""

from typing import Any

import torch

from kvconform.engine.tensors import bits
from kvconform.faults.fault import Call, Hook, against, gives, keeps, skipped, then


def _casts(change: Any) -> Hook:
    """A store that has to cast sees `change(rows)`."""
    return lambda call: call(call[0], call[1], call[2] if call[2].dtype == call[0].dtype else change(call[2]))


def _moves_one_by_one(call: Call) -> None:
    for target, source in zip(call[1].split(1), call[2].split(1), strict=True):
        call(call[0], target, source)


def _flips_a_neighbour(call: Call, _: None) -> None:
    bits(call[0])[0, int(call[1].max()) + 1 :][:1, 0, 0] ^= 1


def _without_sign_of_zero(call: Call) -> Any:
    rows = call[2]
    return call(call[0], call[1], rows + 0 if rows.dtype == call[0].dtype and rows.itemsize > 1 else rows)


# fmt: off
FAULTS = [
    against("pool.store", "pool.mha", "A store copies values, not bits.", kernel__store=_without_sign_of_zero),
    against("pool.stray-write", "pool.mha", "A store flips a bit after its highest slot.",
        kernel__store=then(_flips_a_neighbour)),
    against("pool.cast", "pool.mha", "A scaled value is rounded once, not twice.",
        kernel__store=lambda call: call() if call[3] is None else call(call[0], call[1], call[2].float())),
    against("pool.cast-nan", "pool.mha", "A cast drops the sign of a NaN.",
        kernel__store=_casts(lambda rows: rows.float().where(~rows.isnan(), torch.nan).to(rows.dtype))),
    against("pool.cast-overflow", "pool.mha", "A cast takes infinity for NaN.",
        kernel__store=_casts(lambda rows: rows.float().where(~rows.float().isinf(), torch.nan).to(rows.dtype))),
    against("pool.padding", "pool.mha", "A move clears slot 0.",
        kernel__move=then(lambda call, _: bits(call[0])[:, 0].zero_())),
    against("pool.move", "pool.mha", "A move goes slot by slot.", kernel__move=_moves_one_by_one),
    against("pool.read", "pool.mla", "The latent and rope parts come swapped.",
        get_mla_kv_buffer=gives(lambda parts: parts[::-1])),
    against("pool.backup", "pool.mha", "A restore leaves V out.", load_cpu_copy=keeps(lambda call: call.subject._v)),
    against("pool.buffer-infos", "pool.mha", "V's addresses come before K's.",
        get_contiguous_buf_infos=gives(lambda infos: (infos[0][::-1], *infos[1:]))),
    against("pool.layer-wait", "pool.mha", "A getter does not wait.", register_layer_transfer_counter=skipped),
    against("pool.sizes", "pool.mha", "V is taken to be as large as K.",
        get_kv_size_bytes=gives(lambda sizes: (sizes[0], sizes[0]))),
    against("pool.index-k", "pool.mla_indexed", "Index keys are not stored.", set_index_k_buffer=skipped),
    against("pool.split-views", "pool.mla_indexed", "The index-K getter has no axis of pages.",
        get_index_k_buffer=gives(lambda pages: pages.flatten(0, 1))),

    against("pool.translate", "pool.swa", "-1 translates to 0.",
        translate_loc_from_full_to_swa=gives(lambda slots: slots.clamp(min=0))),
    against("swa-pool.store", "pool.swa", "Window layers are not written.", swa_kv_pool__set_kv_buffer=skipped),
    against("swa-pool.move", "pool.swa", "A move leaves the window pool out.", swa_kv_pool__move_kv_cache=skipped),
    against("swa-pool.backup", "pool.swa", "A restore leaves the window pool out.", swa_kv_pool__load_cpu_copy=skipped),

    against("index.store", "pool.dsa", "Every index key gets scale 1.",
        set_index_k_scale_buffer=lambda call: call(*call.args[:3], torch.ones_like(call[3]))),
    against("index.read", "pool.dsa", "Scales come in reverse.",
        get_index_k_scale_buffer=gives(lambda parts: (parts[0], parts[1].flip(0)))),
    against("dsa-pool.row", "pool.dsa", "A packed row's scale is doubled.",
        kernel__quantize=gives(lambda parts: (parts[0], parts[1] * 2))),
    against("dsa-pool.move", "pool.dsa", "A move leaves the index keys behind.",
        move_kv_cache=keeps(lambda call: call.subject._index.block)),
    against("dsa-pool.backup", "pool.dsa", "A restore leaves the index pages out.",
        load_cpu_copy=keeps(lambda call: call.subject._index.block)),
    against("dsa-pool.transfer", "pool.hisparse_dsa", "A transfer moves the index keys too.",
        transfer_values_on_device=lambda call: call.subject.move_kv_cache(*call.args)),
    against("dsv4-pool.page", "pool.dsv4_kv", "Every write goes to layer 0.", set_key_buffer=lambda call: call(0)),
    against("dsv4-pool.quantize", "pool.dsv4_kv", "The floor of a scale is 1.",
        kernel__quantize=lambda call: call(call[0], 1.0)),
    against("dsv4-pool.state", "pool.dsv4", "A ring is not cleared.", clear_c128_req_state=skipped),
    against("hisparse-pool.compress", "pool.hisparse_c4", "The first slot of each four is kept.",
        translate_loc_from_full_to_compressed=lambda call: call[0][call[0] % 4 == 0] // 4),

    against("host.order", "pool.host_mha", "Freed slots are sorted.", free=lambda call: call(call[0].sort().values)),
    against("host.backup", "pool.host_mha", "A backup leaves V out.",
        backup_from_device_all_layer=keeps(lambda call: call.subject.v_buffer)),
    against("host.load", "pool.host_mha", "Every load is of layer 0.",
        load_to_device_per_layer=lambda call: call(*call.args[:3], 0)),
    against("host.flat-page", "pool.host_mha", "Every page is the first.", get_data_page=lambda call: call(0)),
]
# fmt: on
