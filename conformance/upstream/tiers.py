"""The known defects in how SGLang moves side pools between its tiers."""

from kvconform.conformance.tiers.controller.operations import digests
from kvconform.conformance.upstream.defect import Defect, Moment


def _pools_end_apart(at: Moment) -> bool:
    """Says whether some pool cannot serve the least of the lengths that each pool could serve by itself."""
    if not at.named("batch_exists"):
        return False
    keys, stored = digests(at.call.tokens, at.config), set(at.state["stored_keys"])
    lengths, *_ = served = [
        {
            pages
            for pages in range(len(keys) + 1)
            if all(f"{entry.name} {key[:8]}" in stored for key in keys[:pages][-(entry.trailing_pages or 0) :])
        }
        for entry in at.config.pool_entries()
    ]
    least = min(max(each & lengths) for each in served)
    return any(least not in each for each in served)


DEFECTS = [
    Defect(
        "hit-without-its-window-or-state",
        "The file backend takes the least of each pool's longest stored prefix. A window or a state may be missing at "
        "that length, so it reports a hit that cannot be read, and overlooks a shorter one that can.",
        ("0.5.19", "0.5.23"),
        ["tiers.controller"],
        ["sides.hit"],
        "one side pool cuts a lookup short, at a length for which another has no window or no state in the store",
        _pools_end_apart,
    ),
]
