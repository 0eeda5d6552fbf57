"""SGLang's tiered cache with sidecars. Its own assembler builds the host pools of the index keys and of the draft."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from kvconform.adapters.sglang.caches import TREE
from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, real
from kvconform.adapters.sglang.tiers import (
    ASSEMBLER,
    SCRIPTED,
    TieredCache,
    building_controller,
    check_surroundings,
    new_tree,
    scope_of,
    sides,
)
from kvconform.contract.caches.requests import Req
from kvconform.contract.tiers.group import KV
from kvconform.contract.tiers.sidecars import SidecarTieredConfig
from kvconform.engine.errors import UnsupportedError

_DRAFTS = f"{ASSEMBLER}:build_hicache_draft_sidecars"


class SidecarCache(TieredCache):
    host_pool_group: sides.Group

    def _retraction_call(self, *names: str) -> Any:
        """1.0 has new names for these calls."""
        if found := [getattr(self.wrapped, name) for name in names if hasattr(self.wrapped, name)]:
            return found[0]
        raise UnsupportedError(f"this SGLang's tree has no {names[0]}")

    def retraction_backup(self, req: Req) -> Any:
        if not self._retraction_call("supports_retraction_backup")():
            raise UnsupportedError("SGLang does not retract requests to the host with this KV pool")
        if getattr(self._controller, "write_fence_stream", True) is None:  # The scheduler gives it the model's stream.
            self._controller.write_fence_stream = torch.get_device_module(self._controller.device).current_stream()
        return self._retraction_call("retraction_backup", "backup_kv_cache")(_request(req))

    def retraction_restore(self, req: Req, backup: Any) -> None:
        self._retraction_call("retraction_restore", "restore_kv_cache")(request := _request(req), backup)
        if hasattr(
            self.wrapped, "finish_restore_kv_cache"
        ):  # From 1.0 on, the scheduler frees the backup in this call.
            self.wrapped.finish_restore_kv_cache(request)


def _request(req: Req) -> Any:
    return SimpleNamespace(rid="retracted", seqlen=len(req.origin_input_ids) + len(req.output_ids), kv=req.kv)


def with_sidecars(
    sglang: Installation, cls: Any, config: SidecarTieredConfig, create: Callable[..., Any], **surroundings: Any
) -> SidecarCache:
    check_surroundings(config, surroundings)
    entries = config.pool_entries()
    io = sides.choose_io(sglang, entries, config.layout)
    if [spec.name for spec in config.sidecars] not in ([], ["draft"]):
        raise UnsupportedError("beside the KV and its index keys, SGLang builds sidecars for one pool, named draft")
    if any(spec.layer_num > config.layer_num or spec.kind not in ("mha", "mla", "dsa") for spec in config.sidecars):
        raise UnsupportedError("SGLang's draft pool is MHA, MLA or DSA, and has no more layers than its target")
    devices = {name: create(device) for name, device in {each.device_name: each.device for each in entries}.items()}
    host_pool = sides.host_pool_of_rows(sglang, create, entries[0], devices[KV])
    storage = None
    if config.storage:
        storage = sides.SideStorage(sglang, surroundings["store"], scope_of(config, surroundings), entries)
    allocator = create(config.allocator(), kvcache=devices[KV])
    with sides.plain_host_memory(sglang):
        tree = new_tree(sglang, cls, config, allocator, host_pool, storage, io)
        with building_controller(sglang, storage):
            for draft in (real(devices[spec.name]) for spec in config.sidecars):
                for spec, entry in zip(
                    *sglang.find(_DRAFTS)(draft_device_pools=(draft,), tree_cache=tree), strict=True
                ):
                    tree.register_sidecar_pool(spec, entry)
    if any(config.skip_topk_layers) and tree.host_pool_group.get_pool("indexer").layer_num == config.layer_num:
        raise UnsupportedError("this SGLang's host pool of index keys has every layer, even one without index keys")
    tree.req_to_token_pool = surroundings.get("req_to_token_pool")
    cache = SidecarCache(sglang, tree, host_pool, surroundings["ranks"], surroundings["clock"])
    cache.host_pool_group = sides.Group(sglang, tree.host_pool_group, devices)
    return cache


def _obstacle(sglang: Installation) -> str | None:
    return sides.sides_obstacle(sglang) or (None if sglang.has(_DRAFTS) else f"there is no {_DRAFTS}")


PARTS = {
    SidecarTieredConfig.component: Part(
        TREE, with_sidecars, obstacle=_obstacle, left_out=lambda _: SCRIPTED, caveat=lambda _: sides.CAVEAT
    )
}
