"""The rules of the hybrid pool. Those on rows, moves and sizes are the other pools'."""

from kvconform.contract.rules import Rule

LAYERS = Rule(
    "linear-pool.layers", "A write names a layer by the model's id, and reaches that full-attention layer alone."
)
LAYER_WAIT = Rule(
    "linear-pool.layer-wait", "A getter waits for its layer's id less `start_layer`, which counts linear layers too."
)
BACKUP = Rule(
    "linear-pool.backup", "A CPU copy has the KV rows and the states that it was asked for, and loads into any slots."
)
STATE_INFOS = Rule(
    "linear-pool.state-infos", "Each layer of each state tensor with elements is a buffer, whose item is one state."
)
