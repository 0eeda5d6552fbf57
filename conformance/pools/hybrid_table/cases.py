"""This family's part of the catalog."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from random import Random
from typing import Any

import msgspec

from kvconform.conformance.allocators import operations as slots
from kvconform.conformance.allocators.illegal import refused
from kvconform.conformance.allocators.moves import Finish, Reserve
from kvconform.conformance.pools.hybrid_table import moves, stories
from kvconform.conformance.pools.hybrid_table import operations as op
from kvconform.conformance.pools.hybrid_table.components import HYBRID, MAMBA
from kvconform.conformance.pools.req_to_token import moves as table_moves
from kvconform.conformance.pools.req_to_token import operations as table
from kvconform.contract.allocators.mamba import MambaConfig
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig
from kvconform.engine.component import Operation
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Call, Case, Level, Move, Scenario, Step

COMPONENTS = [MAMBA, HYBRID]

_TRACKED = {"enable_mamba_extra_buffer": True}
_LAZY = _TRACKED | {"enable_mamba_extra_buffer_lazy": True}
_MODES: dict[str, dict[str, Any]] = {
    "untracked": {},
    "tracked": _TRACKED,
    "tracked-no-overlap": _TRACKED | {"enable_overlap_schedule": False},
    "lazy": _LAZY,
    "lazy-no-overlap": _LAZY | {"enable_overlap_schedule": False},
}


def cases() -> Iterator[Case]:
    for kind in (stories.cases, _sweeps, _traffic, _illegal):
        yield from kind()


def _sweeps() -> Iterator[Case]:
    steps: list[Move] = []
    for reserved, first, second in product(range(5), range(3), range(1, 3)):
        steps += [moves.ToggleReserve(reserved), Reserve(0, first), Reserve(1, second), moves.ToggleReserve(0)]
        steps.append(Finish([1, 0]))
    yield Case.fixed("sweep/reserves", "standard", Scenario(MAMBA, MambaConfig(size=3), [*steps, moves.Drain()]))
    for name, mode in _MODES.items():
        steps = []
        for taken, reserved in product(range(6), (0, 1, 3)):
            steps += [moves.Reset(), moves.Cache(taken), moves.ToggleReserve(reserved), moves.Admit([0, 1])]
        config = HybridReqToTokenConfig(size=2, max_context_len=1, mamba_size=6, **mode)
        level: Level = "standard" if name == "tracked" else "deep"
        yield Case.fixed(f"sweep/last-slots-{name}", level, Scenario(HYBRID, config, steps, fill=0))
    # Rows that fit no tile evenly, and a model with no temporal state.
    config = HybridReqToTokenConfig(
        size=1, max_context_len=1, mamba_size=9, mamba_layer_ids=(1, 4), conv_shapes=((343, 3),), temporal_shape=(0, 2)
    )
    steps = [moves.Overwrite(5, 0), moves.Overwrite(9, 1, through_host=True), moves.Overwrite(0, 0), moves.LookUp(1)]
    yield Case.fixed("sweep/wide-states", "standard", Scenario(HYBRID, config, steps, fill=0))


def _draw(random: Random, weights: dict[Callable[[], Move], float], length: int) -> list[Move]:
    return [*(make() for make in random.choices(list(weights), list(weights.values()), k=length)), moves.Drain()]


def _slot_traffic(length: int, form: IndexForm, random: Random) -> Scenario:
    weights: dict[Callable[[], Move], float] = {
        lambda: Reserve(random.randrange(5), random.choice([0, 1, 1, 1, 2, 3])): 10,
        lambda: Finish(random.sample(range(5), 2), random.randrange(9)): 3,
        lambda: moves.ToggleReserve(random.randrange(6)): 4,
        moves.Reset: 0.3,
    }
    return Scenario(MAMBA, MambaConfig(size=random.randint(4, 12)), _draw(random, weights, length), indices=form)


def _table_traffic(mode: dict[str, Any], length: int, form: IndexForm, random: Random) -> Scenario:
    size, start_layer = random.randint(2, 5), random.randrange(3)
    config = HybridReqToTokenConfig(
        size=size,
        max_context_len=4,
        mamba_size=size * random.randint(2, 4) if mode else size + 2,
        mamba_layer_ids=tuple(sorted(random.sample(range(start_layer, 9), random.randint(1, 2)))),
        start_layer=start_layer,
        conv_shapes=((5, 3), (2, 1))[: random.randint(1, 2)],
        conv_dtype=random.choice(["bfloat16", "float16"]),
        temporal_shape=(2, 3, 2),
        temporal_dtype=random.choice(["float32", "bfloat16"]),
        **mode,
    )
    request = partial(random.randint, 0, size)
    weights: dict[Callable[[], Move], float] = {
        lambda: moves.Admit(random.sample(range(size + 1), random.randint(1, 2))): 8,
        lambda: moves.Finish(request(), random.choice([None, 0, 1]), random.random() < 0.15): 10,
        lambda: moves.Donate(request()): 3,
        lambda: moves.ToggleSecondTrack(request()): 5,
        lambda: moves.Cache(random.randrange(3)): 1,
        lambda: moves.Evict(random.randrange(5)): 4,
        lambda: moves.ToggleReserve(random.randrange(4)): 2,
        lambda: moves.Overwrite(random.randrange(4), random.randrange(99), random.random() < 0.4): 2,
        lambda: moves.Overwrite(random.randrange(3), random.randrange(99), clear=True): 1,
        lambda: moves.LookUp(random.randrange(2)): 1,
        lambda: table_moves.Prefill(request(), 0, 3): 0.5,
        moves.Reset: 0.3,
    }
    return Scenario(HYBRID, config, _draw(random, weights, length), random.randrange(1000), form)


def _traffic() -> Iterator[Case]:
    plain = IndexForm()
    forms = {"int32-slots": IndexForm(slot_dtype="int32"), "strided-indices": IndexForm(stride=3)}
    yield Case(f"{MAMBA.name}/traffic/mixed", "smoke", partial(_slot_traffic, 60, plain))
    yield Case(f"{MAMBA.name}/traffic/long", "deep", partial(_slot_traffic, 3000, plain))
    for name, form in forms.items():
        yield Case(f"{MAMBA.name}/traffic/{name}", "standard", partial(_slot_traffic, 60, form))
        yield Case(f"{HYBRID.name}/traffic/{name}", "standard", partial(_table_traffic, _TRACKED, 50, form))
    for name, mode in _MODES.items():
        level: Level = "smoke" if name == "lazy" else "standard"
        yield Case(f"{HYBRID.name}/traffic/{name}", level, partial(_table_traffic, mode, 50, plain))
        yield Case(f"{HYBRID.name}/traffic/{name}-long", "deep", partial(_table_traffic, mode, 1000, plain))


def _illegal() -> Iterator[Case]:
    config = MambaConfig(size=4, debug=True)
    wrong_slots = [slots.Free([1, 1]), slots.Free([1, 3]), slots.Free([0]), slots.Free([5]), slots.Alloc(-1)]
    yield refused("wrong-slots", MAMBA, config, [slots.Alloc(2)], [*wrong_slots, op.ReserveBegin(-1)], moves.Drain)
    yield refused("in-a-group", MAMBA, config, [op.ReserveBegin(2)], [slots.Free([1]), op.ReserveBegin(1)], moves.Drain)

    # Request a has row 2 and slots 1, 2 and 3. Request b has nothing. The caller has slot 4.
    start = [*(Call(op.NewRequest(), name=name) for name in "ab"), Call(op.Admit(["a"])), Call(op.MambaAlloc(1))]
    wrong: dict[str, list[Operation]] = {
        "wrong-request": [op.Admit(["b", "b"]), op.FreeStates("b"), op.SetTrack("b", 0, 4), op.Donate("b", 4)],
        "wrong-place": [op.FreeStates("a", 2), op.FreeStates("a", -1), op.SetTrack("a", 2, 4), op.SetTrack("a", 0, -1)],
        "wrong-slot": [*(op.Donate("a", slot) for slot in (0, 1, 2, 5, 9)), op.MambaFree([4, 5]), op.SlotsOfRows([3])],
        "wrong-states": [
            *(op.ClearStates(targets) for targets in ([0], [9], [1, 1])),
            *(op.CopyStates(*pair) for pair in (([9], [1]), ([1], [1]), ([1, 2], [3, 3]), ([1, 2], [3]))),
            *(op.CopyThroughHost([1, 2], [3]), op.CopyThroughHost([-1], [3]), op.ReadLayer(1)),
        ],
    }
    hybrid = HybridReqToTokenConfig(size=2, max_context_len=1, mamba_size=8, enable_mamba_extra_buffer=True, debug=True)
    scenarios = {name: (start, operations) for name, operations in wrong.items()}
    scenarios["slot-freed-behind-a-request"] = [*start, Call(op.MambaFree([2]))], [op.FreeStates("a"), op.Admit(["a"])]
    scenarios["tracking-without-a-row"] = [*start, Call(table.Free("a"))], [op.FreeStates("a"), op.Donate("a", 4)]
    for name, (before, operations) in scenarios.items():
        calls = [*before, *(Call(operation, illegal=True) for operation in operations)]
        steps: list[Step] = [*calls, Call(op.ReadRequest("a")), Call(op.ReadRequest("b")), moves.Drain()]
        yield Case.fixed(f"illegal/{name}", "standard", Scenario(HYBRID, hybrid, steps, fill=0))
    many = msgspec.structs.replace(hybrid, mamba_size=600)
    copies = [op.CopyThroughHost([*range(300)], [*range(301, 601)]), op.CopyStates([0, 600], [1, 2])]
    yield Case.fixed("edge/copies-from-slot-0-to-the-last", "standard", Scenario(HYBRID, many, [*map(Call, copies)], 0))
    lazy = msgspec.structs.replace(hybrid, enable_mamba_extra_buffer_lazy=True)
    emptied = [Call(op.SetTrack("a", 0, -1)), Call(op.Donate("a", 3), illegal=True), Call(op.ReadRequest("a"))]
    yield Case.fixed("illegal/donation-from-an-empty-place", "standard", Scenario(HYBRID, lazy, [*start, *emptied], 0))
