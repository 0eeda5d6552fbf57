"""Faults in the depth of a Mamba state: against its rules, and the kinds that public reports describe."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import msgspec

from kvconform.faults.fault import Call, Fault, Hook, against, alone, first, gives, kind, near, then

_STACK = "lifecycle"


def _names_any_depth(call: Call) -> bool:
    return True


def _with_config(**changes: Callable[[Any], Any]) -> Hook:
    """The call reads other values from the cache's config."""

    def hook(call: Call) -> Any:
        config = call[-1].config
        changed = msgspec.structs.replace(config, **{name: change(config) for name, change in changes.items()})
        with mock.patch.object(call[-1], "config", changed):
            return call()

    return hook


def _tracks_on_the_interval(call: Call) -> Any:
    with mock.patch.object(call[2], "mamba_track_grid", call[2].config.mamba_track_interval):
        return call()


def _counts_from_the_start(call: Call) -> Any:
    tracked, page = call(), call[1].page_size
    for number, at in enumerate(tracked.batch_indices):
        req = call[0][at]
        req.kv.mamba_last_track_seqlen = tracked.seqlens[number] = min(
            tracked.seqlens[number] + len(req.prefix_indices) % page, req.fill_len
        )
    return tracked


def _keeps_its_place(call: Call, tracked: Any) -> None:
    for at in tracked.batch_indices:
        call[0][at].kv.mamba_next_track_idx = call[0][at].kv.mamba_last_track_idx


def _gives_the_other_place(call: Call) -> None:
    if (kv := call[0].kv).mamba_last_track_idx is not None:
        kv.mamba_last_track_idx = kv.mamba_next_track_idx


def _keeps_the_length(call: Call) -> Any:
    length, result = call[0].kv.mamba_last_track_seqlen, call()
    call[0].kv.mamba_last_track_seqlen = length
    return result


def _cuts_the_length_too(call: Call) -> None:
    kv, length = call[0].kv, call[1]
    if kv.mamba_last_track_seqlen is not None:
        kv.mamba_last_track_seqlen = min(kv.mamba_last_track_seqlen, length & -call.subject.tree_cache.page_size)


def _forgets_the_branch(call: Call, _: Any) -> None:
    call[0].branching_seqlen = None


def _keeps_both_slots(call: Call) -> None:
    if int(call[2]) != -1:
        call()


def _story(name: str, fault: Fault) -> Fault:
    return near(f"lifecycle/story/{name}", fault)


# fmt: off
FAULTS = [
    near("/states-", alone("states.depth", _STACK, "A key is cut to whole pages, and its state is not.",
        tree_cache___ends_a_key=_names_any_depth)),
    _story("a-tracked", against("states.track-extend", _STACK, "An extend tracks on a grid of twice the chunk.",
        track_extend=_with_config(mamba_chunk_size=lambda config: 2 * config.mamba_chunk_size))),
    _story("a-decode-tracks", against("states.track-decode", _STACK, "A decode never changes its tracking place.",
        track_decode=then(_keeps_its_place))),
    _story("a-lazy", against("states.lazy-slot", _STACK, "A lazy decode frees its old slot, and keeps it in its place.",
        tree_cache__req_to_token_pool__set_mamba_ping_pong_slot=_keeps_both_slots)),
    _story("a-tracked", against("states.donation", _STACK, "A finished request frees the slot that it has donated.",
        tree_cache__req_to_token_pool__free_mamba_cache=lambda call: call(call[0], None))),

    _story("each-chunk", kind("donated-state-still-tracked", _STACK,
        "A request keeps its tracked length after a donation, though its new slot is unwritten.",
        maybe_cache_unfinished_req=_keeps_the_length)),
    _story("a-state-between", kind("state-under-a-shorter-key", _STACK,
        "A state that is taken between two page edges is stored at the earlier edge.",
        tree_cache___ends_a_key=_names_any_depth)),
    _story("a-page-of-two", kind("extend-tracks-off-the-page", _STACK,
        "An extend tracks on the grid of chunks, which is finer than the tree's pages.",
        track_extend=_with_config(page_size=lambda _: 1))),
    _story("a-decode-tracks", kind("decode-tracks-off-the-page", _STACK,
        "A decode tracks on its interval, which is no multiple of the tree's page.",
        track_decode=_tracks_on_the_interval)),
    _story("a-chunk-may", kind("depth-counted-from-the-chunk", _STACK,
        "An extend that starts inside a page tracks a depth that lies inside one.",
        track_extend=_counts_from_the_start)),
    _story("a-verify", kind("verify-misses-the-grid", _STACK,
        "A verify step tracks a point of the grid only if it ends there.",
        track_decode=lambda call: call(call[0], [min(count, 1) for count in call[1]]))),
    _story("a-verify", kind("verify-saves-its-last-state", _STACK,
        "A verify step that passes a point of the grid saves the state at its own end.",
        track_decode=lambda call: (tracked := call())._replace(
            seqlens=[call[0][at].kv.kv_committed_len for at in tracked.batch_indices]))),
    _story("each-request", kind("tracked-for-another-request", _STACK,
        "The slots of a batch's tracked states are reversed.",
        track_extend=gives(lambda tracked: tracked._replace(slots=tracked.slots.flip(0))))),
    _story("a-tracked", kind("unwritten-slot-donated", _STACK,
        "A finished request donates the slot that is next to be written.",
        release_kv_cache=first(_gives_the_other_place))),
    _story("a-retracted", kind("tracked-length-outlives-retraction", _STACK,
        "A retracted request still has its tracked length, though it has new slots.",
        admit=_keeps_the_length)),
    _story("finish-latest", kind("state-past-a-stripped-key", _STACK,
        "A state that was tracked in stripped output is stored under the prompt.",
        tree_cache___finish_tracked=first(_cuts_the_length_too))),
    _story("snapshot-branch", kind("branch-not-tracked", _STACK, "An extend passes over its branching point.",
        admit=then(_forgets_the_branch))),
]
# fmt: on
