"""The words of the stories. Unless one says otherwise, a page has 4 slots and each pool has 32."""

import hashlib
import struct
from typing import Any

from kvconform.conformance.caches import operations as base
from kvconform.conformance.tiers import operations as op
from kvconform.contract.tiers.configs import OPTIONS, TieredConfig
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Call

Story = tuple[TieredConfig, list[Call]]


def config(**fields: Any) -> TieredConfig:
    return TieredConfig(**{"size": 32, "page_size": 4, "host_size": 32, **fields})


def with_storage(**fields: Any) -> TieredConfig:
    """Under any profile it has 0.5.19's rules, but for those that `fields` name."""
    rules = {name: values[0] for name, values in OPTIONS.items()}
    return config(**{"storage": True, "prefetch_threshold": 8, "prefetch_policy": "wait_complete", **rules, **fields})


def run(first: int, count: int) -> list[int]:
    return list(range(first, first + count))


A, B = run(101, 12), run(201, 12)
"""Two prompts of three pages."""


def digests(tokens: list[int]) -> list[str]:
    chain = [b""]
    for at in range(0, len(tokens), 4):
        chain.append(hashlib.sha256(chain[-1] + struct.pack("<4I", *tokens[at : at + 4])).digest())
    return [digest.hex() for digest in chain[1:]]


def do(operation: Operation, **state: Any) -> Call:
    return Call(operation, state=state)


def poll(**state: Any) -> Call:
    return do(op.CheckEvents(), **state)


def put(tokens: list[int], first_slot: int, extra_key: str | None = None, **state: Any) -> list[Call]:
    """Computes all the tokens in new slots, and inserts them."""
    slots = run(first_slot, len(tokens))
    return [Call(base.Alloc(len(slots)), slots), do(op.Insert(tokens, slots, extra_key=extra_key), **state)]


def match(tokens: list[int], slots: list[int], on_host: int, extra_key: str | None = None) -> Call:
    """It is named "n"."""
    result = {"indices": slots, "full_kv_hit_length": len(slots) + on_host, "host_hit_length": on_host}
    return Call(op.MatchPrefix(tokens, extra_key=extra_key), result, name="n")


def evict(asked: int, freed: int, **state: Any) -> Call:
    return Call(op.Evict(asked), {"num_tokens": freed}, state)


def load(tokens: list[int], first_slot: int) -> list[Call]:
    """Of a prompt that is all on the host."""
    slots = run(first_slot, len(tokens))
    return [match(tokens, [], len(tokens)), Call(op.LoadBack("n"), slots), Call(op.ReadKv(slots), tokens)]


def only_stored(tokens: list[int], extra_key: str | None = None) -> list[Call]:
    """Takes the first prompt of a write-through cache to storage, and out of both pools."""
    length = len(tokens)
    return [
        *(*put(tokens, 4, extra_key), poll(), poll(storage_pages=length // 4)),
        *(evict(length, length), Call(op.EvictHost(length), length, {"tree": []})),
    ]


def fetch(tokens: list[int], extra_key: str | None = None, rid: str = "r", **state: Any) -> list[Call]:
    """From the root."""
    return [match(tokens, [], 0, extra_key), Call(op.Prefetch(rid, "n", tokens, extra_key=extra_key), True, state)]


def waiting() -> Call:
    return Call(op.CheckProgress("r"), {"done": False, "loaded": 0})


def done(loaded: int, **state: Any) -> Call:
    return Call(op.CheckProgress("r"), {"done": True, "loaded": loaded}, state)


def queues(**lengths: int) -> dict[str, int]:
    """With storage."""
    return dict.fromkeys(("writes", "loads", "hits", "reads", "backups", "releases"), 0) | lengths


def in_flight(**jobs: int) -> dict[str, int]:
    return dict.fromkeys(("writes", "loads", "hits", "reads", "backups"), 0) | jobs


def node(start: int, slots: list[int] | None, host_slots: list[int] | None, **others: Any) -> dict[str, Any]:
    return {"start": start, "slots": slots, "locks": 0, "host_slots": host_slots, "host_locks": 0} | others
