"""A HiSparse allocator together with the backend's own pool, which must translate by the allocator's mappings."""

from dataclasses import replace
from typing import Any

import msgspec
import torch

from kvconform.conformance.allocators.hisparse.rules import JOINED
from kvconform.conformance.pools.packed import components as pools
from kvconform.contract import Backend, IllegalCallError
from kvconform.contract.allocators.hisparse import HiSparseConfig
from kvconform.contract.pools.dsa import HiSparseDsaConfig
from kvconform.contract.pools.dsv4 import Dsv4Config
from kvconform.engine.component import State
from kvconform.engine.errors import BrokenRuleError, Difference, UnsupportedError
from kvconform.engine.values import Mapping, difference, within

_TO_DEVICE, _TO_WINDOW = "translate_loc_to_hisparse_device", "translate_loc_from_full_to_swa"
SEEN_BY_THE_POOL = {"pool_hisparse_mapping": "hisparse_mapping", "pool_swa_mapping": "swa_mapping"}
"""For each observation through the pool, the allocator's own observation that it must equal."""


def with_pool(config: Any) -> Any:
    """Gives an allocator's config with the smallest pool that fits it."""
    pool: HiSparseDsaConfig | Dsv4Config
    if isinstance(config, HiSparseConfig):
        sizes = {name: getattr(config, name) for name in ("size", "page_size", "host_to_device_ratio")}
        pool = HiSparseDsaConfig(**sizes, dtype="bfloat16", layer_num=1, kv_lora_rank=8, qk_rope_head_dim=8)
    else:
        pool = Dsv4Config(
            compression_ratios=(4,),
            enable_hisparse=True,
            page_size=config.page_size,
            swa_page_size=config.page_size,
            swa_size=config.size_swa,
            c4_size=config.size_hisparse,
            c128_size=config.size // 128,
            c4_state_pool_size=8,
            c128_state_pool_size=128,
        )
    return msgspec.structs.replace(config, kv_pool=pool)


def check_size(config: Any) -> None:
    if config.kv_pool:
        (pools.HISPARSE_DSA if isinstance(config, HiSparseConfig) else pools.DSV4).check_size(config.kv_pool)


def build(backend: Backend, config: Any) -> Any:
    """A backend that has no such pool, or whose allocator takes none, does not support the case."""
    if reason := backend.unsupported(config.kv_pool):
        raise UnsupportedError(reason)
    for part in (config.kv_pool, *config.kv_pool.parts()):
        if lacking := [name for name in (_TO_DEVICE, _TO_WINDOW) if (part.component, name) in backend.left_out]:
            raise UnsupportedError(f"backend {backend.name} leaves out {lacking[0]} of {part.component}")
    pool = backend.create(config.kv_pool)
    try:
        allocator = backend.create(config, kvcache=pool)
    except TypeError as error:
        if "unexpected keyword argument 'kvcache'" not in str(error):
            raise
        raise UnsupportedError(f"the class for {config.component} takes no kvcache") from error
    if not hasattr(allocator, "get_kvcache") or allocator.get_kvcache() is None:
        raise UnsupportedError(f"the class for {config.component} does not give its pool through get_kvcache")
    return allocator


def observe(allocator: Any, config: Any, device: torch.device) -> State:
    """Has the pool translate every key of each mapping, and then -1."""
    pool = allocator.get_kvcache()
    device_pool = getattr(pool, "c4_kv_pool", pool)
    lookups = [(device_pool, _TO_DEVICE, allocator.full_to_hisparse_device_index_mapping)]
    if not isinstance(config, HiSparseConfig):
        lookups.append((pool, _TO_WINDOW, allocator.full_to_swa_index_mapping))
    state = {}
    for name, (owner, method, mapping) in zip(SEEN_BY_THE_POOL, lookups, strict=False):
        keys = torch.tensor([*range(len(mapping) - 1), -1], device=device)
        try:
            state[name] = Mapping(getattr(owner, method)(keys).to("cpu", torch.int64), "key {}".format)
        except (IllegalCallError, AssertionError, AttributeError, IndexError, TypeError) as error:
            seen = f"{type(error).__name__}: {error}"
            raise BrokenRuleError(JOINED, Difference(f"the pool's {method}", "a translation", seen)) from error
    return state


def check(state: State) -> None:
    for name, own in SEEN_BY_THE_POOL.items():
        if name in state and (found := difference(replace(state[name], tensor=state[own].tensor.long()), state[name])):
            raise BrokenRuleError(JOINED, within(name, found))
