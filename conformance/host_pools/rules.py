"""The host pools' rules."""

from kvconform.contract.rules import Rule

ORDER = Rule(
    "host.order",
    "Host slots, from 0 on, are taken from the front of a queue and freed to its back. A refusal changes nothing.",
)
BACKUP = Rule(
    "host.backup", "A backup copies the bytes of every layer to where the layout has those host slots, and no others."
)
LOAD = Rule("host.load", "A load copies the bytes of one layer, counted from 0, to those device slots, and no others.")
PAGE = Rule("host.flat-page", "A flat page is that page's slice of each buffer, in the layout's own order.")
