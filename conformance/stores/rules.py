"""The rules of a store."""

from kvconform.contract.rules import Rule

CHAIN = Rule(
    "store.leading-pages",
    "A lookup or a read gives the pages before the first missing one, with the bytes last stored in that scope.",
)
WRITE = Rule("store.write", "A write stores the leading pages and counts them. A full disk is no error.")
KEYS = Rule("store.keys", "A scope lists the keys that were stored in it and not removed, and no others.")
THREADS = Rule("store.threads", "While threads write, read and remove the same keys, each page served is whole.")
DURABLE = Rule("store.durable", "A new store on the same folder has every page that the last one stored.")
DAMAGE = Rule("store.damage-is-a-miss", "A torn or corrupt page is a miss, never wrong data, and leaves the store.")
ATOMIC = Rule("store.atomic", "A process that is killed in a write leaves no part of that page, and all earlier pages.")
