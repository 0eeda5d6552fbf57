"""The compressor's rules."""

from kvconform.contract.rules import Rule

DECODE_ENTRY = Rule(
    "compressor.decode-entry",
    "A decode plan has one entry per request, in batch order: its length, its new token's slot, and its two pages.",
)
COMPRESS_ENTRY = Rule(
    "compressor.compress-entry",
    "Each token that finishes a row has a compress entry, which says how much of its window is in which pages.",
)
WRITE_ENTRY = Rule(
    "compressor.write-entry",
    "A token has a write entry, with its slot, if the next window needs it, if it is in the speculative pad, "
    "or if it is among the last four of an SWA page at ratio 4.",
)
PADDING = Rule(
    "compressor.padding",
    "In graph and device mode, invalid entries follow the valid ones up to `num_q_tokens`. Host mode has none.",
)
COPY = Rule(
    "compressor.copy",
    "`copy_` writes all of another plan's entries, the invalid ones too, into the memory that a plan already has. It "
    "neither changes nor keeps the other plan.",
)
STATE_POOL = Rule(
    "compressor.state-pool",
    "The state pool has `size + ring_size + 1` rows, rounded up to whole pages, and the last has values 0 and "
    "scores minus infinity. Only the step changes it.",
)
SAVED = Rule(
    "compressor.saved", "The step copies each written token to its slot, cast to the pool's dtype, and nothing else."
)
WINDOW = Rule(
    "compressor.window",
    "A window is `buffer_len` rows from the pool, cast to the input's dtype, then rows of the input. "
    "Rows before the first token have value 0 and score minus infinity.",
)
OUTPUT = Rule(
    "compressor.output-bound",
    "An output is within `2**-15 * max|value| + eps/2 * |exact| + tiny` of the exact softmax-weighted mean of its "
    "window, taken in float64. `eps` and `tiny` are those of the output's dtype.",
)
CUTS = Rule(
    "compressor.cuts",
    "With a pool in the input's dtype, a sequence gives the same rows however it is cut into calls.",
)

EVERY_ROW = Rule("compressor.every-row", "Each whole group of new tokens is compressed once, from a whole window.")
CONTINUES = Rule("compressor.continues", "Every new token that a later window needs is saved.")
ONE_WRITER = Rule("compressor.one-writer", "Requests with rows and SWA pages of their own never write the same slot.")
ONE_PAGE = Rule("compressor.one-page", "All plans agree on the page that holds a request's group of tokens.")

MARKED = (DECODE_ENTRY, COMPRESS_ENTRY, WRITE_ENTRY, PADDING, CUTS, OUTPUT)
"""A difference in a plan or an output starts its index with the place of its rule here."""
