"""The request table of models with Mamba layers: its traffic, sweeps and illegal calls."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from random import Random
from typing import Any

from kvconform.conformance.allocators.mamba import BeginReserve, EndReserve, ToggleReserve
from kvconform.conformance.kit import (
    SLOT_16,
    Bounds,
    Do,
    Examples,
    Family,
    Options,
    Search,
    Space,
    Traffic,
    Variant,
    Weights,
    past_16_bits,
    past_32_bits,
    weighted,
)
from kvconform.conformance.pools.hybrid_table import moves, stories
from kvconform.conformance.pools.hybrid_table import operations as op
from kvconform.conformance.pools.hybrid_table.components import HYBRID
from kvconform.conformance.pools.moves import HUGE
from kvconform.conformance.pools.req_to_token import moves as table_moves
from kvconform.conformance.pools.req_to_token import operations as table
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig
from kvconform.engine.component import Component, Operation
from kvconform.engine.scenario import Call, Case, Move, Scenario, Step

_TRACKED: dict[str, Any] = {"enable_mamba_extra_buffer": True}
_LAZY = _TRACKED | {"enable_mamba_extra_buffer_lazy": True}
_MODES: dict[str, dict[str, Any]] = {
    "untracked": {},
    "tracked": _TRACKED,
    "tracked-no-overlap": _TRACKED | {"enable_overlap_schedule": False},
    "lazy": _LAZY,
    "lazy-no-overlap": _LAZY | {"enable_overlap_schedule": False},
}


def _sweeps() -> Iterator[Case]:
    examples = Examples(HYBRID, {"size": 2, "max_context_len": 1, "mamba_size": 6}, fill=0)
    steps: list[Move] = []
    for taken, reserved in product(range(6), (0, 1, 3)):
        steps += [moves.Reset(), moves.Cache(taken), ToggleReserve(reserved), moves.Admit([0, 1])]
    for name, mode in _MODES.items():
        yield examples.sweep(f"last-slots-{name}", *steps, level="standard" if name == "tracked" else "deep", **mode)
    # These rows fit no tile evenly, and this model has no temporal state.
    wide: dict[str, Any] = {"mamba_layer_ids": (1, 4), "conv_shapes": ((343, 3),), "temporal_shape": (0, 2)}
    steps = [moves.Overwrite(5, 0), moves.Overwrite(9, 1, through_host=True), moves.Overwrite(0, 0), moves.LookUp(1)]
    yield examples.sweep("wide-states", *steps, size=1, mamba_size=9, **wide)


def _draw(component: Component, random: Random, length: int, **fields: Any) -> Scenario:
    size, start_layer = random.randint(2, 5), random.randrange(3)
    drawn: dict[str, Any] = {
        "mamba_size": size * random.randint(2, 4) if fields.get("enable_mamba_extra_buffer") else size + 2,
        "mamba_layer_ids": tuple(sorted(random.sample(range(start_layer, 9), random.randint(1, 2)))),
        "conv_shapes": ((5, 3), (2, 1))[: random.randint(1, 2)],
        "conv_dtype": random.choice(["bfloat16", "float16"]),
        "temporal_shape": (2, 3, 2),
        "temporal_dtype": random.choice(["float32", "bfloat16"]),
    }
    config = HybridReqToTokenConfig(size=size, max_context_len=4, start_layer=start_layer, **drawn | fields)
    request = partial(random.randint, 0, size)
    weights: Weights = {
        lambda: moves.Admit(random.sample(range(size + 1), random.randint(1, 2))): 8,
        lambda: moves.Finish(request(), random.choice([None, 0, 1]), random.random() < 0.15): 10,
        lambda: moves.Donate(request()): 3,
        lambda: moves.ToggleSecondTrack(request()): 5,
        lambda: moves.Cache(random.randrange(3)): 1,
        lambda: moves.Evict(random.randrange(5)): 4,
        lambda: ToggleReserve(random.randrange(4)): 2,
        lambda: moves.Overwrite(random.randrange(4), random.randrange(99), random.random() < 0.4): 2,
        lambda: moves.Overwrite(random.randrange(3), random.randrange(99), clear=True): 1,
        lambda: moves.LookUp(random.randrange(2)): 1,
        lambda: table_moves.Prefill(request(), 0, 3): 0.5,
        moves.Reset: 0.3,
    }
    return Scenario(component, config, [*weighted(random, weights, length), moves.Drain()], random.randrange(1000))


def _at_the_end(component: Component, random: Random, _: int, mamba_size: int, temporal_shape: tuple[int]) -> Scenario:
    """Only the last states are free. A request takes some, and the last states are copied and cleared."""
    config = HybridReqToTokenConfig(
        size=1, max_context_len=1, mamba_size=mamba_size, temporal_shape=temporal_shape, **_TRACKED
    )
    steps = [
        Do(op.MambaAlloc(mamba_size - 9)),
        moves.Admit([0]),
        moves.Donate(0),
        moves.Finish(0, keep=0),
        moves.Admit([1]),
    ]
    steps += [moves.Overwrite(5, random.randrange(99), *how) for how in ((False, False), (True, False), (False, True))]
    return Scenario(component, config, [*steps, moves.Drain()], fill=0)


def _space(component: Component, **fields: Any) -> Space:
    """Requests are alike, so request 1 only has to take a row."""
    steps = [
        moves.Reset(),
        moves.Admit([0]),
        moves.Finish(0),
        moves.Finish(0, keep=0),
        moves.Finish(0, keeps_states=True),
    ]
    steps += [
        moves.Admit([1]),
        moves.Donate(0),
        moves.ToggleSecondTrack(0),
        moves.Evict(1),
        BeginReserve(1),
        EndReserve(),
    ]
    config = HybridReqToTokenConfig(size=2, max_context_len=1, mamba_size=5, **fields)
    return Space(component, config, steps, 0, state=moves.holders, closing=[moves.Drain()])


def _illegal() -> Iterator[Case]:
    # Request a has row 2 and slots 1, 2 and 3. Request b has nothing. The caller has slot 4.
    start = [*(Call(op.NewRequest(), name=name) for name in "ab"), Call(op.Admit(["a"])), Call(op.MambaAlloc(1))]
    wrong: dict[str, list[Operation | Step]] = {
        "wrong-request": [op.Admit(["b", "b"]), op.FreeStates("b"), op.SetTrack("b", 0, 4), op.Donate("b", 4)],
        "wrong-place": [op.FreeStates("a", 2), op.FreeStates("a", -1), op.SetTrack("a", 2, 4), op.SetTrack("a", 0, -1)],
        "wrong-slot": [*(op.Donate("a", slot) for slot in (0, 1, 2, 5, 9)), op.MambaFree([4, 5]), op.SlotsOfRows([3])],
        "wrong-states": [
            *(op.ClearStates(targets) for targets in ([0], [9], [1, 1])),
            *(op.CopyStates(*pair) for pair in (([9], [1]), ([1], [1]), ([1, 2], [3, 3]), ([1, 2], [3]))),
            *(op.CopyThroughHost([1, 2], [3]), op.CopyThroughHost([-1], [3]), op.ReadLayer(1)),
        ],
        "slot-freed-behind-a-request": [Call(op.MambaFree([2])), op.FreeStates("a"), op.Admit(["a"])],
        "tracking-without-a-row": [Call(table.Free("a")), op.FreeStates("a"), op.Donate("a", 4)],
    }
    examples = Examples(HYBRID, {"size": 2, "max_context_len": 1, "mamba_size": 8, **_TRACKED}, fill=0)
    read = Call(op.ReadRequest("a")), Call(op.ReadRequest("b"))
    yield from examples.but(opening=start, closing=[*read, moves.Drain()]).each_illegal(wrong)
    copies = [op.CopyThroughHost([*range(300)], [*range(301, 601)]), op.CopyStates([0, 600], [1, 2])]
    yield examples.edge("copies-from-slot-0-to-the-last", *copies, mamba_size=600, debug=True)
    emptied = Call(op.SetTrack("a", 0, -1)), op.Donate("a", 3), read[0]
    yield examples.illegal("donation-from-an-empty-place", *start, *emptied, **_LAZY)


_VARIANTS = {name: Variant("smoke" if name == "lazy" else "standard", 50, **mode) for name, mode in _MODES.items()}
_VARIANTS |= {f"{name}-long": Variant("deep", 1000, **mode) for name, mode in _MODES.items()}
_LARGE = past_16_bits(0, mamba_size=SLOT_16 + 1024, temporal_shape=(1,)) | past_32_bits(
    0, mamba_size=HUGE, temporal_shape=(1024,)
)
FAMILY = Family(
    [HYBRID],
    [stories.cases, _sweeps, _illegal],
    [
        Traffic(HYBRID, _draw, _VARIANTS, _VARIANTS["tracked"], options=Options(10)),
        Traffic(HYBRID, _at_the_end, {}, large=_LARGE),
    ],
    [
        Search(
            HYBRID,
            _space,
            Bounds(2, 2),
            Bounds(4, 6),
            {name: _MODES[name] for name in ("lazy", "tracked", "untracked")},
        )
    ],
)
