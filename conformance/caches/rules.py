"""The rules of the prefix caches and the page hash."""

from kvconform.contract.rules import Rule

MATCH = Rule(
    "cache.match",
    "A match gives the slots of the longest usable prefix in its namespace, in whole pages, "
    "and splits the node that the key leaves.",
)
INSERT = Rule(
    "cache.insert",
    "An insert keeps the tree's slots for the known prefix, frees the caller's duplicates node by node, "
    "and adds the rest as a leaf.",
)
LOCK = Rule(
    "cache.lock",
    "A lock covers its node and every ancestor, the window that ends there, and that node's state. "
    "An unlock releases exactly that.",
)
PATH = Rule(
    "cache.path", "A node's path is the slots from the root to its end, even after splits. Reading it changes nothing."
)
EVICT = Rule(
    "cache.evict",
    "Eviction takes whole unlocked leaves by the policy's rank, then the oldest unlocked window slots or states, "
    "until enough is freed.",
)
FREE_ORDER = Rule(
    "cache.free-order", "A cache frees through the allocator calls of the contract, so later allocations are the same."
)
RESET = Rule("cache.reset", "After a reset, a cache has no node and no lock, and behaves as a new one does.")
MEMORY = Rule("cache.memory", "The halves of a split node share no memory: evicting one returns its indices.")

SIZES = Rule("cache.sizes", "The evictable and protected sizes are those of the unlocked and the locked nodes.")
ONE_OWNER = Rule(
    "cache.one-owner", "Each page, window page and state is free, in one node, or one caller's: exactly one of these."
)
RIGHT_PREFIX = Rule("cache.right-prefix", "A matched slot was inserted for the same prefix in the same namespace.")
LOCKED_STAYS = Rule("cache.locked-stays", "While a slot, a window slot or a state is locked, it stays in the tree.")
EVICTS_ENOUGH = Rule(
    "cache.evicts-enough", "An eviction reports what it freed, and falls short only if nothing evictable is left."
)

HASH = Rule(
    "storage.page-hash",
    "A digest is SHA-256 over the prior digest and the units, 4 little-endian bytes a token. Pages form a chain.",
)
HASH_TO_INT = Rule("storage.hash-to-int64", "A digest's number is its first 16 hex digits, read as signed 64 bits.")
