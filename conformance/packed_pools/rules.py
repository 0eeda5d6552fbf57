"""The rules of the DSA, DeepSeek-V4 and HiSparse pools. Those of every KV pool hold too."""

from kvconform.contract.rules import Rule

INDEX_STORE = Rule(
    "index.store", "Offset `o` of an index page has its key at byte `128 * o` and its scale at `128 * P + 4 * o`."
)
INDEX_READ = Rule("index.read", "A read gives each request's keys and scales in token order, through its own pages.")
ROW = Rule(
    "dsa-pool.row",
    "A row is stored as in an MLA pool. If packed, each 128 values have the float32 scale `max|x| / 448` and the "
    "e4m3fn bytes of `x * (1 / scale)`, and a zero stays a zero.",
)
MOVE = Rule("dsa-pool.move", "A move carries each slot's index key and scale with its row, and no neighbour's.")
BACKUP = Rule("dsa-pool.backup", "A CPU copy restores the rows, and the whole index pages that they lie in.")
TRANSFER = Rule("dsa-pool.transfer", "A transfer between device slots moves rows, and leaves the index keys alone.")
PAGE = Rule(
    "dsv4-pool.page",
    "Offset `o` has its values at byte `576 * o` and seven scale bytes at `576 * P + 8 * o`, in its layer's own part. "
    "No other byte changes.",
)
QUANTIZE = Rule(
    "dsv4-pool.quantize",
    "Each 64 values are divided by the smallest power of two that is not below `max(max|x|, floor) / 448`.",
)
STATE = Rule(
    "dsv4-pool.state", "A state pool's last row, and a ring that was cleared, have values 0 and scores minus infinity."
)
COMPRESS = Rule("hisparse-pool.compress", "The C4 pool keeps slots with `s % 4 == 3`, as `s // 4`. DSA keeps all.")
