"""The SWA pool's own rules. Those of every KV pool hold too."""

from kvconform.contract.rules import Rule

STORE = Rule(
    "swa-pool.store",
    "A write casts as an MHA pool does, and changes only its slots in its layer's pool. It translates nothing.",
)
MOVE = Rule("swa-pool.move", "A move acts on the full pool, and on the window pool at the translated slots.")
BACKUP = Rule(
    "swa-pool.backup", "A CPU copy restores every full row, and the window rows of slots mapped both then and now."
)
