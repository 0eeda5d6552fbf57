"""Short stories with literal numbers. They bind the reference too."""

from collections.abc import Iterator

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.hisparse import joined
from kvconform.conformance.allocators.hisparse import operations as hisparse
from kvconform.conformance.allocators.hisparse.components import DSA, DSV4
from kvconform.conformance.allocators.stories import extend
from kvconform.conformance.kit import Examples, step
from kvconform.contract.allocators.hisparse import HiSparseConfig, HiSparseDsv4Config
from kvconform.engine.scenario import Case

_DSA = Examples(DSA, {"page_size": 4, "host_to_device_ratio": 2})
_DSV4 = Examples(DSV4, {"size": 96, "size_swa": 80, "page_size": 16, "size_hisparse": 16})
"""Logical pages 1 to 6 have 16 slots each, and device pages 1 to 4 have 4."""


def _slots(start: int, stop: int) -> list[int]:
    return list(range(start, stop))


def cases() -> Iterator[Case]:
    yield from _dsa_stories()
    yield from _dsv4_stories()
    yield from _joined_stories()


def _joined_stories() -> Iterator[Case]:
    yield Examples(DSA, joined.with_pool(HiSparseConfig(size=128, page_size=64))).story(
        "the-joined-pool-follows-the-mapping",
        step(hisparse.AllocLogicalOnly([0], [1], [-1]), [64], pool_hisparse_mapping=[]),
        step(extend(2), [128, 129], pool_hisparse_mapping=[[128, 64], [129, 65]]),
        step(op.Clear(), pool_hisparse_mapping=[]),
        step(extend(1), [64], pool_hisparse_mapping=[[64, 64]]),
        step(op.Free([64]), pool_hisparse_mapping=[]),
        level="standard",
    )
    window = [[slot, slot] for slot in range(256, 265)]
    config = HiSparseDsv4Config(size=512, size_swa=256, size_hisparse=64, page_size=256)
    yield Examples(DSV4, joined.with_pool(config)).story(
        "the-joined-pool-follows-both-mappings",
        step(extend(9), _slots(256, 265), pool_hisparse_mapping=[[64, 64], [65, 65]], pool_swa_mapping=window),
        step(op.Clear(), pool_hisparse_mapping=[], pool_swa_mapping=[]),
        step(extend(4), _slots(256, 260), pool_hisparse_mapping=[[64, 64]], pool_swa_mapping=window[:4]),
        step(op.Free(_slots(256, 260)), pool_hisparse_mapping=[], pool_swa_mapping=[]),
        level="standard",
    )


def _dsa_stories() -> Iterator[Case]:
    yield _DSA.story(
        "a-request-from-prefill-to-release",
        step(hisparse.AllocLogicalOnly([0], [1], [-1]), [4], hisparse_mapping=[], size=32, compress_ratio=1),
        step(extend(3), [8, 9, 10], hisparse_mapping=[[8, 4], [9, 5], [10, 6]], available_size=12),
        step(hisparse.LastCompressed([10, -1]), [10, -1]),
        step(hisparse.LastOnDevice([10, 4, -1]), [6, 0, -1]),
        step(hisparse.AllocBuffer([8, 9, 10], 8), _slots(4, 12), hisparse_mapping=[]),
        step(op.AllocDecode([4], [10]), [11]),
        step(op.AllocDecode([5], [11]), [12], logical_available_size=20, hisparse_available_size=8),
        step(hisparse.FreeBuffer([0, *_slots(4, 12)]), hisparse_available_size=16),
        step(op.Free([4, *_slots(8, 13)]), logical_available_size=32, hisparse_available_size=16),
        size=16,
    )
    yield _DSA.story(
        "a-long-row-gives-up-its-surplus",
        step(extend(13), _slots(4, 17), available_size=0),
        step(extend(1), None, logical_available_size=16),
        step(hisparse.AllocBuffer(_slots(4, 17), 4), [4, 5, 6, 7], hisparse_available_size=12),
        step(extend(1), [20], hisparse_mapping=[[20, 8]]),
        step(hisparse.FreeHiSparse([20]), hisparse_mapping=[], hisparse_available_size=12),
        size=16,
    )
    yield _DSA.story(
        "a-refused-alloc-reorders-the-logical-pool",
        step(op.Alloc(2), [1, 2]),
        step(hisparse.AllocLogicalOnly([0], [1], [-1]), [3]),
        step(op.Free([3])),
        step(op.Free([1])),
        step(op.Free([2]), hisparse_mapping=[]),
        step(op.Alloc(4), None, logical_available_size=6),
        step(op.Alloc(2), [1, 2], hisparse_mapping=[[1, 2], [2, 1]]),
        page_size=1,
        size=3,
    )
    yield _DSA.story(
        "groups-have-no-effect",
        step(extend(2), [4, 5]),
        step(op.GroupBegin()),
        step(op.Free([4, 5]), available_size=4, hisparse_mapping=[]),
        size=4,
    )
    yield _DSA.story(
        "a-buffer-keeps-every-page-that-it-uses",
        step(extend(8), _slots(4, 12)),
        step(hisparse.AllocBuffer(_slots(6, 12), 4), [6, 7, 8, 9], hisparse_available_size=8),
        step(extend(1), [12], hisparse_mapping=[[4, 4], [5, 5], [12, 12]]),
        size=16,
    )
    yield _DSA.story(
        "segments-that-share-a-page-leave-no-entry",
        step(extend(4), [4, 5, 6, 7]),
        step(op.FreeSegments([op.Piece([4, 5], 0), op.Piece([6, 7], 2)]), hisparse_mapping=[], available_size=16),
        free_rule="anywhere",
        size=16,
    )


def _dsv4_stories() -> Iterator[Case]:
    yield _DSV4.story(
        "a-request-from-prefill-to-release",
        step(extend(3), [16, 17, 18], hisparse_mapping=[], available_size=64, hisparse_page_size=4, size=80),
        step(op.AllocExtend([3], [9], [18]), _slots(19, 25), hisparse_mapping=[[4, 4], [5, 5]], full_available_size=48),
        step(hisparse.LastCompressed([24, 23, 22, -1]), [5, 5, 4, -1]),
        step(hisparse.LastOnDevice([24, -1]), [5, -1]),
        step(hisparse.AllocBuffer([4, 5], 8), _slots(4, 12), hisparse_mapping=[]),
        step(op.AllocDecode([10], [24]), [25], hisparse_available_size=8),
        step(hisparse.FreeBuffer(_slots(4, 12))),
        step(op.Free(_slots(16, 26)), logical_available_size=80, hisparse_available_size=16, swa_mapping=[]),
    )
    yield _DSV4.story(
        "the-newest-token-keeps-its-page",
        step(extend(56), _slots(16, 72), hisparse_available_size=0),
        step(hisparse.AllocBuffer(_slots(4, 18), 8), [4, 5, 6, 7, 17, 9, 10, 11], hisparse_available_size=4),
        step(hisparse.FreeBuffer([4, 5, 6, 7, 17, 9, 10, 11]), hisparse_available_size=16),
    )
    yield _DSV4.story(
        "the-swap-comes-after-the-padding",
        step(extend(8), _slots(16, 24)),
        step(hisparse.AllocBuffer([4, 5], 4), [5, 4, 6, 7]),
    )
    yield _DSV4.story(
        "a-free-releases-the-device-pages",
        step(extend(16), _slots(16, 32), hisparse_available_size=12),
        step(op.Free(_slots(16, 32)), hisparse_available_size=16, hisparse_mapping=[]),
    )
    yield _DSV4.story(
        "free-full-releases-the-device-pages",
        step(extend(4, 4, 4), [16, 17, 18, 19, 32, 33, 34, 35, 48, 49, 50, 51]),
        step(op.FreeSwa([16, 48])),
        step(op.FreeFull([16, 17, 18, 19]), hisparse_available_size=8, hisparse_mapping=[[8, 8], [12, 12]]),
        step(op.GroupBegin()),
        step(op.FreeFullSegments([op.Piece([48, 49, 50, 51], 0)]), hisparse_available_size=8),
        step(op.Free([32, 33, 34, 35])),
        step(op.GroupEnd(), hisparse_mapping=[]),
        step(extend(4, 4), [48, 49, 50, 51, 32, 33, 34, 35], hisparse_mapping=[[8, 8], [12, 12]]),
        free_rule="page_start",
    )
    yield _DSV4.story(
        "a-tail-takes-no-device-slot",
        step(op.AllocExtendSwaTail([0], [17], [-1], 1), _slots(16, 33), swa_mapping=[[32, 16]], hisparse_mapping=[]),
        step(op.Translate([31, 32, -1]), [0, 16, -1]),
    )
    yield _DSV4.story(
        "a-group-holds-only-the-frees-of-rows",
        step(extend(4, 4), [16, 17, 18, 19, 32, 33, 34, 35], hisparse_mapping=[[4, 4], [8, 8]]),
        step(op.GroupBegin()),
        step(hisparse.FreeCompressed([4]), hisparse_available_size=12),
        step(op.FreeSwa([16]), swa_available_size=64),
        step(op.FreeFull([16])),
        step(op.Free([32, 33, 34, 35]), hisparse_mapping=[[8, 8]], swa_available_size=64),
        step(op.GroupEnd(), hisparse_mapping=[], logical_available_size=80, hisparse_available_size=16),
        step(extend(4, 4), [16, 17, 18, 19, 32, 33, 34, 35], hisparse_mapping=[[4, 8], [8, 4]]),
    )
