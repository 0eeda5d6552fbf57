"""Short stories with literal numbers. They bind the reference too."""

from collections.abc import Iterator
from typing import Any

from kvconform.conformance.allocators import operations as slots
from kvconform.conformance.allocators.stories import step
from kvconform.conformance.pools.hybrid_table import operations as op
from kvconform.conformance.pools.hybrid_table.components import HYBRID, MAMBA
from kvconform.conformance.pools.req_to_token import operations as table
from kvconform.contract.allocators.mamba import MambaConfig
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig
from kvconform.engine.scenario import Call, Case, Scenario


def _mamba(name: str, size: int, *steps: Call) -> Case:
    return Case.fixed(f"story/{name}", "smoke", Scenario(MAMBA, MambaConfig(size=size), steps))


def _hybrid(name: str, mamba_size: int, *steps: Call, **fields: Any) -> Case:
    """There are three rows, and the requests a, b and c."""
    config = HybridReqToTokenConfig(size=3, max_context_len=2, mamba_size=mamba_size, **fields)
    requests = [Call(op.NewRequest(), name=request) for request in "abc"]
    return Case.fixed(f"story/{name}", "smoke", Scenario(HYBRID, config, [*requests, *steps], fill=0))


def _has(request: str, row: int, slot: int, tracks: list[int] | None = None, last_track: int | None = None) -> Call:
    fields = {"row": row, "mamba_slot": slot, "needs_clear": True, "tracks": tracks}
    return step(op.ReadRequest(request), fields | {"next_track": 0 if tracks else None, "last_track": last_track})


def cases() -> Iterator[Case]:
    yield from _allocator_stories()
    yield from _table_stories()


def _allocator_stories() -> Iterator[Case]:
    yield _mamba(
        "freed-slots-go-to-the-back",
        4,
        step(slots.Alloc(3), [1, 2, 3], available_size=1, size=4),
        step(slots.Free([3, 1])),
        step(slots.Alloc(4), None),
        step(slots.Alloc(3), [4, 3, 1]),
    )
    yield _mamba(
        "only-single-slots-use-the-reserve",
        6,
        step(op.ReserveBegin(3), available_size=3),
        step(slots.Alloc(2), [4, 5]),
        step(slots.Alloc(1), [1], available_size=1),
        step(slots.Alloc(2), None),
        step(op.ReserveEnd(), available_size=3),
        step(op.ReserveBegin(4), available_size=3),
        step(slots.Alloc(1), [6]),
        step(op.ReserveEnd()),
        step(slots.Alloc(2), [2, 3]),
    )
    yield _mamba(
        "clear-drops-the-reserve",
        4,
        step(op.ReserveBegin(1)),
        step(slots.Clear(), available_size=4),
        step(slots.Alloc(1), [1]),
        step(slots.Alloc(1), [2]),
    )


def _table_stories() -> Iterator[Case]:
    yield _hybrid(
        "a-state-outlasts-its-row",
        4,
        step(op.Admit(["a", "b"]), [2, 3], mamba_slots=[0, 0, 1, 2], mamba_available_size=2),
        step(table.Free("a"), mamba_available_size=2),
        step(op.Admit(["a", "c"]), [1, 2], mamba_slots=[0, 1, 3, 2]),
        _has("a", row=1, slot=1),
        step(op.FreeStates("b"), available_size=0),
        step(op.MambaAlloc(2), [4, 2]),
        step(table.Clear(), mamba_slots=[0, 0, 0, 0], mamba_available_size=4),
    )
    yield _hybrid(
        "too-few-states-take-no-row",
        1,
        step(op.Admit(["a", "b"]), None, free_slots=[1, 2, 3], req_generation=[0, 0, 0, 0], mamba_available_size=1),
        step(op.Admit(["b"]), [3]),
    )
    yield _hybrid(
        "two-tracking-slots",
        7,
        step(op.Admit(["a", "b"]), [2, 3]),
        _has("b", row=3, slot=4, tracks=[5, 6], last_track=1),
        step(op.Admit(["c"]), None, available_size=1, mamba_available_size=1),
        step(op.MambaAlloc(1), [7]),
        step(op.Donate("a", 7), [3]),
        step(op.FreeStates("b", keep=0)),
        step(op.FreeStates("a")),
        step(op.MambaAlloc(5), [4, 6, 1, 2, 7]),
        enable_mamba_extra_buffer=True,
    )
    yield _hybrid(
        "one-tracking-slot-without-overlap",
        4,
        step(op.Admit(["a"]), [3]),
        _has("a", row=3, slot=1, tracks=[2], last_track=0),
        step(op.FreeStates("a", keep=0), mamba_available_size=3),
        enable_mamba_extra_buffer=True,
        enable_overlap_schedule=False,
    )
    yield _hybrid(
        "an-unused-place-is-not-freed",
        8,
        step(op.Admit(["a"]), [3], mamba_available_size=6),
        _has("a", row=3, slot=1, tracks=[2, -1], last_track=0),
        step(op.FreeStates("a"), mamba_available_size=8),
        enable_mamba_extra_buffer=True,
        enable_mamba_extra_buffer_lazy=True,
    )
    yield _hybrid(
        "state-slots-come-from-the-reserve",
        7,
        step(op.ReserveBegin(3)),
        step(op.Admit(["a", "b"]), [2, 3], mamba_available_size=0),
        _has("b", row=3, slot=2, tracks=[6, 7], last_track=1),
        step(op.ReserveEnd(), mamba_available_size=1),
        enable_mamba_extra_buffer=True,
    )
