"""SGLang's host pools. The adapter stands in for the cache controller, which prepares each transfer's arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.limits import is_sglangs, refuse
from kvconform.adapters.sglang.part import Part, Wrapper, accepted, real
from kvconform.contract.pools.host import HostConfig, HostMhaConfig, HostMlaConfig
from kvconform.engine.errors import UnsupportedError

_MHA, _MLA = "mem_cache.pool_host.mha:MHATokenToKVPoolHost", "mem_cache.pool_host.mla:MLATokenToKVPoolHost"
BACKUP, LOAD = "backup_from_device_all_layer", "load_to_device_per_layer"
_SPLIT = "page_first_kv_split"
_WORD_BYTES = 8
_ASCEND_KERNEL = "mem_cache.pool_host.npu_host_memory:ascendc_io_enabled"
"""From 1.0 on, it says whether a kernel makes Ascend's transfers, and not the host."""


def io_backend(sglang: Installation, config: HostConfig) -> str:
    """The I/O backend that a server has with this layout."""
    if sglang.device.type == "npu":
        return "kernel_ascend"
    return "direct" if config.layout == "page_first_direct" else "kernel"


def transfer_obstacle(sglang: Installation, config: HostConfig) -> str | None:
    """Why SGLang's own host pool cannot copy to and from this device, if so."""
    if sglang.device.type == "npu":
        layout = "page_first_direct" if isinstance(config, HostMhaConfig) else _SPLIT
        if config.layout != layout:
            return f"on Ascend, SGLang transfers this pool in the layout {layout} only"
        return "on Ascend, SGLang transfers no pool whose K and V differ in width" if _has_own_v_width(config) else None
    if not _has_transfers(sglang):
        return f"SGLang has no transfer kernels for {sglang.device.type}"
    if io_backend(sglang, config) == "kernel" and any(size % _WORD_BYTES for size in _item_bytes(config)):
        return f"SGLang's transfer kernels need items of a multiple of {_WORD_BYTES} bytes"
    return None


def flat_page_obstacle(config: HostConfig) -> str | None:
    """Why SGLang's own host pool cannot give or take a page as one tensor, if so."""
    if config.layout == _SPLIT or _has_own_v_width(config):
        return "SGLang has no flat pages for a host pool with two buffers"
    return None


def _has_transfers(sglang: Installation) -> bool:
    """Except on Ascend, the pools' module imports its kernels under one name on each device that has them."""
    kernel = "mem_cache.pool_host.mla:transfer_kv_per_layer_mla"
    return sglang.device.type == "npu" or (sglang.device.type != "cpu" and sglang.has(kernel))


def _has_own_v_width(config: HostConfig) -> bool:
    return isinstance(config, HostMhaConfig) and config.v_head_dim not in (None, config.head_dim)


def _item_bytes(config: HostConfig) -> list[int]:
    """The size of the pieces that a kernel copies, for each buffer."""
    itemsize: int = getattr(torch, config.dtype).itemsize
    if isinstance(config, HostMlaConfig):
        return [(config.kv_lora_rank + config.qk_rope_head_dim) * itemsize]
    heads = 1 if config.layout == "page_head" else config.head_num
    return [heads * width * itemsize for width in (config.head_dim, config.v_head_dim or config.head_dim)]


class HostPool(Wrapper):
    def __init__(self, sglang: Installation, pool: Any, config: HostConfig) -> None:
        super().__init__(pool)
        self._io_backend = io_backend(sglang, config)
        by_ascend_kernel = sglang.device.type == "npu" and sglang.has(_ASCEND_KERNEL) and sglang.find(_ASCEND_KERNEL)()
        self._device_reads_slots = self._io_backend == "kernel" or by_ascend_kernel
        self._loads_all_layers = sglang.device.type == "npu" and sglang.version.major < 1 and is_sglangs(pool, LOAD)

    def backup_from_device_all_layer(self, device_pool: Any, host: Tensor, device: Tensor, _: str) -> None:
        staged = self.layout == "page_first" and getattr(self.wrapped, "can_use_write_back_jit", False)
        slots = self._slots(BACKUP, host, device, staged)
        self.wrapped.backup_from_device_all_layer(real(device_pool), *slots, self._io_backend)

    def load_to_device_per_layer(self, device_pool: Any, host: Tensor, device: Tensor, layer_id: int, _: str) -> None:
        pool, slots = real(device_pool), self._slots(LOAD, host, device, staged=False)
        if not self._loads_all_layers:
            self.wrapped.load_to_device_per_layer(pool, *slots, layer_id, self._io_backend)
            return
        # A server asks for every layer in turn, and this release copies them all at layer 0. So the adapter
        # asks for every layer too, and then puts back what these slots held in the other layers.
        others = [
            buffer[layer].view(torch.uint8).flatten(0, 1)
            for buffer in (pool.k_buffer, pool.v_buffer)
            for layer in range(self.layer_num)
            if layer != layer_id
        ]
        before = [rows[device] for rows in others]
        for layer in range(self.layer_num):
            self.wrapped.load_to_device_per_layer(pool, *slots, layer, self._io_backend)
        for rows, held in zip(others, before, strict=True):
            rows[device] = held

    def _slots(self, method: str, host: Tensor, device: Tensor, staged: bool) -> tuple[Tensor, Tensor]:
        """The two index tensors as the controller passes them: int64, and each where its copy reads it."""
        by_kernel = self._io_backend == "kernel"
        if is_sglangs(self.wrapped, method):
            if by_kernel and not len(host):
                raise UnsupportedError("SGLang's transfer kernels take no empty batch, and its controller sends none")
            if (staged or not by_kernel) and not all(map(self._is_whole_pages, (host, device))):
                raise UnsupportedError("SGLang makes this transfer by whole pages only")
        host, device = host.long().contiguous(), device.long().contiguous()
        if self._device_reads_slots:
            return host.cpu() if staged else host, device
        return host.cpu(), device.cpu()

    def _is_whole_pages(self, slots: Tensor) -> bool:
        pages = slots.cpu()[:: self.page_size, None] // self.page_size
        return bool((pages * self.page_size + torch.arange(self.page_size)).flatten().tolist() == slots.tolist())


def _packed_width(config: HostConfig, device_pool: Any) -> dict[str, int]:
    """A packed DSA row is wider than its latent part and its rope part, so a server tells the host pool its width."""
    if isinstance(config, HostMhaConfig) or getattr(device_pool, "qk_rope_head_dim", None) in (
        None,
        config.qk_rope_head_dim,
    ):
        return {}
    return {"override_kv_cache_dim": config.kv_lora_rank + config.qk_rope_head_dim}


def host_pool(
    sglang: Installation, cls: Any, config: HostConfig, create: Callable[..., Any], device_pool: Any = None
) -> HostPool:
    if config.layout == _SPLIT and sglang.device.type != "npu":
        raise UnsupportedError("SGLang has the split layout for Ascend's pool only")
    is_stock = cls in (sglang.find(_MHA), sglang.find(_MLA))
    if is_stock and _has_own_v_width(config):
        if config.layout not in ("page_first", "page_first_direct"):
            raise UnsupportedError(f"SGLang has no layout {config.layout} for a K and V of different widths")
        cls = sglang.find("mem_cache.pool_host.mha:AsymmetricMHATokenToKVPoolHost")
    device_pool = device_pool or create(config.parts()[0])
    # SGLang counts its own `host_size` in gigabytes. It rounds the slots of a ratio up past the next page.
    ratio = config.host_to_device_ratio if config.host_size is None else (config.host_size - 0.5) / config.size
    takes_infos = hasattr(device_pool, "_mha_buffer_info") or hasattr(device_pool, "_mla_buffer_info")
    by_page = not takes_infos and config.layout not in ("layer_first", "page_first")
    if is_stock and by_page and int(config.size * ratio) // config.page_size + 1 < config.layer_num:
        raise UnsupportedError(f"in the layout {config.layout}, SGLang needs at least as many host pages as layers")
    rows = device_pool
    if takes_infos:
        rows = device_pool._mha_buffer_info() if isinstance(config, HostMhaConfig) else device_pool._mla_buffer_info()
    facts = accepted(
        cls,
        device_capacity_tokens=config.size,
        start_layer=device_pool.start_layer,
        end_layer=device_pool.end_layer,
        target_layer_num=config.layer_num,
        **_packed_width(config, device_pool),
    )
    # On a device that it has no transfers for, SGLang's own class would pin its memory through CUDA.
    pinned = _has_transfers(sglang) if is_stock else sglang.device.type != "cpu"
    try:
        pool = cls(rows, ratio, 0, config.page_size, config.layout, pin_memory=pinned, **facts)
    except (ValueError, AssertionError) as error:  # It keeps a reserve, and 0.5.14 needs more slots than the device.
        if "host memory" not in str(error):
            raise
        raise UnsupportedError(f"SGLang refuses this amount of host memory: {error}") from error
    for name in ("kv_buffer", "k_buffer", "v_buffer"):
        if isinstance(buffer := getattr(pool, name, None), Tensor):
            buffer.zero_()  # SGLang leaves pinned memory unset.
    pool.device_pool, free = device_pool, pool.free
    pool.free = lambda indices: free(indices.clone())  # It keeps the tensor, which SGLang's callers give up.
    refuse(pool, (BACKUP, LOAD), transfer_obstacle(sglang, config))
    refuse(pool, ("get_data_page", "set_from_flat_data_page"), flat_page_obstacle(config))
    if _has_own_v_width(config):
        refuse(pool, ["get_dummy_flat_data_page"], flat_page_obstacle(config))
    return HostPool(sglang, pool, config)


def _left_out(sglang: Installation) -> list[str]:
    """The transfer kernels need an accelerator."""
    return [BACKUP, LOAD] * (sglang.device.type == "cpu")


PARTS = {
    HostMhaConfig.component: Part(_MHA, host_pool, left_out=_left_out),
    HostMlaConfig.component: Part(_MLA, host_pool, left_out=_left_out),
}
