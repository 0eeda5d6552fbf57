"""Faults against the rules of the hierarchical cache and its stores."""

import shutil
import threading
from pathlib import Path
from typing import Any

from kvconform.faults.fault import Call, against, alone, first, near, skipped, then

_TIERED, _FILES = "cache.tiered", "storage.files"


def _evicts_locked_copies(call: Call) -> None:
    for node in call.subject.nodes():
        if node.on_device and node.host_locks and node.host_pages is not None:
            call.subject._free_host(node)


def _agrees_with_nobody(_: Call, cache: Any) -> None:
    cache._ranks.minimum = dict


def _in_the_main_thread_only(call: Call) -> Any:
    return call() if threading.current_thread() is threading.main_thread() else None


def _lookup_counts_past_a_gap(call: Call) -> int:
    return sum(call(call[0], [key]) for key in call[1])


def _torn_in_other_threads(call: Call) -> Any:
    return call() if threading.current_thread() is threading.main_thread() else [page[:-1] for page in call()]


def _reads_with_no_check(call: Call) -> bytes | None:
    path = Path(call.subject._file(*call.args))
    return path.read_bytes()[len(b"kvconform-page/1\n") + 32 :] if path.exists() else None


def _writes_in_place(call: Call) -> Any:
    for key in call[1][:1]:
        path = Path(call.subject._file(call[0], key))
        if len(key) == 64 and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    return call()


# fmt: off
FAULTS = [
    against("tiers.write", _TIERED, "Only a second hit writes a node through.",
        new=then(lambda _, cache: setattr(cache, "_write_threshold", 2))),
    against("tiers.evict", _TIERED, "An eviction frees no device slot.", _free_node=skipped),
    against("tiers.evict-host", _TIERED, "A host eviction stops after one node.",
        evict_host=lambda call: call(min(call[0], 1))),
    against("tiers.load-back", _TIERED, "A load makes no room.",
        _make_device_room=lambda call: call[0] <= call.subject._room(0)),
    against("tiers.events", _TIERED, "A finished write keeps its lock.",
        _written=lambda call: call(call[0], call[1], None)),
    against("tiers.prefetch", _TIERED, "A prefetch is not counted as occupying.",
        prefetch_from_storage=then(lambda call, _: setattr(call.subject, "prefetch_tokens_occupied", 0))),
    against("tiers.prefetch-end", _TIERED, "No prefetch is ever late.", _is_late=lambda _: False),
    against("tiers.background", _TIERED, "Waiting for the transfers does not wait.", wait_for_transfers=skipped),
    against("tiers.reset", _TIERED, "A reset keeps the host slots.", host_pool__clear=skipped),
    against("tiers.stored-pages", _TIERED, "Digests do not chain from the parent's.",
        _hash_after=lambda call: call(call.subject.root)),
    against("tiers.content", _TIERED, "A load copies layer 0 only.",
        host_pool__load_to_device_per_layer=lambda call: None if call[3] else call()),
    against("tiers.ranks-agree", _TIERED, "A rank takes its own value for the minimum.",
        _agree=lambda call: min(call.kwargs.values())),
    near("ranks/skipped", against("tiers.skipped-collective", _TIERED, "No collective is ever entered.",
        new=then(_agrees_with_nobody))),
    near("threads/", against("tiers.threads", _TIERED, "On real threads, a load copies nothing.",
        host_pool__load_to_device_per_layer=_in_the_main_thread_only)),
    alone("tiers.host-one-owner", _TIERED, "Host slots are never freed.", host_pool__free=lambda call: len(call[0])),
    alone("tiers.host-locked-stays", _TIERED, "A host eviction takes copies that a load is reading.",
        evict_host=first(_evicts_locked_copies)),
    alone("tiers.no-lock-at-rest", _TIERED, "A host lock is never dropped.",
        _count_host_lock=lambda call: call(call[0], call[1], max(call[2], 0))),

    against("retraction.host-slots", "lifecycle.host_pool", "A backup's host slots are never freed.",
        tree_cache__retraction_discard=skipped),

    against("store.leading-pages", "storage.store", "A lookup counts past a gap.",
        batch_exists=_lookup_counts_past_a_gap),
    against("store.write", _FILES, "A write counts pages that did not fit.",
        batch_set=lambda call: max(call(), len(call[1]))),
    against("store.keys", "storage.store", "Removing does nothing.", remove=skipped),
    against("store.threads", "storage.store", "Another thread reads a torn page.", batch_get=_torn_in_other_threads),
    against("store.durable", _FILES, "Opening a store empties it.",
        new=then(lambda _, store: shutil.rmtree(store._root, ignore_errors=True))),
    against("store.damage-is-a-miss", _FILES, "A page's checksum is not checked.", _read=_reads_with_no_check),
    near("killed", against("store.atomic", _FILES, "A page's file exists before it is written.",
        batch_set=_writes_in_place)),
]
# fmt: on
