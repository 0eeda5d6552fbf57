"""Stories of the device and the host pool."""

from kvconform.conformance.caches import operations as base
from kvconform.conformance.tiers import operations as op
from kvconform.conformance.tiers.story_steps import (
    A,
    B,
    Story,
    config,
    do,
    evict,
    in_flight,
    load,
    match,
    node,
    poll,
    put,
    run,
)
from kvconform.engine.scenario import Call

_ON_HOST = [*put(A, 4), poll(), evict(12, 12)]

STORIES: dict[str, Story] = {
    "a-prefix-goes-to-the-host-and-back": (
        config(),
        [
            *put(A, 4, protected_size=12, host_available_size=20, queues={"writes": 1, "loads": 0}),
            evict(12, 0),
            poll(protected_size=0),
            evict(1, 12, tree=[node(0, None, run(0, 12))]),
            *put(B, 4),
            *load(A, 16),
            poll(protected_size=0, evictable_size=24),
        ],
    ),
    "selective-waits-for-two-hits": (
        config(write_policy="write_through_selective", selective_rule="two_hits"),
        [*put(A, 4, host_available_size=32), *put(A[:8], 16, host_available_size=24), evict(12, 4)],
    ),
    "the-first-release-waits-for-three-hits": (
        config(write_policy="write_through_selective", selective_rule="three_hits"),
        [*put(A, 4), *put(A, 16, host_available_size=32), *put(A, 16, host_available_size=20)],
    ),
    **{
        f"two-copies-of-one-insert-{rule.replace('_', '-')}": (
            config(write_policy="write_through_selective", selective_rule="two_hits", write_rule=rule),
            [*put(A, 4), match(A[:4], run(4, 4), 0), *put(A, 16, queues={"writes": entries, "loads": 0}), poll()],
        )
        for rule, entries in (("by_node", 2), ("one_entry", 1))
    },
    "an-ancestor-with-no-room-holds-back-its-child": (
        config(host_size=8),
        [*put(A, 4, host_available_size=8), *put(A + B[:4], 16, host_available_size=8, evictable_size=16)],
    ),
    "a-host-only-node-takes-an-inserts-slots": (
        config(),
        [*_ON_HOST, *put(A[:8], 4, tree=[node(0, run(4, 8), run(0, 8)), node(8, None, run(8, 4))])],
    ),
    "a-lock-takes-the-device-part": (
        config(),
        [
            *(*_ON_HOST, *put(A[:8], 4), match(A, run(4, 8), 4)),
            Call(op.IncLockRef("n", deepest=True), state={"protected_size": 8}, name="lock"),
            *(*put(A, 12, protected_size=8), do(base.DecLockRef("lock"), evictable_size=12)),
        ],
    ),
    "without-storage-nothing-is-prefetched": (
        config(prefetch_threshold=4),
        [match(A, [], 0), Call(op.Prefetch("r", "n", A), False), do(op.Abort("r"))],
    ),
    "a-short-load-is-refused": (
        config(),
        [*_ON_HOST, match(A[:8], [], 8), Call(op.LoadBack("n"), [], {"available_size": 32, "protected_size": 0})],
    ),
    "a-load-with-no-room-holds-nothing": (
        config(),
        [
            *(*_ON_HOST, Call(base.Alloc(24)), match(A, [], 12)),
            Call(op.LoadBack("n"), [], {"tree": [node(0, None, run(0, 12))]}),
        ],
    ),
    "a-write-in-flight-keeps-its-node": (
        config(),
        [
            do(op.Hold(["writes"])),
            *put(A, 4, in_flight=in_flight(writes=1), queues={"writes": 0, "loads": 0}),
            *(poll(protected_size=12), evict(12, 0), do(op.Finish("writes")), evict(12, 0), poll(), evict(12, 12)),
            *load(A, 4),
        ],
    ),
    "a-load-in-flight-keeps-its-host-pages": (
        config(write_policy="write_back", host_size=12),
        [
            *(*put(A, 4), evict(12, 12), do(op.Hold(["loads"])), match(A, [], 12), Call(op.LoadBack("n"), run(4, 12))),
            *(match(A[:4], run(4, 4), 0), Call(op.EvictHost(12), 0), *put(B, 16), evict(12, 12)),
            Call(op.ReadKv(run(4, 12)), A),
            poll(),
            Call(op.EvictHost(1), 4),
        ],
    ),
    "a-getter-waits-for-its-own-layer": (
        config(layer_num=3, start_layer=5),
        [
            *(*_ON_HOST, *put(B, 4), do(op.Hold(["loads"])), match(A, [], 12)),
            Call(op.LoadBack("n"), run(16, 12), {"in_flight": in_flight(loads=3)}),
            Call(op.ReadKv(run(16, 12), layers=1), A, {"in_flight": in_flight(loads=2)}),
            poll(protected_size=12),
            Call(op.ReadKv(run(16, 12), layers=3), A, {"queues": {"writes": 0, "loads": 1}}),
        ],
    ),
    "a-getter-waits-for-a-later-load-when-an-earlier-one-is-handled": (
        config(),
        [
            *(*put(A, 4), *put(B, 16), poll(), evict(24, 24), do(op.Hold(["loads"]))),
            *(
                match(A, [], 12),
                Call(op.LoadBack("n"), run(16, 12)),
                match(B, [], 12),
                Call(op.LoadBack("n"), run(4, 12)),
            ),
            *(do(op.Finish("loads", 2)), poll(in_flight=in_flight(loads=2)), Call(op.ReadKv(run(4, 12)), B)),
        ],
    ),
    "write-back-copies-at-eviction": (
        config(write_policy="write_back"),
        [
            *(*put(A, 4, host_available_size=32), do(op.Hold(["writes"]))),
            evict(1, 12, host_available_size=20, in_flight=in_flight(), queues={"writes": 0, "loads": 0}),
            *put(B, 4),
            *load(A, 16),
        ],
    ),
    "write-back-with-no-room-drops-the-subtree": (
        config(write_policy="write_back", host_size=8),
        [
            *(*put(A + B[:4], 4), match(A, run(4, 12), 0), evict(1, 4, host_available_size=4)),
            evict(1, 12, tree=[], host_available_size=8),
        ],
    ),
    "write-back-spares-the-next-victims-copy": (
        config(write_policy="write_back"),
        [
            *(*put(A, 4), evict(12, 12), *put(A, 4), match(A[:4], run(4, 4), 0)),
            Call(op.EvictHost(1), 4, {"tree": [node(0, run(4, 4), None), node(4, run(8, 8), run(4, 8))]}),
            Call(op.EvictHost(1), 8, {"host_available_size": 32, "evictable_size": 12}),
        ],
    ),
    "a-rank-with-nothing-pending-still-agrees": (
        config(),
        [poll(collectives={"writes, loads": 1}), poll(collectives={"writes, loads": 2})],
    ),
    "a-poll-waits-for-the-slower-rank": (
        config(),
        [*put(A, 4), *put(B, 16), do(op.CheckEvents({"writes": 1}), protected_size=12), poll(protected_size=0)],
    ),
    "a-rank-with-less-room-decides": (
        config(),
        [
            *(do(op.SetPeer({"host_room": 8})), *put(B, 4, host_available_size=32), evict(12, 12, tree=[])),
            *(do(op.SetPeer({"device_room": 8})), *_ON_HOST, match(A, [], 12), Call(op.LoadBack("n"), [])),
        ],
    ),
}
