"""The rules on the depth of a Mamba state, which is the number of tokens that it has seen."""

from typing import Any

from kvconform.contract.rules import Rule

DEPTH = Rule("states.depth", "A cached or tracked state is that of exactly the tokens of its key or its length.")
TRACK_EXTEND = Rule(
    "states.track-extend",
    "An extend tracks the last depth that is whole chunks after its start and ends a page, or its branching point.",
)
TRACK_DECODE = Rule(
    "states.track-decode", "A decode or a verify step tracks the last point of the grid that its new tokens reach."
)
LAZY_SLOT = Rule(
    "states.lazy-slot", "With lazy tracking, a decode that tracks takes a new slot and then frees the old one."
)
DONATION = Rule(
    "states.donation", "The tree gets the slot of the latest tracked state, once, and the key ends at its depth."
)


def blamed(config: Any, operation: str, observation: str) -> Rule | None:
    """Gives the rule that a difference in this observation breaks, if it is one of these."""
    if observation == "depths_of_wrong_states":
        return DEPTH
    if config.mamba_track_interval is None:
        return None
    if observation == "tracking" and operation in ("decode", "spec_decode"):
        return TRACK_DECODE
    if observation == "tracking_slots" and operation in ("decode", "spec_decode"):
        return LAZY_SLOT
    if observation == "tracking" and operation == "extend":
        return TRACK_EXTEND
    is_shared = operation in ("cache_unfinished_req", "release_kv_cache")
    return DONATION if is_shared and observation.startswith(("tracking", "mamba_")) else None
