"""The unified allocator's own rules. Those of the plain allocators hold for its virtual slots."""

from kvconform.contract.rules import Rule

PLACEMENT = Rule(
    "unified.placement",
    "A side binds its holes first and then grows. Eager frees and flushes move the pages nearest the gap into holes.",
)
FLUSH = Rule("unified.flush", "A flush packs each side, by at most 4096 moves, and returns their number.")
TRANSFER = Rule("unified.transfer", "A transfer gives each kept page the window page of its incoming page.")
TRANSLATE = Rule("unified.translate", "A translation follows its side's page table, and gives 0 for an unbound page.")
BYTES = Rule("unified.bytes", "A move carries the page's bytes along. Nothing else changes the buffer.")
BOUND = Rule("unified.bound", "A page is bound on each side from its allocation until that side of it is freed.")
DISJOINT = Rule("unified.disjoint", "Bound pages lie in the buffer, past the padding page, and share no byte.")
PACKED = Rule("unified.packed", "With eager compaction, neither side ever has a hole.")
