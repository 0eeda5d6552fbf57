"""Short stories with literal numbers. They bind the reference too."""

from collections.abc import Iterator

from kvconform.conformance.allocators.mamba import ReserveBegin, ReserveEnd
from kvconform.conformance.kit import Examples, step
from kvconform.conformance.pools.hybrid_table import operations as op
from kvconform.conformance.pools.hybrid_table.components import HYBRID
from kvconform.conformance.pools.req_to_token import operations as table
from kvconform.engine.scenario import Call, Case

_REQUESTS = [step(op.NewRequest(), name=request) for request in "abc"]
_HYBRID = Examples(HYBRID, {"size": 3, "max_context_len": 2}, _REQUESTS, fill=0)


def _has(request: str, row: int, slot: int, tracks: list[int] | None = None, last_track: int | None = None) -> Call:
    fields = {"row": row, "mamba_slot": slot, "needs_clear": True, "tracks": tracks}
    return step(op.ReadRequest(request), fields | {"next_track": 0 if tracks else None, "last_track": last_track})


def cases() -> Iterator[Case]:
    yield _HYBRID.story(
        "a-state-outlasts-its-row",
        step(op.Admit(["a", "b"]), [2, 3], mamba_slots=[0, 0, 1, 2], mamba_available_size=2),
        step(table.Free("a"), mamba_available_size=2),
        step(op.Admit(["a", "c"]), [1, 2], mamba_slots=[0, 1, 3, 2]),
        _has("a", row=1, slot=1),
        step(op.FreeStates("b"), available_size=0),
        step(op.MambaAlloc(2), [4, 2]),
        step(table.Clear(), mamba_slots=[0, 0, 0, 0], mamba_available_size=4),
        mamba_size=4,
    )
    yield _HYBRID.story(
        "too-few-states-take-no-row",
        step(op.Admit(["a", "b"]), None, free_slots=[1, 2, 3], req_generation=[0, 0, 0, 0], mamba_available_size=1),
        step(op.Admit(["b"]), [3]),
        mamba_size=1,
    )
    yield _HYBRID.story(
        "two-tracking-slots",
        step(op.Admit(["a", "b"]), [2, 3]),
        _has("b", row=3, slot=4, tracks=[5, 6], last_track=1),
        step(op.Admit(["c"]), None, available_size=1, mamba_available_size=1),
        step(op.MambaAlloc(1), [7]),
        step(op.Donate("a", 7), [3]),
        step(op.FreeStates("b", keep=0)),
        step(op.FreeStates("a")),
        step(op.MambaAlloc(5), [4, 6, 1, 2, 7]),
        enable_mamba_extra_buffer=True,
        mamba_size=7,
    )
    yield _HYBRID.story(
        "one-tracking-slot-without-overlap",
        step(op.Admit(["a"]), [3]),
        _has("a", row=3, slot=1, tracks=[2], last_track=0),
        step(op.FreeStates("a", keep=0), mamba_available_size=3),
        enable_mamba_extra_buffer=True,
        enable_overlap_schedule=False,
        mamba_size=4,
    )
    yield _HYBRID.story(
        "an-unused-place-is-not-freed",
        step(op.Admit(["a"]), [3], mamba_available_size=6),
        _has("a", row=3, slot=1, tracks=[2, -1], last_track=0),
        step(op.FreeStates("a"), mamba_available_size=8),
        enable_mamba_extra_buffer=True,
        enable_mamba_extra_buffer_lazy=True,
        mamba_size=8,
    )
    yield _HYBRID.story(
        "state-slots-come-from-the-reserve",
        step(ReserveBegin(3)),
        step(op.Admit(["a", "b"]), [2, 3], mamba_available_size=0),
        _has("b", row=3, slot=2, tracks=[6, 7], last_track=1),
        step(ReserveEnd(), mamba_available_size=1),
        enable_mamba_extra_buffer=True,
        mamba_size=7,
    )
