"""The rules of retraction to host pools, besides those of the lifecycle."""

from kvconform.contract.rules import Rule

HOLDS = Rule(
    "retraction.host-slots",
    "A backup holds whole host pages for the saved positions and for their last window, until it is restored or "
    "discarded. One that does not fit gives false and holds nothing.",
)
