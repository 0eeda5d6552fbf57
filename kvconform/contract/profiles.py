"""Where SGLang's releases differ, the rule is an *option*: a config field. A profile gives each its value.

A profile is the name of a release, which may be followed by other values: `sglang-0.5.23,split_rule=newest`.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import TypeVar

import msgspec

from kvconform.contract.configs import Config

C = TypeVar("C", bound=Config)

DEFAULT_PROFILE = "sglang-0.5.19"
_FIRST_OPTIONS = {
    "merge_rule": "tokens",
    "free_rule": "anywhere",
    "generation_rule": "reset",
    "c128_slot_rule": "request_row",
    "write_pad_rule": "ring",
    "spare_page_rule": "own_page",
    "dead_side_rule": "joined",
    "selective_rule": "two_hits",
    "store_rule": "after_write",
    "prefetch_rule": "lookup_first",
    "timeout_rule": "scaled",
    "stop_rule": "any_rank",
}
LATER_OPTIONS = {
    "peer_rule": "held",
    "row_rule": "back",
    "track_rule": "by_request",
    "node_free_rule": "sorted",
    "split_rule": "newest",
    "lock_rule": "holders",
    "hit_rule": "unchunked",
    "evict_rule": "shortfall",
    "budget_rule": "per_request",
    "state_rule": "every_chunk",
    "checkpoint_rule": "two_calls",
    "prompt_rule": "whole",
    "duplicate_rule": "segment",
    "branch_rule": "ignored",
    "slide_rule": "always",
    "chain_rule": "tokens",
    "host_lock_rule": "lower_half",
    "refill_rule": "drop",
    "write_rule": "by_node",
    "snapshot_rule": "branch",
    "lazy_rule": "in_place",
    "finish_rule": "latest",
}
"""A port gets these options from its profile alone, whatever `follows_options` says. Each has its default here."""

_OLDER = {
    "0.5.18": {},
    "0.5.17": {"peer_rule": "at_once", "row_rule": "front"},
    "0.5.16": {"duplicate_rule": "sorted"},
    "0.5.15": {},
    "0.5.14": {"c128_slot_rule": "tables", "write_pad_rule": "four_on_device"},
}
"""How each release differs from the one after it, back from the default."""
_NEWER = {
    "0.5.20": {
        "free_rule": "page_start",
        "dead_side_rule": "segments",
        "node_free_rule": "row_order",
        "split_rule": "in_place",
        "lock_rule": "span",
        "prompt_rule": "split",
        "branch_rule": "cut",
        "chain_rule": "namespace",
    },
    "0.5.21": {"slide_rule": "when_due", "spare_page_rule": "model_page_for_keys", "write_rule": "one_entry"},
    "0.5.22": {
        "hit_rule": "once",
        "checkpoint_rule": "checkpoint",
        "budget_rule": "exact",
        "host_lock_rule": "both_halves",
        "refill_rule": "refill",
        "generation_rule": "kept",
        "spare_page_rule": "model_page",
        "finish_rule": "previous",
    },
    "0.5.23": {"slide_rule": "whole_pages"},
    "1.0.1": {
        "track_rule": "one_call",
        "evict_rule": "demand",
        "state_rule": "one_per_path",
        "branch_rule": "cut_then_rest",
        "snapshot_rule": "prompt_end",
        "lazy_rule": "evict",
        "finish_rule": "previous_or_prefix",
    },
}
"""How each release differs from the one before it."""
_OLDEST = {
    "merge_rule": "tokens_per_request",
    "selective_rule": "three_hits",
    "store_rule": "later_hit",
    "prefetch_rule": "slots_first",
    "timeout_rule": "flat",
    "stop_rule": "all_ranks",
}
"""The profile of 0.5.0rc1 has these differences from the default, and no others."""
ASCEND = {"merge_rule": "exact"}
"""What the suffix `-ascend` changes."""


def _in_turn(changes: Mapping[str, Mapping[str, str]]) -> dict[str, dict[str, str]]:
    options, profiles = _FIRST_OPTIONS | LATER_OPTIONS, {}
    for release, changed in changes.items():
        profiles[f"sglang-{release}"] = options = {**options, **changed}
    return profiles


RELEASES = dict(reversed(_in_turn(_OLDER).items())) | _in_turn({"0.5.19": {}, **_NEWER})
"""The profile of each release that the adapter knows, the oldest first."""
PROFILES = _in_turn({"0.5.0rc1": _OLDEST}) | RELEASES
PROFILES |= {f"{name}-ascend": options | ASCEND for name, options in RELEASES.items()}
VALUES = {
    name: tuple(dict.fromkeys([default, *(options[name] for options in PROFILES.values())]))
    for name, default in PROFILES[DEFAULT_PROFILE].items()
}
"""The values of each option, the default first."""


@lru_cache(maxsize=256)
def options_of(profile: str) -> Mapping[str, str]:
    """Gives each option's value under a profile. Raises ValueError if the profile names something unknown."""
    release, *changes = (part.strip() for part in profile.split(","))
    if release not in PROFILES:
        known = ", ".join(name for name in PROFILES if not name.endswith("-ascend"))
        raise ValueError(f"unknown profile {release!r}; there are {known}, and from 0.5.14 on each with -ascend")
    options = dict(PROFILES[release])
    for name, _, value in (change.partition("=") for change in changes):
        if name not in VALUES:
            raise ValueError(f"unknown option {name!r} in the profile; there are {', '.join(VALUES)}")
        if value not in VALUES[name]:
            raise ValueError(f"{name} must be one of {', '.join(VALUES[name])}, not {value!r}")
        options[name] = value
    return options


def with_options(profile: str, options: Mapping[str, str]) -> str:
    """Names the profile that has these values, and the others of `profile`."""
    release, wanted = profile.partition(",")[0], {**options_of(profile), **options}
    changes = sorted(wanted.items() - PROFILES[release].items())
    return ",".join([release, *(f"{name}={value}" for name, value in changes)])


def with_profile(config: C, profile: str) -> C:
    """Gives a copy of `config` in which each option that it leaves open has the profile's value."""
    chosen = {name: getattr(config, name) or options_of(profile)[name] for name in config.options()}
    return msgspec.structs.replace(config, **chosen)


def says_nothing(name: str, value: object, profile: str = DEFAULT_PROFILE) -> bool:
    """Says whether a config field can be left out of a trace or a message, as a later option at the profile's value."""
    return name in LATER_OPTIONS and value == options_of(profile)[name]
