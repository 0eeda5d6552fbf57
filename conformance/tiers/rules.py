"""The rules of the hierarchical cache, besides those of any cache."""

from kvconform.contract.rules import Rule

WRITE = Rule(
    "tiers.write",
    "A node that meets the hit threshold is copied to the host after its ancestors, and stays locked until that "
    "write is handled. A host-only node takes an insert's slots.",
)
EVICT = Rule(
    "tiers.evict",
    "A victim with a host copy becomes host-only. Under write-back one without is copied first, or goes with its "
    "subtree if the host is full.",
)
EVICT_HOST = Rule(
    "tiers.evict-host",
    "Host eviction takes write-back's settled second copies in list order, then host-only leaves by rank.",
)
LOAD = Rule(
    "tiers.load-back",
    "A load fills the host part of a match from one allocation, and holds both locks until it is handled. "
    "A refusal holds nothing.",
)
EVENTS = Rule(
    "tiers.events", "A poll handles, queue by queue, as many entries as every rank had finished when it began."
)
PREFETCH = Rule(
    "tiers.prefetch",
    "A prefetch starts only from an anchor on the host, at or above its threshold, and under the occupancy limit.",
)
STOP = Rule(
    "tiers.prefetch-end",
    "A prefetch stops as its policy says, adds only completed pages to the tree, and gives back all else.",
)
BACKGROUND = Rule(
    "tiers.background", "Each copy, lookup and read is a job of its lane, and the tree learns of it only in a poll."
)
RESET = Rule("tiers.reset", "A reset waits for background work, and leaves no node, entry, prefetch or host slot.")
STORED = Rule("tiers.stored-pages", "Pages are stored under their chained digests, in the scope of the cache.")
CONTENT = Rule(
    "tiers.content",
    "Whichever tiers it has been through, a slot of the tree has its token's bytes once its layer's getter returns.",
)
HOST_OWNER = Rule(
    "tiers.host-one-owner", "Each host page is free, in one node, or on its way. At rest, none is on its way."
)
HOST_LOCKED = Rule("tiers.host-locked-stays", "While a node is host-locked, it keeps its host slots.")
AT_REST = Rule("tiers.no-lock-at-rest", "With no work pending, the only locks are the caller's.")
RANKS = Rule(
    "tiers.ranks-agree",
    "Ranks take the minimum of all that could differ between them, in the same collectives, so their trees stay equal.",
)
SKIPPED = Rule("tiers.skipped-collective", "A collective that another rank skips raises RankError, and does not hang.")
THREADS = Rule("tiers.threads", "On its own threads and streams, a cache keeps every invariant.")

FAILED_COPY = Rule(
    "tiers.failed-copy",
    "A job that fails is never taken for done: the poll that reaches it raises, and so does the getter of a layer "
    "whose load failed.",
)

# What lies beside the KV
SIDES_TRAVEL = Rule(
    "sides.travel",
    "Whatever was written for a token reads back after any trip, in every layer of every pool: index keys and scales, "
    "a draft's rows, window slots and states.",
)
SIDES_STORED = Rule(
    "sides.stored", "Each pool's pages are stored in a scope of its own, under the digests of the last pages of the KV."
)
SIDES_HIT = Rule(
    "sides.hit",
    "A stored prefix counts only if every pool has the pages that it needs: all of them, or the last ones of a window "
    "or a state. A lookup gives the longest such prefix.",
)
SIDES_ALL_OR_NOTHING = Rule(
    "sides.all-or-nothing", "A move takes its slots in every pool, or is refused and holds none in any."
)

# The page stores
STORE_LEADING_PAGES = Rule(
    "store.leading-pages",
    "A lookup or a read gives the pages before the first missing one, with the bytes last stored in that scope.",
)
STORE_WRITE = Rule("store.write", "A write stores the leading pages and counts them. A full disk is no error.")
STORE_KEYS = Rule("store.keys", "A scope lists the keys that were stored in it and not removed, and no others.")
STORE_THREADS = Rule("store.threads", "While threads write, read and remove the same keys, each page served is whole.")
STORE_DURABLE = Rule("store.durable", "A new store on the same folder has every page that the last one stored.")
STORE_DAMAGE_IS_A_MISS = Rule(
    "store.damage-is-a-miss", "A torn or corrupt page is a miss, never wrong data, and leaves the store."
)
STORE_ATOMIC = Rule(
    "store.atomic", "A process that is killed in a write leaves no part of that page, and all earlier pages."
)

# Retraction to a host pool
RETRACTION_HOST_SLOTS = Rule(
    "retraction.host-slots",
    "A backup holds whole host pages for the saved positions, their last window and their state, until it is restored "
    "or discarded. One that does not fit gives false and holds nothing.",
)
