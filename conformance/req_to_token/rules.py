"""The request table's rules."""

from kvconform.contract.rules import Rule

ALLOC = Rule(
    "table.alloc",
    "New requests get the last rows of the free list, in list order, and each row's generation grows by 1. "
    "A refusal changes nothing.",
)
FREE = Rule("table.free", "Freed rows join the end of the free list.")
CLEAR = Rule("table.clear", "`clear` resets the free list and, unless `generation_rule` keeps them, the generations.")
CELLS = Rule("table.cells", "A write sets the cells that it names. Nothing else changes any cell.")
LAST_LOC = Rule("table.last-loc", "`get_last_loc` gives the cell before each prefix length, or -1 for length 0.")
ONE_OWNER = Rule("table.one-owner", "Each row from 1 to `size` is either free or handed out, and only once.")
