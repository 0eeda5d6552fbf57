"""The rules of Mamba slots. Those of the token allocator and the request table hold too."""

from kvconform.contract.rules import Rule

RESERVE = Rule(
    "mamba.reserve",
    "A group takes its slots into a reserve, or none if there are too few. `alloc(1)` uses the reserve first, "
    "and the group's end frees the rest in order.",
)
ADMIT = Rule(
    "mamba.admit",
    "Each request gets what it lacks of a row, a state slot and tracking slots, and the maps record them. "
    "If anything runs short, nothing changes.",
)
RELEASE = Rule(
    "mamba.release", "A request's state slot is freed, then its tracking slots, less an unused or a kept place."
)
TRACKING = Rule("mamba.tracking", "A change of a tracking place shows in the request and in the map of its row.")
REQUEST = Rule("mamba.request", "A request names its row, its slots and its tracking places. A new slot is flagged.")
MAPS = Rule("mamba.maps", "The maps give each row the slots that its request had when they were last written.")
STATES = Rule("mamba.states", "A clear, a copy or a load sets its target states in every layer. Nothing else does.")
LAYER = Rule("mamba.layer", "A layer's states are given after one wait for that layer's transfer.")
