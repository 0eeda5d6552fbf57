"""The rules of the request lifecycle. Those on owners and sizes are the caches'."""

from kvconform.contract.rules import Rule

ADMIT = Rule("lifecycle.admit", "Admission matches all tokens but the last, locks the match, and copies its state.")
GROW = Rule(
    "lifecycle.grow",
    "An extend or a decode evicts its shortfall, takes rows, states and slots in batch order, and writes the rows. "
    "If it finds no room, it keeps nothing.",
)
SHARE = Rule(
    "lifecycle.share",
    "After a chunk the row is the next prefix. Unless the request skips the tree, the tree owns its whole pages.",
)
SLIDE = Rule("lifecycle.slide", "Only a request's own window pages that lie before its window are freed.")
MAKE_ROOM = Rule("lifecycle.make-room", "Making room evicts each side's shortfall, and no more.")
RELEASE = Rule(
    "lifecycle.release",
    "A release inserts or frees the committed slots, then frees the spare ones, the states and the row. "
    "It frees nothing that the tree owns.",
)
PAGE_INFO = Rule("lifecycle.page-info", "A row's pages are those of every page-size-th slot. Its last may be partial.")
RETRACTION = Rule("lifecycle.retraction", "A restore writes back the KV, window data and state that the backup saved.")

READS_BACK = Rule(
    "lifecycle.reads-back", "Every live request reads its own tokens from its slots, its window and its state."
)
LOCKED_PREFIX = Rule("lifecycle.locked-prefix", "The locked slots are exactly the protected parts of the live rows.")
