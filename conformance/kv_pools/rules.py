"""The KV pools' rules."""

from kvconform.contract.rules import Rule

STORE = Rule("pool.store", "Rows in the pool's dtype are stored as they are, in their slots. Scales are then ignored.")
CAST = Rule(
    "pool.cast",
    "Other values are divided by the scale in float32, rounded to their own dtype, and then rounded to the target's: "
    "to nearest, ties to even.",
)
CAST_OVERFLOW = Rule("pool.cast-overflow", "A value too large for the target saturates in e4m3fn, else is infinite.")
CAST_NAN = Rule("pool.cast-nan", "A cast turns every NaN into the target's one NaN, and keeps its sign.")
STRAY_WRITE = Rule("pool.stray-write", "A call changes no slot and no layer but those that it is told to write.")
PADDING = Rule("pool.padding", "On a backend that declares it, writes to slot 0 change nothing.")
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
