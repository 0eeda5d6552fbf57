"""Faults in what lies beside the KV on its way through the tiers, and in a copy that fails."""

from collections.abc import Callable
from typing import Any

from kvconform.contract.tiers.group import KV, MAMBA, SWA
from kvconform.faults.fault import Call, Hook, against, alone, kind, near, then

_SIDECARS, _CONTROLLER = "cache.tiered_sidecars", "tiers.controller"
_BACKUP, _LOAD = "backup_from_device_all_layer", "load_to_device_per_layer"


def _in_pool(name: str, change: Callable[[Any], object]) -> Hook:
    """For `new`: it changes one host pool of the group, if the group has that."""
    return then(lambda _, built: name in built.host_pool_group.pools and change(built.host_pool_group.pools[name]))


def _never(name: str, method: str) -> Hook:
    return _in_pool(name, lambda pool: setattr(pool, method, lambda *_: None))


def _with_entries(keep: Callable[[Any], object]) -> Hook:
    """The call sees only some of the group's pools."""

    def hook(call: Call) -> Any:
        group = call.subject.host_pool_group
        entries, trailing = group.entries, group._trailing
        group.entries, group._trailing = ([*filter(keep, each)] for each in (entries, trailing))
        try:
            return call()
        finally:
            group.entries, group._trailing = entries, trailing

    return hook


def _is_kv(entry: Any) -> bool:
    return bool(entry.name == KV)


def _counts_only_the_kv(call: Call) -> Any:
    call()
    return _with_entries(_is_kv)(call)


def _least_of_each_pools_longest(call: Call) -> Any:
    names = [entry.name for entry in call.subject.host_pool_group.entries]
    return min(_with_entries(lambda entry: entry.name in (KV, name))(call) for name in names)  # noqa: B023


def _keeps_the_kvs_slots(owners: Callable[[Any], Any]) -> Hook:
    return then(
        lambda call, moved: moved is None and KV in call[0] and owners(call.subject)[KV].alloc(len(call[0][KV]))
    )


def _under_the_first_keys(call: Call) -> Any:
    group, (store, scope, keys, firsts) = call.subject.host_pool_group, call.args
    for entry in group.entries:
        pages = firsts.get(entry.indices_from_pool, ())
        group._write(group.pools[entry.name], store, entry.scope(scope), keys[: len(pages)], pages)


def _without_scales(pool: Any) -> None:
    """The last 4 of each token's 132 bytes are its scale."""
    pool._all_links = [
        link._make(side[..., : side.shape[-1] // 132 * 128] for side in link) for link in pool._all_links
    ]


def _only_the_first_buffers(count: int) -> Callable[[Any], None]:
    return lambda pool: setattr(pool, "_layer_links", [links[:count] for links in pool._layer_links])


def _pages_are_slots(pool: Any) -> None:
    pool._pages = lambda slots: slots[:: pool.page_size] % pool.page_num


def _loses_its_counter(_: Call, cache: Any) -> None:
    for name, pool in cache.host_pool_group.device_pools.items():
        if name != KV:
            pool.register_layer_transfer_counter(None)


def _restores_no_state(_: Call, stack: Any) -> None:
    if hasattr(stack.tree_cache, "mamba_host_pool"):
        setattr(stack.tree_cache.mamba_host_pool, _LOAD, lambda *_: None)


# fmt: off
FAULTS = [
    near("fails", against("tiers.failed-copy", "cache.tiered", "A load is judged by its last layer alone.",
        _loaded=lambda call: call(*call.args[:4], []))),
    alone("sides.travel", _CONTROLLER, "A load leaves the state on the host.", new=_never(MAMBA, _LOAD)),
    alone("sides.stored", _CONTROLLER, "A window and a state are stored under the first keys, not the last.",
        host_pool_group__write_storage=_under_the_first_keys),
    alone("sides.hit", _CONTROLLER, "A lookup asks only for the KV.",
        host_pool_group__batch_exists=_with_entries(_is_kv)),
    near("no-room", alone("sides.all-or-nothing", _CONTROLLER, "A refused write keeps the KV's host slots.",
        write=_keeps_the_kvs_slots(lambda controller: controller.host_pool_group.pools))),

    near("dsa", kind("index-keys-stay-behind", _SIDECARS, "A backup leaves the index keys on the device.",
        new=_never("indexer", _BACKUP))),
    near("dsa", kind("index-scales-stay-behind", _SIDECARS, "A backup takes the index keys without their scales.",
        new=_in_pool("indexer", _without_scales))),
    near("dsa", kind("index-pages-taken-for-slots", _SIDECARS, "Index pages are addressed by the numbers of slots.",
        new=_in_pool("indexer", _pages_are_slots))),
    near("skipping", kind("index-layers-miscounted", _SIDECARS,
        "A load takes the number of layers with index keys for the last layer that has some.",
        new=_in_pool("indexer", lambda pool: setattr(pool, "layer_num", sum(map(bool, pool._layer_links)))))),
    near("mxfp8", kind("block-scales-stay-behind", _SIDECARS, "A load restores a scaled pool's values alone.",
        new=_never("scales", _LOAD))),
    kind("draft-not-loaded", _SIDECARS, "A load restores the target's rows, and not the draft's.",
        new=_never("draft", _LOAD)),
    near("dsa-with-draft", kind("draft-index-keys-not-read", _SIDECARS,
        "A prefetch reads the draft's rows, and not its index keys.",
        host_pool_group__read_storage=_with_entries(lambda entry: entry.name != "draft_indexer"))),
    near("getter", kind("draft-read-before-its-load", _SIDECARS, "The draft's getters do not wait for a load.",
        new=then(_loses_its_counter))),
    near("missing", kind("hit-without-its-sidecar", _SIDECARS, "A lookup counts pages that have no sidecar.",
        host_pool_group__batch_exists=_with_entries(_is_kv))),
    near("lost", kind("prefetch-outruns-its-sidecar", _SIDECARS,
        "A prefetch commits all the KV that it read, though a sidecar's page was lost after the lookup.",
        host_pool_group__read_storage=_counts_only_the_kv)),
    near("retracted", kind("retraction-omits-sidecars", _SIDECARS, "A retraction saves the KV alone.",
        retraction_backup=_with_entries(_is_kv))),
    near("state", kind("retraction-omits-state", "lifecycle.host_pool", "A restore leaves the state on the host.",
        new=then(_restores_no_state))),
    kind("convolution-stays-behind", _CONTROLLER, "A load restores the temporal state and the first convolution only.",
        new=_in_pool(MAMBA, _only_the_first_buffers(2))),
    kind("window-sidecar-stays-behind", _CONTROLLER, "A write leaves the draft's window on the device.",
        new=_never("draft_swa", _BACKUP)),
    near("one-length", kind("hit-between-two-pools-ends", _CONTROLLER,
        "A lookup gives the least of each pool's longest prefix, at which another pool may have nothing.",
        host_pool_group__batch_exists=_least_of_each_pools_longest)),
    near("lost", kind("read-kept-without-its-state", _CONTROLLER, "A read counts, though its state was not read.",
        host_pool_group__read_storage=_counts_only_the_kv)),
    near("no-room", kind("refused-load-keeps-the-kv", _CONTROLLER,
        "A load for which a side pool has no room keeps the KV's device slots.",
        load=_keeps_the_kvs_slots(lambda controller: controller.allocators))),
    near("shorter", kind("short-window-is-a-miss", _CONTROLLER, "A prefix shorter than a window is never a hit.",
        batch_exists=lambda call: 0 if SWA in call.subject.allocators and call() < 2 else call())),
]
# fmt: on
