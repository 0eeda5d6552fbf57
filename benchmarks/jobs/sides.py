"""A prefix with all that lies beside its KV, to the host and back."""

from typing import Any

import torch
from torch import Tensor

from kvconform.benchmarks.job import Job, Trial, create
from kvconform.contract import Backend
from kvconform.contract.configs import Config
from kvconform.contract.tiers.controller import ControllerConfig
from kvconform.contract.tiers.group import KV, MAMBA, PoolSpec
from kvconform.engine.tensors import pattern

_PAGE, _LAYERS = 64, 4


def _dsa_with_draft(size: int) -> tuple[PoolSpec, ...]:
    rows: dict[str, Any] = {"kind": "dsa", "dtype": "bfloat16", "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    target = PoolSpec(name=KV, size=2 * size, host_size=size, layer_num=_LAYERS, **rows)
    return target, PoolSpec(name="draft", indices_from_pool=KV, **rows)


def _with_a_state(size: int) -> tuple[PoolSpec, ...]:
    """The shapes are those of Qwen3-Next, which has three linear layers for each full one."""
    state: dict[str, Any] = {"layer_num": 3, "conv_shapes": ((8192, 3),), "temporal_shape": (32, 128, 128)}
    return (
        PoolSpec(name=KV, size=2 * size, host_size=size, dtype="bfloat16", head_num=2, head_dim=256),
        PoolSpec(name=MAMBA, kind="mamba", size=2, host_size=1, trailing_pages=1, **state),
    )


def _round_trip(backend: Backend, pools: tuple[PoolSpec, ...]) -> Trial:
    config = ControllerConfig(page_size=_PAGE, pools=pools, layout="page_first_direct")
    controller = create(backend, config, "write_prefix", "load_prefix")
    group, buffers = controller.host_pool_group, []
    for entry in config.pool_entries():
        pool, source = group.device_pools[entry.device_name], entry.indices_from_pool
        if isinstance(entry.host, Config):
            views = [pool.get_key_buffer(layer) for layer in range(pool.layer_num)]
            views = [view.view(-1, _PAGE * view.shape[-2:].numel()).view(torch.uint8) for view in views]
        else:
            views = [view for layers in entry.host(pool) for view in layers]
        buffers += [(view, source, entry.page_size) for view in views]
    for number, (view, _, _) in enumerate(buffers):
        view.copy_(pattern(f"buffer {number}", torch.uint8, tuple(view.shape)))
    on_device = {spec.name: controller.allocators[spec.name].alloc(spec.host_size) for spec in pools if spec.host_size}
    taken: list[Any] = []

    def call() -> Any:
        on_host = controller.write(on_device)
        taken[:] = on_host, controller.load(on_host)
        return taken[1]

    def content(slots: dict[str, Tensor]) -> list[Tensor]:
        return [view[slots[source][::page].long() // page] for view, source, page in buffers]

    def restore() -> None:
        for name in on_device if taken else ():  # The rounds of a plain copy are restored too, and take nothing.
            group.get_pool(name).free(taken[0][name])
            controller.allocators[name].free(taken[1][name])
        taken.clear()

    num_bytes = sum(group.get_pool(entry.name).size_per_token * entry.host_size for entry in config.pool_entries())
    return Trial(call, content, restore, num_bytes=2 * num_bytes)


def _job(name: str, what: str, pools: Any) -> Job:
    def make(backend: Backend, size: int) -> Trial:
        return _round_trip(backend, pools(size + -size % _PAGE))

    return Job(f"tiers.controller/{name}", f"copy {{}} tokens of {what} to the host and back", 1024, make)


JOBS = [
    _job("index-keys-and-draft", "DeepSeek-V3.2, 4 layers with their index keys and a draft,", _dsa_with_draft),
    _job("state", "Qwen3-Next, 4 layers with their state,", _with_a_state),
]
