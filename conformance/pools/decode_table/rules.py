"""The rule of the decode server's request table. Its other rules are the plain table's."""

from kvconform.contract.rules import Rule

EXTRA_ROWS = Rule(
    "table.extra-rows",
    "A decode server's table has `pre_alloc_size` rows more than its `size`, also after a `clear`. It takes rows from "
    "the front of its free list.",
)
