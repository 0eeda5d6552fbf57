"""Builds a backend's allocator, request table, pool and tree where SGLang builds its own."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from kvconform.adapters.sglang.releases import nearest_profile
from kvconform.backends import NAMES, load_backend, registered
from kvconform.contract import (
    Backend,
    BackendUnavailableError,
    ChunkConfig,
    MhaConfig,
    MlaConfig,
    PagedConfig,
    RadixConfig,
    ReqToTokenConfig,
    TokenConfig,
)
from kvconform.contract.backend import name_of
from kvconform.contract.configs import Config
from kvconform.contract.profiles import RELEASES, with_profile
from kvconform.live import served, served_tree
from kvconform.live.hooks import RefusedError, around, check_arguments, find, release
from kvconform.live.plugin import SERVE

_POOLS = ("MHATokenToKVPool", "MLATokenToKVPool", "NPUMHATokenToKVPool")
_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "NPUPagedTokenToKVPoolAllocator")
_NEEDED = {
    *("alloc", "alloc_extend", "alloc_decode", "free", "free_segment", "free_segments", "write", "clear", "reset"),
    *("free_group_begin", "free_group_end", "set_kv_buffer", "match_prefix", "insert", "evict"),
    *("inc_lock_ref", "dec_lock_ref"),
}
"""The trace operations that any server makes."""


class Serving:
    """Each hook lets SGLang build its own object, takes the sizes from that, and gives the backend's in its place."""

    def __init__(self, name: str, is_watched: bool = False) -> None:
        self._is_watched = is_watched
        self._name = name.lower() if name.lower() in NAMES else name
        known = [each for each in (*NAMES, *registered()) if each != "sglang"]
        if self._name not in known and ":" not in name:
            raise ValueError(f"{name!r} is no backend to serve on; use {', '.join(known)} or module:attribute")
        self._device, self._classes = "", list[str]()

    def install(self) -> None:
        builder = find("mem_cache.kv_cache_configurator:KVCacheConfigurator")
        around(find("managers.scheduler:Scheduler"), "__init__", self._scheduler)
        around(builder, "_build_req_to_token_pool", self._table)
        around(builder, "_build_token_to_kv_pool", self._pool)
        around(builder, "_build_token_to_kv_pool_allocator", self._allocator)
        around(find("mem_cache.registry"), "default_radix_cache_factory", self._tree)

    @cached_property
    def _backend(self) -> Backend:
        """kvconform's own classes follow the server's release. A port's keep the profile that they have passed."""
        try:
            backend = load_backend(self._name, self._device)
        except BackendUnavailableError as error:
            raise self._refused(str(error)) from error
        if backend.device.type != self._device:
            raise self._refused(f"it runs on {backend.device}, and the server on {self._device}")
        if not backend.follows_later_options:
            return backend
        profile = nearest_profile(release()) if release().release >= (0, 1) else list(RELEASES)[-1]
        return replace(backend, profile=profile + "-ascend" * backend.profile.endswith("-ascend"))

    def _refused(self, reason: str) -> RefusedError:
        return RefusedError(f"kvconform: {SERVE}={self._name} cannot serve: {reason}")

    def _create(self, kind: type[Config], parts: dict[str, Any] | None = None, **fields: Any) -> Any:
        left_out = {call for component, call in self._backend.left_out if component == kind.component}
        if needed := sorted(left_out & _NEEDED):
            raise self._refused(f"it leaves out {', '.join(needed)} of {kind.component}")
        if kind is RadixConfig and not self._backend.namespaces:
            raise self._refused("its tree has no namespaces, so requests with different salts would share pages")
        try:
            made = self._backend.create(kind(**fields), **parts or {})
        except ValueError as error:
            raise self._refused(str(error)) from error
        self._classes.append(f"{kind.component} {name_of(type(made))}")
        return made

    def _expect(self, stock: Any, names: tuple[str, ...]) -> None:
        """A class from a platform's plug-in is accepted, as it stands for one of these."""
        cls = next(each for each in type(stock).__mro__ if each.__module__.startswith("sglang."))
        if cls.__name__ not in (*names, "BaseTokenToKVPoolAllocator"):
            raise self._refused(f"this server needs a {type(stock).__name__}, and only {' or '.join(names)} is served")

    def _scheduler(
        self, original: Callable[..., None], scheduler: Any, server_args: Any, *args: Any, **kw: Any
    ) -> None:
        check_arguments(SERVE, server_args)
        if (algorithm := server_args.speculative_algorithm) and algorithm.upper() != "NGRAM":
            raise self._refused(f"speculation with {algorithm} needs a second pool")
        original(scheduler, server_args, *args, **kw)
        parts = scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator, scheduler.tree_cache
        if stock := [type(part).__name__ for part in (*parts, parts[1].get_kvcache()) if not hasattr(part, "served")]:
            raise self._refused(f"SGLang has built its own {', '.join(stock)}")
        message = "kvconform: serving on the backend %s (%s, %s): %s"
        backend = self._backend
        logging.getLogger("kvconform").info(
            message, backend.name, backend.mode, backend.profile, ", ".join(self._classes)
        )

    def _table(self, original: Callable[..., Any], builder: Any, **kwargs: Any) -> Any:
        self._device = torch.device(builder.device).type
        if builder.model_config.is_multimodal:
            raise self._refused("the keys of a multimodal model are more than their tokens")
        stock = original(builder, **kwargs)
        self._expect(stock, ("ReqToTokenPool",))
        return served.Table(
            self._create(ReqToTokenConfig, size=stock.size, max_context_len=stock.req_to_token.shape[1]), stock
        )

    def _pool(self, original: Callable[..., Any], builder: Any, **kwargs: Any) -> Any:
        stock = original(builder, **kwargs)
        self._expect(stock, _POOLS)
        if getattr(stock, "is_quantized_kv_cache", False) or getattr(stock, "kv_cache_layout", "nhd") != "nhd":
            raise self._refused("the pool's layout is not rows of tokens")
        if stock.post_capture_active:
            raise self._refused("the pool would be sized after the capture of graphs")
        facts, layout = served.plain_attributes(stock), stock.get_key_buffer(stock.start_layer).shape[1:]
        del stock
        gc.collect()  # The device has no room for both pools.
        getattr(torch.get_device_module(self._device), "empty_cache", lambda: None)()
        is_mla = "kv_lora_rank" in facts
        shape = ("kv_lora_rank", "qk_rope_head_dim") if is_mla else ("head_num", "head_dim", "v_head_dim")
        fields = {name: facts[name] for name in ("page_size", "layer_num", "start_layer", *shape)}
        fields |= {"dtype": str(facts["dtype"]).removeprefix("torch."), "size": facts["size"] & -facts["page_size"]}
        pool = self._create(MlaConfig if is_mla else MhaConfig, **fields)
        if (given := pool.get_key_buffer(facts["start_layer"]).shape[1:]) != layout:
            raise self._refused(f"its keys are laid out as {[*given]}, and this server's attention reads {[*layout]}")
        return (served.MlaPool if is_mla else served.MhaPool)(pool, facts)

    def _allocator(self, original: Callable[..., Any], builder: Any, **kwargs: Any) -> Any:
        stock = original(builder, **kwargs)
        self._expect(stock, _ALLOCATORS)
        kind, pool = TokenConfig if stock.page_size == 1 else PagedConfig, {"kvcache": stock.get_kvcache().served}
        return served.Allocator(self._create(kind, pool, size=stock.size, page_size=stock.page_size), stock)

    def _tree(self, _: Callable[..., Any], context: Any) -> Any:
        params = context.params
        allocator, table = params.token_to_kv_pool_allocator, params.req_to_token_pool
        kind = ChunkConfig if params.disable else RadixConfig
        fields = {
            "size": allocator.size,
            "page_size": params.page_size,
            "eviction_policy": params.eviction_policy.lower(),
        }
        parts = {"token_to_kv_pool_allocator": allocator, "req_to_token_pool": table}
        if not self._is_watched:  # A watch must see each free. Otherwise the tree may use its allocator's shortcuts.
            parts = {name: part.served for name, part in parts.items()}
        tree = self._create(kind, parts, **fields)
        config = with_profile(kind(**fields), self._backend.profile)
        if served_tree.ASKS_FOR_PATHS and not params.disable and not hasattr(tree, "path_device_indices"):
            raise self._refused("this release of SGLang calls path_device_indices, which the tree lacks")
        return served_tree.Tree(tree, config, params)
