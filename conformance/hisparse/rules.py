"""HiSparse's own rules. Those of the plain allocators hold for each of its pools."""

from kvconform.contract.rules import Rule

MAPPING = Rule(
    "hisparse.mapping",
    "The mapping gives each compressed index its device slot, 0 if it has none, and -1 at key -1. "
    "A call changes only the entries that it names.",
)
LOGICAL_ONLY = Rule("hisparse.logical-only", "`alloc_logical_only` extends the logical side, and maps nothing.")
BUFFER = Rule(
    "hisparse.buffer",
    "A device buffer is `need_size` distinct slots: the row's own first, then the rest of their page, then new "
    "pages. Only pages that it does not use are freed.",
)
NEWEST = Rule("hisparse.newest", "At ratio 4, the newest token opens a buffer's last page if the row reaches that far.")
FREE_DEVICE = Rule("hisparse.free-device", "A device free makes each device page that it names available at once.")
LAST_LOC = Rule("hisparse.last-loc", "A row's last compressed index is that of its last whole group of tokens.")
CAPPED = Rule("hisparse.capped", "An available size counts no more tokens than the device pool has room for.")
