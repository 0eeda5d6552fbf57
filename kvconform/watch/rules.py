"""The rules that a watched server must keep."""

from kvconform.contract.rules import Rule

LEAK = Rule("live.leak", "A page that is in use belongs to a running request or to the tree.")
TWO_OWNERS = Rule("live.two-owners", "A page or a row has one owner: the free list, one request, or the tree.")
DOUBLE_FREE = Rule("live.double-free", "Only a page or a row that is in use is freed.")
STALE_ROW = Rule("live.stale-row", "A row names the pages under its request's lock, and then the request's own.")
ROW_LEAK = Rule("live.row-leak", "A request gives back its row when it ends or is retracted.")
LOCK_LEAK = Rule("live.lock-leak", "Each lock on the tree is the one lock of a running request.")
LOCK_MISSING = Rule("live.lock-missing", "The tree's pages in a running request's row are locked.")
ALLOCATOR = Rule("live.allocator", "The allocator's calls are legal, and its results and sizes are the reference's.")
TREE_SIZE = Rule("live.tree-size", "The tree's sizes count the pages that it has.")

RULES = {rule.id: rule for rule in list(globals().values()) if isinstance(rule, Rule)}
