"""KV rows into a pool, out of it, within it, and to the host and back."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvconform.benchmarks.job import Job, Trial, create
from kvconform.benchmarks.jobs.inputs import floats, scattered_slots
from kvconform.benchmarks.timing import cache_sweep
from kvconform.contract import Backend, MhaConfig, MlaConfig
from kvconform.contract.configs import KvPoolConfig
from kvconform.contract.pools.host import HostMhaConfig, HostMlaConfig
from kvconform.engine.tensors import bits

PAGE = 16
LAYERS = 4
"""Of a call that covers all layers. Its time grows with their number, and a whole model's would take gigabytes."""


class Model(NamedTuple):
    name: str
    config: Callable[..., KvPoolConfig]
    host_config: Callable[..., KvPoolConfig]
    fields: dict[str, int]
    parts: list[tuple[int, int]]
    """The `(heads, dim)` of K and V, or of the latent and the rope part."""


LLAMA = Model("Llama-3-8B", MhaConfig, HostMhaConfig, {"head_num": 8, "head_dim": 128}, [(8, 128)] * 2)
DEEPSEEK = Model(
    "DeepSeek-V3", MlaConfig, HostMlaConfig, {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, [(1, 512), (1, 64)]
)


class Filled:
    """A pool with room for twice the tokens. `slots` get rows from `fill`, and `spare` are as many others."""

    def __init__(self, model: Model, backend: Backend, size: int, layers: int = 1, dtype: str = "bfloat16") -> None:
        capacity = 2 * (size + -size % PAGE)
        self.fields = {"size": capacity, "page_size": PAGE, "dtype": dtype, "layer_num": layers, **model.fields}
        self.pool = create(backend, model.config(**self.fields))
        order = scattered_slots(capacity, capacity, PAGE).to(backend.device)
        self.slots, self.spare = order[:size], order[capacity // 2 :][:size]
        self.rows = [floats(size, *part, seed=at).to(backend.device) for at, part in enumerate(model.parts)]
        self.num_bytes = sum(rows.nbytes for rows in self.rows) * layers
        self._model, self._layers = model, range(layers)

    def store_call(self, layer_id: int, *scales: float) -> Callable[[], None]:
        layer = SimpleNamespace(layer_id=layer_id)
        if self._model is LLAMA:
            return partial(self.pool.set_kv_buffer, layer, self.slots, *self.rows, *scales)
        return partial(self.pool.set_kv_buffer, layer, self.slots, torch.cat(self.rows, dim=-1), None)

    def fill(self) -> "Filled":
        for layer_id in self._layers:
            self.store_call(layer_id)()
            self.rows = [rows.roll(1, 0) for rows in self.rows]
        return self

    @cached_property
    def buffers(self) -> list[Tensor]:
        """Views by slot, whatever the layout. MLA's value is a part of its key, unless the pool keeps them apart."""
        pairs = [self.pool.get_kv_buffer(layer_id) for layer_id in self._layers]
        joined = pairs[0][0].shape[-1] > self._model.parts[0][1]
        return [each.view(self.pool.size + PAGE, -1) for pair in pairs for each in pair[: 1 if joined else 2]]

    def content(self, result: object = None) -> Tensor:
        """Without the padding page."""
        return torch.cat([bits(buffer)[PAGE:] for buffer in self.buffers], dim=1)

    def store_by_indexing(self) -> Callable[[], None]:
        rows = [buffer[self.spare] for buffer in self.buffers]

        def call() -> None:
            for buffer, some in zip(self.buffers, rows, strict=True):
                buffer[self.slots] = some

        return call

    def gather_by_indexing(self) -> list[Tensor]:
        return [buffer[self.slots] for buffer in self.buffers]

    def move_by_indexing(self) -> None:
        for buffer in self.buffers:
            buffer[self.spare] = buffer[self.slots]


def _store(model: Model, backend: Backend, size: int) -> Trial:
    kv = Filled(model, backend, size)
    return Trial(kv.store_call(0), kv.content, num_bytes=kv.num_bytes, by_indexing=kv.store_by_indexing())


def _store_fp8(backend: Backend, size: int) -> Trial:
    """SGLang scales its arguments in place. With a scale of 1 they stay the same from round to round."""
    kv = Filled(LLAMA, backend, size, dtype="float8_e4m3fn")
    return Trial(kv.store_call(0, 1.0, 1.0), kv.content)


def _store_parts(backend: Backend, size: int) -> Trial:
    kv = Filled(DEEPSEEK, backend, size)
    call = partial(kv.pool.set_mla_kv_buffer, SimpleNamespace(layer_id=0), kv.slots, *kv.rows)
    return Trial(call, kv.content, num_bytes=kv.num_bytes)


def _gather_parts(backend: Backend, size: int) -> Trial:
    kv = Filled(DEEPSEEK, backend, size).fill()
    call = partial(kv.pool.get_mla_kv_buffer, SimpleNamespace(layer_id=0), kv.slots)
    return Trial(call, num_bytes=kv.num_bytes, by_indexing=kv.gather_by_indexing)


def _gather(model: Model, backend: Backend, size: int) -> Trial:
    """A snapshot's form is the pool's own, so it is read by loading it into other slots."""
    kv = Filled(model, backend, size).fill()

    def observe(snapshot: Any) -> Tensor:
        kv.pool.load_cpu_copy(snapshot, kv.spare)
        return kv.content()

    return Trial(partial(kv.pool.get_cpu_copy, kv.slots), observe, num_bytes=kv.num_bytes)


def _move(model: Model, backend: Backend, size: int) -> Trial:
    kv = Filled(model, backend, size, LAYERS).fill()
    call = partial(kv.pool.move_kv_cache, kv.spare, kv.slots)
    return Trial(call, kv.content, num_bytes=kv.num_bytes, by_indexing=kv.move_by_indexing)


def _transfer(model: Model, backend: Backend, size: int, load: bool) -> Trial:
    kv = Filled(model, backend, size, LAYERS).fill()
    config = model.host_config(**kv.fields, layout="page_first", host_to_device_ratio=1.0)
    host = create(backend, config, "backup_from_device_all_layer", device_pool=kv.pool)
    host_slots = host.alloc(size + -size % PAGE)[:size].to(backend.device)
    backup = partial(host.backup_from_device_all_layer, kv.pool, host_slots, kv.slots, "kernel")

    def load_all() -> None:
        for layer in range(LAYERS):
            host.load_to_device_per_layer(kv.pool, host_slots, kv.spare, layer, "kernel")

    if load:
        backup()
        return Trial(load_all, kv.content, num_bytes=kv.num_bytes)
    return Trial(backup, lambda _: kv.content(load_all()), num_bytes=kv.num_bytes)  # type: ignore[func-returns-value]


def _host_alloc_and_free(backend: Backend, size: int) -> Trial:
    tiny: dict[str, Any] = {"dtype": "bfloat16", "layer_num": 1, "head_num": 1, "head_dim": 1}
    host = create(backend, HostMhaConfig(size=1 << 17, page_size=PAGE, **tiny))

    def call() -> Tensor:
        slots: Tensor = host.alloc(size)
        host.free(slots)
        return slots

    return Trial(call, lambda slots: [slots, host.available_size()], rotates=True)


def cold(make: Callable[..., Trial], *arguments: Any, **options: Any) -> Callable[[Backend, int], Trial]:
    """Each round of this job finds none of its data in a cache."""
    return lambda backend, size: replace(
        make(*arguments, backend, size, **options), restore=cache_sweep(backend.device)
    )


def _jobs(kind: str, model: Model) -> list[Job]:
    tokens, layers = f"{{}} tokens of {model.name}", f"{LAYERS} layers"
    return [
        Job(f"pool.{kind}/store", f"store {tokens}", 4096, cold(_store, model)),
        Job(f"pool.{kind}/store-decode", f"store {tokens}", 64, lambda *on: replace(_store(model, *on), num_bytes=0)),
        Job(f"pool.{kind}/gather", f"copy {tokens} to the host", 4096, cold(_gather, model)),
        Job(f"pool.{kind}/move", f"move {tokens}, {layers}", 1024, cold(_move, model)),
        Job(f"pool.host_{kind}/backup", f"back up {tokens}, {layers}", 1024, cold(_transfer, model, load=False)),
        Job(f"pool.host_{kind}/load", f"load {tokens}, {layers}", 1024, cold(_transfer, model, load=True)),
    ]


JOBS = [
    *_jobs("mha", LLAMA),
    Job("pool.mha/store-fp8", "scale, cast and store {} tokens of Llama-3-8B", 1024, cold(_store_fp8)),
    Job("pool.host_mha/alloc-free", "allocate and free {}, pool of 2^18", 512, _host_alloc_and_free),
    *_jobs("mla", DEEPSEEK),
    Job("pool.mla/store-parts", "store {} tokens of DeepSeek-V3, latent and rope apart", 4096, cold(_store_parts)),
    Job("pool.mla/gather-parts", "gather {} tokens of DeepSeek-V3, latent and rope apart", 4096, cold(_gather_parts)),
]
