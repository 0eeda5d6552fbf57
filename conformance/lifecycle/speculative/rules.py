"""The rules of speculative decoding's index functions."""

from kvconform.contract.rules import Rule

RESERVE = Rule(
    "speculative.reserve",
    "A reserve hands its slots out to the requests' runs in batch order, and no call changes any other cell.",
)
WINDOW = Rule("speculative.window", "The slots of a verify step are the cells of the requests' runs, in batch order.")
BRANCHES = Rule(
    "speculative.branches",
    "A draft's slots go by request, branch and step. Branch `b` starts `b` spans after the prefix, where a span is the "
    "partial page and the steps, in whole pages.",
)
TAIL_COPY = Rule(
    "speculative.tail-copy",
    "The prefix's partial page is copied to the front of each branch but the first, and nothing else is copied.",
)
SOURCES = Rule(
    "speculative.sources",
    "The sources of a move are the slots that the accept indices name, packed in order. An index of -1 is skipped.",
)
TARGETS = Rule(
    "speculative.targets",
    "Targets come from the front of each window and spare slots from its end, packed in batch order. The rest of an "
    "output stays as it was.",
)
MOVE = Rule(
    "speculative.move",
    "A request's n-th accepted token moves to the n-th slot of its window. Any other pair of the move is padding, "
    "whose target is slot 0 and whose source is in the pool.",
)
SPARE = Rule("speculative.spare", "A window's slots are spare from the end of the last accepted token's page on.")

READS_BACK = Rule(
    "speculative.reads-back",
    "After the move, the KV of each accepted token reads back from its position in its request's row.",
)
OTHERS_KEEP = Rule(
    "speculative.others-keep",
    "No prefix and no other request loses its KV: a call changes only slots that lie past a prefix of its own batch.",
)
BRANCH_PAGES = Rule(
    "speculative.branch-pages",
    "No two drafts share a slot, and a branch that reads its first page from the start finds the end of the prefix.",
)
WHOLE_PAGES = Rule(
    "speculative.whole-pages",
    "Freeing a window's spare slots frees no page with an accepted token, and leaves no page that has none.",
)
