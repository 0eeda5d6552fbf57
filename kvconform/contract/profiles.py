"""Where SGLang's releases differ, the rule is an *option*: a config field. A profile gives each its value."""

from typing import TypeVar

import msgspec

from kvconform.contract.configs import Config

C = TypeVar("C", bound=Config)

DEFAULT_PROFILE = "sglang-0.5.19"
_DEFAULTS = {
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
_FIRST_TIERS = {
    "selective_rule": "three_hits",
    "store_rule": "later_hit",
    "prefetch_rule": "slots_first",
    "timeout_rule": "flat",
    "stop_rule": "all_ranks",
}
_VERSION_1 = _DEFAULTS | {
    "dead_side_rule": "segments",
    "free_rule": "page_start",
    "generation_rule": "kept",
    "spare_page_rule": "model_page",
}

PROFILES = {
    "sglang-0.5.0rc1": _DEFAULTS | _FIRST_TIERS | {"merge_rule": "tokens_per_request"},
    "sglang-0.5.14": _DEFAULTS | {"c128_slot_rule": "tables", "write_pad_rule": "four_on_device"},
    "sglang-0.5.19": _DEFAULTS,
    "sglang-0.5.19-ascend": _DEFAULTS | {"merge_rule": "exact"},
    "sglang-0.5.23": _DEFAULTS | {"dead_side_rule": "segments"},
    "sglang-1.0.1": _VERSION_1,
    "sglang-1.0.1-ascend": _VERSION_1 | {"merge_rule": "exact"},
}


def with_profile(config: C, profile: str) -> C:
    """Gives a copy of `config` in which each option that it leaves open has the profile's value."""
    chosen = {name: getattr(config, name) or PROFILES[profile][name] for name in config.options()}
    return msgspec.structs.replace(config, **chosen)
