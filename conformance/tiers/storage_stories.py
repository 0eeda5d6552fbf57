"""Stories of backups and prefetches."""

from kvconform.conformance.tiers import operations as op
from kvconform.conformance.tiers.story_steps import (
    A,
    B,
    Story,
    digests,
    do,
    done,
    evict,
    fetch,
    in_flight,
    load,
    match,
    node,
    only_stored,
    poll,
    put,
    queues,
    run,
    waiting,
    with_storage,
)
from kvconform.engine.scenario import Call

_FETCHING = [*only_stored(A), *fetch(A)]
_READ_IN_FLIGHT = [*_FETCHING, do(op.Hold(["reads"])), poll(host_available_size=20)]
_LONG = run(1000, 520)
"""130 pages, which take two reads."""
_LONGER = run(1000, 1040)

STORIES: dict[str, Story] = {
    "a-prefix-goes-to-storage-and-back": (
        with_storage(),
        [
            *only_stored(A),
            Call(op.StorageKeys(), sorted(digests(A))),
            *fetch(A + B[:5], prefetch_tokens_occupied=16, queues=queues(hits=1)),
            *(waiting(), poll(host_available_size=20, queues=queues(reads=2)), waiting()),
            poll(prefetch_tokens_occupied=0, tree=[node(0, None, run(12, 12))]),
            *(done(12), done(0), *put(B, 4), *load(A, 16)),
        ],
    ),
    "a-node-split-in-flight-is-stored-in-pieces": (
        with_storage(),
        [*put(A, 4), match(A[:4], run(4, 4), 0), poll(storage_pages=3, queues=queues(backups=2))],
    ),
    "a-backup-in-flight-keeps-its-host-pages": (
        with_storage(),
        [
            *(do(op.Hold(["backups"])), *put(A, 4), poll(storage_pages=0), evict(12, 12), Call(op.EvictHost(12), 0)),
            *(do(op.Hold([]), storage_pages=3), poll(), Call(op.EvictHost(12), 12)),
        ],
    ),
    "an-upper-half-waits-for-its-backup": (
        with_storage(write_policy="write_back"),
        [
            *(do(op.Hold(["backups"])), *put(A, 4), evict(12, 12, storage_pages=0), *put(A[:8], 4)),
            Call(op.EvictHost(12), 8, {"storage_pages": 3, "in_flight": in_flight()}),
        ],
    ),
    "write-back-passes-over-a-victim-above-a-host-lock": (
        with_storage(write_policy="write_back", host_size=8),
        [*put(A + B[:4], 4), match(A, run(4, 12), 0), evict(16, 4), poll(), evict(16, 12, tree=[])],
    ),
    "a-full-disk-is-a-partial-backup": (
        with_storage(),
        [
            *(do(op.SetStorage(room=2)), *put(A, 4), poll(storage_pages=2), poll(), evict(12, 12)),
            *(Call(op.EvictHost(12), 12), *fetch(A), poll(), poll(), done(8)),
        ],
    ),
    "a-failing-store-is-a-miss": (
        with_storage(),
        [
            *(*_FETCHING, do(op.SetStorage(failing=True)), poll(), poll(), done(0), *fetch(A), poll(), done(0)),
            *(*put(B, 4), poll(storage_pages=3), poll(host_available_size=20)),
        ],
    ),
    "a-page-is-lost-after-the-lookup": (
        with_storage(),
        [
            *(*_FETCHING, do(op.StorageDrop(digests(A)[1])), poll(), poll(queues=queues(releases=2))),
            *(done(4, host_available_size=20), poll(host_available_size=28)),
        ],
    ),
    "a-page-of-the-wrong-length-is-a-miss": (
        with_storage(),
        [*_FETCHING, do(op.StorageDrop(digests(A)[2], torn=True)), poll(), poll(), done(8)],
    ),
    "too-few-pages-revoke-a-prefetch": (
        with_storage(),
        [*only_stored(A[:4]), *fetch(A), poll(prefetch_tokens_occupied=0, host_available_size=32), done(0)],
    ),
    "too-little-host-room-revokes-a-prefetch": (
        with_storage(),
        [
            *_FETCHING,
            do(op.SetPeer({"host_room": 4})),
            poll(prefetch_tokens_occupied=0, host_available_size=32),
            done(0),
        ],
    ),
    "a-prefetch-starts-only-within-its-limits": (
        with_storage(),
        [
            *(match(A, [], 0), Call(op.Prefetch("short", "n", A[:7]), False), *fetch(A)),
            *(Call(op.Prefetch("r", "n", B), False), *fetch(B[:8], rid="s", prefetch_tokens_occupied=20)),
            *(Call(op.Prefetch("t", "n", B), False), do(op.Abort("s")), Call(op.Prefetch("t", "n", B), True)),
        ],
    ),
    "an-anchor-must-be-on-the-host": (
        with_storage(write_policy="write_back"),
        [
            *(*put(A, 4), match(A, run(4, 12), 0), Call(op.Prefetch("r", "n", B), False), evict(12, 12), poll()),
            *(Call(op.Prefetch("r", "n", B), True), Call(op.EvictHost(12), 0), poll(), Call(op.EvictHost(12), 12)),
        ],
    ),
    "an-abort-frees-no-page-under-a-read": (
        with_storage(),
        [
            *(*_READ_IN_FLIGHT, do(op.Abort("r"), prefetch_tokens_occupied=0), poll(), poll(host_available_size=20)),
            *(do(op.Hold([])), poll(queues=queues(releases=3)), poll(host_available_size=32, tree=[])),
        ],
    ),
    "what-was-computed-meanwhile-is-freed": (
        with_storage(),
        [*_FETCHING, poll(), *put(A[:8], 4, host_available_size=12), poll(host_available_size=20), done(4)],
    ),
    "a-rest-below-a-node-with-no-host-copy-is-dropped": (
        with_storage(host_size=12),
        [*_FETCHING, poll(), *put(A[:8], 4), poll(queues=queues(releases=3)), done(0)],
    ),
    "best-effort-keeps-what-is-completed": (
        with_storage(size=520, host_size=520, prefetch_policy="best_effort", layer_num=1),
        [
            *(*only_stored(_LONG), *fetch(_LONG), poll(queues=queues(reads=3)), do(op.CheckEvents({"reads": 1}))),
            *(done(512), poll(queues=queues(releases=2)), *load(_LONG[:512], 4)),
        ],
    ),
    "a-prefix-of-three-reads-comes-back-whole": (
        with_storage(size=1040, host_size=1040, layer_num=1),
        [*only_stored(_LONGER), *fetch(_LONGER), poll(queues=queues(reads=4)), poll(), done(1040), *load(_LONGER, 4)],
    ),
    "best-effort-revokes-before-the-lookup-is-handled": (
        with_storage(prefetch_policy="best_effort"),
        [*_FETCHING, done(0, prefetch_tokens_occupied=0), poll(host_available_size=32, queues=queues())],
    ),
    "the-timeout-grows-with-the-tokens-found": (
        with_storage(prefetch_policy="timeout", timeout_rule="scaled", stop_rule="any_rank"),
        [*_READ_IN_FLIGHT, do(op.AdvanceClock(1 + 12 / 4096)), waiting(), do(op.AdvanceClock(2**-20)), done(0)],
    ),
    "one-ranks-timeout-stops-all": (
        with_storage(prefetch_policy="timeout", stop_rule="any_rank"),
        [*_READ_IN_FLIGHT, waiting(), do(op.SetPeer({"may_wait": 0})), done(0)],
    ),
    "ranks-take-the-least-found-and-the-least-read": (
        with_storage(),
        [*_FETCHING, do(op.SetPeer({"found": 8, "completed": 4})), poll(host_available_size=24), poll(), done(4)],
    ),
    "namespaces-share-pages": (with_storage(), [*only_stored(A, "a"), *fetch(A, "b"), poll(), poll(), done(12)]),
    "separate-namespaces-share-none": (
        with_storage(separate_namespaces=True),
        [*only_stored(A, "a"), *fetch(A, "b"), poll(), done(0), *fetch(A, "a"), poll(), poll(), done(12)],
    ),
    "a-reset-waits-for-work-in-flight": (
        with_storage(),
        [
            *(*_READ_IN_FLIGHT, do(op.Hold(["reads", "writes"])), *put(B, 4, in_flight=in_flight(reads=1, writes=1))),
            do(op.Reset(), in_flight=in_flight(), queues=queues(), host_available_size=32, tree=[]),
            *(done(0, prefetch_tokens_occupied=0), *fetch(A), do(op.Hold([])), poll(), poll(), done(12)),
        ],
    ),
}

_STORING = [*put(A, 4), poll(storage_pages=0)]
_LOWER = node(8, run(12, 4), run(8, 4), stored=False)

FIRST_RELEASE: dict[str, Story] = {
    "an-abort-overtakes-a-revoke": (
        with_storage(prefetch_rule="slots_first", host_size=64),
        [
            *(*fetch(A, host_available_size=52), poll(), do(op.Abort("r"), prefetch_tokens_occupied=0)),
            *(poll(), poll(host_available_size=64, prefetch_tokens_occupied=0)),
        ],
    ),
    "a-later-hit-stores-a-node-once": (
        with_storage(store_rule="later_hit"),
        [
            *(*_STORING, *put(A, 16, storage_pages=3), poll(tree=[node(0, run(4, 12), run(0, 12), stored=True)])),
            *put(A, 16, queues=queues()),
        ],
    ),
    "a-partial-acknowledgement-splits-the-node": (
        with_storage(store_rule="later_hit"),
        [
            *(*_STORING, do(op.SetStorage(room=2)), *put(A, 16)),
            poll(tree=[node(0, run(4, 8), run(0, 8), stored=True), _LOWER]),
            *(do(op.SetStorage()), *put(A, 16, storage_pages=3, queues=queues(backups=1))),
        ],
    ),
    "an-acknowledgement-is-the-least-of-the-ranks": (
        with_storage(store_rule="later_hit"),
        [
            *(*_STORING, do(op.SetPeer({"stored": 0})), *put(A, 16)),
            poll(tree=[node(0, run(4, 12), run(0, 12), stored=False)]),
            *(do(op.SetPeer({"stored": 8})), *put(A, 16)),
            poll(tree=[node(0, run(4, 8), run(0, 8), stored=True), _LOWER]),
        ],
    ),
    "slots-come-first-and-a-revoke-has-a-queue": (
        with_storage(prefetch_rule="slots_first", host_size=48),
        [
            *(*fetch(A, host_available_size=36), Call(op.Prefetch("s", "n", B), False)),
            *(poll(queues=queues(revokes=1)), waiting(), poll(queues=queues(revokes=0, releases=3))),
            *(done(0), poll(host_available_size=48)),
        ],
    ),
    "with-no-slots-nothing-starts": (
        with_storage(prefetch_rule="slots_first", host_size=48),
        [do(op.SetPeer({"host_room": 8})), match(A, [], 0), Call(op.Prefetch("r", "n", A), False)],
    ),
    "the-timeout-is-three-seconds": (
        with_storage(prefetch_policy="timeout", timeout_rule="flat"),
        [*_READ_IN_FLIGHT, do(op.AdvanceClock(3)), waiting(), do(op.AdvanceClock(2**-20)), done(0)],
    ),
    "all-ranks-must-stop-and-keep-the-least": (
        with_storage(prefetch_policy="timeout", stop_rule="all_ranks"),
        [
            *(*_FETCHING, poll(), poll(tree=[]), do(op.SetPeer({"may_stop": 0})), do(op.AdvanceClock(9)), waiting()),
            *(do(op.SetPeer({"completed": 8})), done(8, queues=queues(releases=1))),
        ],
    ),
    "wait-complete-needs-no-least-length": (
        with_storage(stop_rule="all_ranks"),
        [*_FETCHING, do(op.SetPeer({"completed": 4})), poll(), waiting(), poll(), done(12)],
    ),
    "wait-complete-ends-when-a-rank-loses-a-page": (
        with_storage(stop_rule="all_ranks"),
        [*_FETCHING, do(op.SetPeer({"completed": 4, "read_all": 0})), poll(), poll(), done(4)],
    ),
}
"""Each shows one of 0.5.0rc1's rules."""
