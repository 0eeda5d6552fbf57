"""The allocators' rules."""

from kvconform.contract.rules import Rule

ALLOC = Rule(
    "allocator.alloc", "`alloc` gives every slot of the next free pages in order, or None if too few are free."
)
EXTEND = Rule(
    "allocator.extend",
    "Request by request, an extend fills the row's last page, then takes the next free pages in order. "
    "The batch is all or nothing.",
)
DECODE = Rule(
    "allocator.decode",
    "A decode gives the slot after `last_loc`, or the next free page's first slot at a page edge. "
    "The batch is all or nothing.",
)
TAIL = Rule("allocator.tail", "A tail allocation extends the full row, and gives peers to its last slots only.")
FREE = Rule("allocator.free", "A free makes each page that it names available once: at once, or when its group ends.")
SEGMENTS = Rule("allocator.segments", "Segments free each page that they touch once, even if two of them share it.")
GROUP = Rule("allocator.group", "A group holds freed pages back, and makes them all available when it ends.")
MERGE = Rule("allocator.merge", "A merge changes the order of the free pages, and not their number.")
CLEAR = Rule("allocator.clear", "`clear` restores the initial state.")
SIZES = Rule("allocator.sizes", "The sizes that a scheduler budgets with are those of the config, and never change.")
MAPPING = Rule(
    "allocator.mapping", "The mapping gives each full slot's window slot, 0 for a slot with none, and -1 at key -1."
)

ONE_OWNER = Rule("allocator.one-owner", "A page that is handed out was free, lies in the pool, and is not page 0.")
CONSERVED = Rule("allocator.conserved", "Every page is available, or the caller's, or held by a group.")
CONTIGUOUS = Rule("allocator.contiguous", "A token's offset in its page is its position's, and a row fills each page.")
REFUSAL = Rule("allocator.refusal", "An allocation is refused only if it needs more pages than are available.")

# The HiSparse allocators
HISPARSE_MAPPING = Rule(
    "hisparse.mapping",
    "The mapping gives each compressed index its device slot, 0 if it has none, and -1 at key -1. "
    "A call changes only the entries that it names.",
)
HISPARSE_LOGICAL_ONLY = Rule(
    "hisparse.logical-only", "`alloc_logical_only` extends the logical side, and maps nothing."
)
HISPARSE_BUFFER = Rule(
    "hisparse.buffer",
    "A device buffer is `need_size` distinct slots: the row's own first, then the rest of their page, then new "
    "pages. Only pages that it does not use are freed.",
)
HISPARSE_NEWEST = Rule(
    "hisparse.newest", "At ratio 4, the newest token opens a buffer's last page if the row reaches that far."
)
HISPARSE_FREE_DEVICE = Rule(
    "hisparse.free-device", "A device free makes each device page that it names available at once."
)
HISPARSE_LAST_LOC = Rule(
    "hisparse.last-loc", "A row's last compressed index is that of its last whole group of tokens."
)
HISPARSE_CAPPED = Rule("hisparse.capped", "An available size counts no more tokens than the device pool has room for.")

# The unified allocator
UNIFIED_PLACEMENT = Rule(
    "unified.placement",
    "A side binds its holes first and then grows. Eager frees and flushes move the pages nearest the gap into holes.",
)
UNIFIED_FLUSH = Rule("unified.flush", "A flush packs each side, by at most 4096 moves, and returns their number.")
UNIFIED_TRANSFER = Rule("unified.transfer", "A transfer gives each kept page the window page of its incoming page.")
UNIFIED_TRANSLATE = Rule(
    "unified.translate", "A translation follows its side's page table, and gives 0 for an unbound page."
)
UNIFIED_BYTES = Rule("unified.bytes", "A move carries the page's bytes along. Nothing else changes the buffer.")
UNIFIED_BOUND = Rule(
    "unified.bound", "A page is bound on each side from its allocation until that side of it is freed."
)
UNIFIED_DISJOINT = Rule("unified.disjoint", "Bound pages lie in the buffer, past the padding page, and share no byte.")
UNIFIED_PACKED = Rule("unified.packed", "With eager compaction, neither side ever has a hole.")

MAMBA_RESERVE = Rule(
    "mamba.reserve",
    "A group takes its slots into a reserve, or none if there are too few. `alloc(1)` uses the reserve first, "
    "and the group's end frees the rest in order.",
)
