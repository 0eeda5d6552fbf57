"""Faults against the rules of the pool of full-attention and linear layers."""

from dataclasses import replace
from types import SimpleNamespace

from kvconform.faults.fault import Call, against, gives, kind, near, skipped

_POOL = "pool.hybrid_linear"


def _writes_the_first_layer(call: Call) -> None:
    call(SimpleNamespace(layer_id=min(call.subject._layers)))


def _hands_the_counter_on(call: Call) -> None:
    call.subject.full_kv_pool.register_layer_transfer_counter(call[0])


# fmt: off
FAULTS = [
    against("linear-pool.layers", _POOL, "Every write goes to the first full-attention layer.",
        set_kv_buffer=_writes_the_first_layer),
    against("linear-pool.layer-wait", _POOL, "A getter waits for its layer's number in the inner pool.",
        register_layer_transfer_counter=_hands_the_counter_on),
    against("linear-pool.backup", _POOL, "A restore leaves the KV rows out.", full_kv_pool__load_cpu_copy=skipped),
    against("linear-pool.state-infos", _POOL, "A state buffer's item is the whole buffer.",
        get_state_buf_infos=gives(lambda infos: (*infos[:2], infos[1]))),
    near("/traffic/", kind("backup-omits-the-state", _POOL, "A CPU copy has the KV rows, and not the states.",
        get_cpu_copy=gives(lambda snapshot: replace(snapshot, num_states=None)))),
    near("/mla", kind("mla-layer-not-mapped", _POOL, "A write in parts always reaches the first full-attention layer.",
        set_mla_kv_buffer=_writes_the_first_layer)),
]
# fmt: on
