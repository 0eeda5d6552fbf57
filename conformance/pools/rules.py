"""The KV pools' rules."""

from kvconform.contract.rules import Rule

STORE = Rule("pool.store", "Rows in the pool's dtype are stored as they are, in their slots. Scales are then ignored.")
CAST = Rule(
    "pool.cast",
    "Other values are divided by the scale in float32, rounded to their own dtype, and then rounded to the target's: "
    "to nearest, ties to even. In fnuz, a zero has no sign.",
)
CAST_OVERFLOW = Rule(
    "pool.cast-overflow", "A value too large for the target saturates in e4m3fn, is NaN in fnuz, else is infinite."
)
CAST_NAN = Rule(
    "pool.cast-nan", "A cast turns every NaN into the target's one NaN, and keeps its sign. That of fnuz has none."
)
STRAY_WRITE = Rule("pool.stray-write", "A call changes no slot and no layer but those that it is told to write.")
PADDING = Rule("pool.padding", "On a backend that declares it, writes to slot 0 change nothing.")
MINUS_ONE = Rule(
    "pool.padding-minus-one",
    "On a backend that declares it, a row whose target is -1 changes no live slot, and the other rows are stored.",
)
READ = Rule("pool.read", "A read gives what the slots hold.")
MOVE = Rule("pool.move", "A move copies whole slots in every layer, and all its reads come before its writes.")
BACKUP = Rule("pool.backup", "A CPU copy is a snapshot of every layer, and loads into any slots.")
SIZES = Rule("pool.sizes", "Sizes count every slot, page 0 too, and the pool's facts are those of its config.")
BUFFER_INFOS = Rule(
    "pool.buffer-infos", "An item is one page, and page `g` starts `g` items after its buffer's address."
)
LAYER_WAIT = Rule("pool.layer-wait", "Every getter first waits for its layer, counted from 0, on the transfer counter.")
TRANSLATE = Rule(
    "pool.translate", "A pool translates by the registered mapping as it is now, and never changes it. -1 maps to -1."
)

# The request table of a Mamba model
MAMBA_ADMIT = Rule(
    "mamba.admit",
    "Each request gets what it lacks of a row, a state slot and tracking slots, and the maps record them. "
    "If anything runs short, nothing changes.",
)
MAMBA_RELEASE = Rule(
    "mamba.release", "A request's state slot is freed, then its tracking slots, less an unused or a kept place."
)
MAMBA_TRACKING = Rule("mamba.tracking", "A change of a tracking place shows in the request and in the map of its row.")
MAMBA_REQUEST = Rule(
    "mamba.request", "A request names its row, its slots and its tracking places. A new slot is flagged."
)
MAMBA_MAPS = Rule("mamba.maps", "The maps give each row the slots that its request had when they were last written.")
MAMBA_STATES = Rule(
    "mamba.states", "A clear, a copy or a load sets its target states in every layer. Nothing else does."
)
MAMBA_LAYER = Rule("mamba.layer", "A layer's states are given after one wait for that layer's transfer.")

# The MLA pool with an index-K buffer
INDEX_K = Rule("pool.index-k", "Index-K rows are stored in their slots in the pool's dtype, with no scales.")
SPLIT_VIEWS = Rule(
    "pool.split-views", "Latent, rope and index-K getters give `[pages, page_size, 1, width]` in the pool's dtype."
)

# The DSA and DeepSeek-V4 pools
INDEX_STORE = Rule(
    "index.store", "Offset `o` of an index page has its key at byte `128 * o` and its scale at `128 * P + 4 * o`."
)
INDEX_READ = Rule("index.read", "A read gives each request's keys and scales in token order, through its own pages.")
DSA_POOL_ROW = Rule(
    "dsa-pool.row",
    "A row is stored as in an MLA pool. If packed, each 128 values have the float32 scale `max|x| / limit` and the "
    "fp8 bytes of `x * (1 / scale)`, and a zero stays a zero. The limit is 448, or 224 in e4m3fnuz.",
)
DSA_POOL_MOVE = Rule(
    "dsa-pool.move", "A move carries each slot's index key and scale with its row, and no neighbour's."
)
DSA_POOL_BACKUP = Rule("dsa-pool.backup", "A CPU copy restores the rows, and the whole index pages that they lie in.")
DSA_POOL_TRANSFER = Rule(
    "dsa-pool.transfer", "A transfer between device slots moves rows, and leaves the index keys alone."
)
DSV4_POOL_PAGE = Rule(
    "dsv4-pool.page",
    "Offset `o` has its values at byte `576 * o` and seven scale bytes at `576 * P + 8 * o`, in its layer's own part. "
    "No other byte changes.",
)
DSV4_POOL_QUANTIZE = Rule(
    "dsv4-pool.quantize",
    "Each 64 values are divided by the smallest power of two that is not below `max(max|x|, floor) / limit`. "
    "The limit is 448, or in e4m3fnuz the config's: 224 or 240.",
)
DSV4_POOL_STATE = Rule(
    "dsv4-pool.state", "A state pool's last row, and a ring that was cleared, have values 0 and scores minus infinity."
)
HISPARSE_POOL_COMPRESS = Rule(
    "hisparse-pool.compress", "The C4 pool keeps slots with `s % 4 == 3`, as `s // 4`. DSA keeps all."
)

# The pool of a model with a window
SWA_POOL_STORE = Rule(
    "swa-pool.store",
    "A write casts as an MHA pool does, and changes only its slots in its layer's pool. It translates nothing.",
)
SWA_POOL_MOVE = Rule("swa-pool.move", "A move acts on the full pool, and on the window pool at the translated slots.")
SWA_POOL_BACKUP = Rule(
    "swa-pool.backup", "A CPU copy restores every full row, and the window rows of slots mapped both then and now."
)

# The host pools
HOST_ORDER = Rule(
    "host.order",
    "Host slots, from 0 on, are taken from the front of a queue and freed to its back. A refusal changes nothing.",
)
HOST_BACKUP = Rule(
    "host.backup", "A backup copies the bytes of every layer to where the layout has those host slots, and no others."
)
HOST_LOAD = Rule(
    "host.load", "A load copies the bytes of one layer, counted from 0, to those device slots, and no others."
)
HOST_FLAT_PAGE = Rule("host.flat-page", "A flat page is that page's slice of each buffer, in the layout's own order.")

# The request table
TABLE_ALLOC = Rule(
    "table.alloc",
    "New requests get the last rows of the free list, in list order, and each row's generation grows by 1. "
    "A refusal changes nothing.",
)
TABLE_FREE = Rule("table.free", "Freed rows join the end of the free list.")
TABLE_CLEAR = Rule(
    "table.clear", "`clear` resets the free list and, unless `generation_rule` keeps them, the generations."
)
TABLE_CELLS = Rule("table.cells", "A write sets the cells that it names. Nothing else changes any cell.")
TABLE_LAST_LOC = Rule("table.last-loc", "`get_last_loc` gives the cell before each prefix length, or -1 for length 0.")
TABLE_ONE_OWNER = Rule("table.one-owner", "Each row from 1 to `size` is either free or handed out, and only once.")
