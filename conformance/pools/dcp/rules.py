"""The rules of decode context parallelism."""

from kvconform.contract.rules import Rule

OWNER = Rule("dcp.owner", "Rank `slot % dcp_size` owns a slot, and keeps it in row `slot // dcp_size`.")
LENS = Rule("dcp.lens", "A rank's length of a range counts the positions `p` in it with `p % dcp_size == dcp_rank`.")
STORE = Rule("dcp.store", "A store writes each token to its owner's row, cast as in a plain pool, and skips padding.")
READ = Rule("dcp.read", "`get_mla_kv_buffer` takes a rank's own rows, and does not divide them again.")
MOVE = Rule("dcp.move", "A move takes slots, and each rank copies the pairs that it owns, all reads first.")
BACKUP = Rule(
    "dcp.backup", "A CPU copy takes a request's slots, of any number, and each rank saves and restores its own share."
)
REPLICATED = Rule("dcp.replicated", "A replicated pool translates no slot: every rank holds every token.")
INDEX = Rule(
    "dcp.index",
    "Every rank holds the index key of every slot, up to the end of the last widened page. Moves and CPU copies carry "
    "all of those keys.",
)
HOST_SLOTS = Rule(
    "dcp.host-slots", "A host pool hands out `size * dcp_size` slots in widened pages, and the same on every rank."
)
HOST_TRANSFER = Rule(
    "dcp.host-transfer", "A transfer takes slots on both sides, and each rank copies between its own rows."
)
HOST_PAGE = Rule("dcp.host-page", "A data page is one rank's share of the widened page that starts at a host slot.")

HELD_ONCE = Rule("dcp.held-once", "After any call, the ranks together hold each token exactly once: on its owner.")
NOT_OWNED = Rule("dcp.not-owned", "A call changes no row of a rank but those of the targets that the rank owns.")
