"""SGLang's host pools."""

from collections.abc import Callable
from typing import Any

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, accepted
from kvconform.contract.host_pools import HostConfig, HostMhaConfig, HostMlaConfig
from kvconform.engine.errors import UnsupportedError

_MHA, _MLA = "mem_cache.pool_host.mha:MHATokenToKVPoolHost", "mem_cache.pool_host.mla:MLATokenToKVPoolHost"


def host_pool(
    sglang: Installation, cls: Any, config: HostConfig, create: Callable[..., Any], device_pool: Any = None
) -> Any:
    if config.layout == "page_first_kv_split" and sglang.device.type != "npu":
        raise UnsupportedError("SGLang has the split layout for Ascend's pool only")
    device_pool = device_pool or create(config.parts()[0])
    is_mha = isinstance(config, HostMhaConfig)
    if cls is sglang.find(_MHA) and device_pool.head_dim != device_pool.v_head_dim:
        cls = sglang.find("mem_cache.pool_host.mha:AsymmetricMHATokenToKVPoolHost")
    # SGLang counts its own `host_size` in gigabytes. It rounds the slots of a ratio up past the next page.
    ratio = config.host_to_device_ratio if config.host_size is None else (config.host_size - 0.5) / config.size
    rows = device_pool
    if sglang.version.major >= 1:
        rows = device_pool._mha_buffer_info() if is_mha else device_pool._mla_buffer_info()
    facts = accepted(
        cls,
        device_capacity_tokens=config.size,
        start_layer=device_pool.start_layer,
        end_layer=device_pool.end_layer,
        target_layer_num=config.layer_num,
    )
    try:
        pool = cls(rows, ratio, 0, config.page_size, config.layout, pin_memory=sglang.device.type != "cpu", **facts)
    except ValueError as error:
        if "host memory" not in str(error):
            raise
        raise UnsupportedError(f"SGLang keeps a reserve of host memory: {error}") from error
    pool.device_pool, free = device_pool, pool.free
    pool.free = lambda indices: free(indices.clone())  # It keeps the tensor, which SGLang's callers give up.
    return pool


def _left_out(sglang: Installation) -> list[str]:
    """The transfer kernels need an accelerator."""
    return ["backup_from_device_all_layer", "load_to_device_per_layer"] * (sglang.device.type == "cpu")


PARTS = {
    HostMhaConfig.component: Part(_MHA, host_pool, left_out=_left_out),
    HostMlaConfig.component: Part(_MLA, host_pool, left_out=_left_out),
}
