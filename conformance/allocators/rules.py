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
