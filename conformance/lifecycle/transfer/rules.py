"""The rules of a prefill/decode transfer."""

from kvconform.contract.rules import Rule

ALLOCATE_AHEAD = Rule(
    "transfer.allocate-ahead",
    "The decode end gives a request a row that starts with its prefix, and commits slots for all tokens but a last "
    "output. It refuses only if a row or slots are lacking, and then takes nothing.",
)
TAIL = Rule(
    "transfer.tail",
    "With a paged SWA allocator, only the pages of the last window get window slots ahead, and `swa_evicted_seqlen` "
    "says where they start.",
)
PAGES = Rule("transfer.pages", "Each end names the physical pages of the prompt after the prefix, in token order.")
CHUNKS = Rule(
    "transfer.chunks",
    "A send names each page once. A partly filled page waits for the last send, which ends with the prompt.",
)
STATE_PAGES = Rule(
    "transfer.state-pages",
    "The destination and the last send name the state pages after the prefix: all index pages, or the physical pages "
    "of the prompt's last window.",
)
RUNS = Rule("transfer.runs", "Pairs of pages are joined into the longest runs that are contiguous on both sides.")
BLOCKS = Rule(
    "transfer.blocks", "Each buffer has one block for each run, by its own item length, with addresses in 64 bits."
)
IN_BOUNDS = Rule(
    "transfer.in-bounds", "Each reported buffer lies in the pool's memory, and each block lies in a reported buffer."
)
HELD_IN_PLACE = Rule("transfer.held-in-place", "No page moves between the time that it is named and its copy.")
READS_BACK = Rule(
    "transfer.reads-back", "After its copy, every token reads back at the decode end what the prefill end wrote."
)
NOTHING_ELSE = Rule("transfer.nothing-else", "A copy changes no byte outside the pages that it is for.")
