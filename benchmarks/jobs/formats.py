"""KV rows in the fp8 format of AMD's MI300, and a batch that is half padding."""

from functools import partial

from kvconform.benchmarks.job import Job, Trial, create
from kvconform.benchmarks.jobs.inputs import floats, scattered_slots
from kvconform.benchmarks.jobs.packed_pools import V4_PAGE
from kvconform.benchmarks.jobs.pools import LLAMA, Filled, cold
from kvconform.contract import Backend
from kvconform.contract.pools.dsv4 import Dsv4KvConfig
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.tensors import bits

_FNUZ = "float8_e4m3fnuz"


def _store_fnuz(backend: Backend, size: int) -> Trial:
    kv = Filled(LLAMA, backend, size, dtype=_FNUZ)
    return Trial(kv.store_call(0, 1.0, 1.0), kv.content)


def _quantize_fnuz(backend: Backend, size: int) -> Trial:
    config = Dsv4KvConfig(size=2 * size, page_size=V4_PAGE, layer_num=1, fp8_dtype=_FNUZ)
    pool = create(backend, config, "set_key_buffer_fused")
    given = (each.to(backend.device) for each in (scattered_slots(size, 2 * size, V4_PAGE), floats(size, 512)))
    return Trial(partial(pool.set_key_buffer_fused, 0, *given), lambda _: bits(pool.get_key_buffer(0))[1:])


def _store_padded(backend: Backend, size: int) -> Trial:
    if -1 not in backend.padding_slots:
        raise UnsupportedError(f"backend {backend.name} does not take slot -1 as padding")
    kv = Filled(LLAMA, backend, size)
    kv.slots[size // 2 :] = -1
    return Trial(kv.store_call(0), kv.content)


JOBS = [
    Job("pool.mha/store-fnuz", "cast and store {} tokens of Llama-3-8B as e4m3fnuz", 4096, cold(_store_fnuz)),
    Job("pool.mha/store-padded", "store {} rows of Llama-3-8B, half of them at slot -1", 4096, cold(_store_padded)),
    Job("pool.dsv4_kv/store-fused-fnuz", "quantize {} tokens of DeepSeek-V4 to e4m3fnuz", 1024, cold(_quantize_fnuz)),
]
