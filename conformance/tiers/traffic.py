"""Seeded traffic on pools that are too small for it, with jobs held, pages lost and another rank that lags."""

from collections.abc import Hashable
from random import Random
from typing import Any

from kvconform.conformance.caches.observations import shape_of
from kvconform.conformance.kit import SLOT_16, Do, Space, Weights, weighted
from kvconform.conformance.tiers import moves
from kvconform.conformance.tiers import operations as op
from kvconform.contract.caches.configs import EVICTION_POLICIES
from kvconform.contract.tiers import LANES
from kvconform.contract.tiers.configs import OPTIONS, POLICIES, TieredConfig
from kvconform.engine.component import Component
from kvconform.engine.scenario import Move, Scenario, Session

FIRST_RULES: dict[str, Any] = {name: values[1] for name, values in OPTIONS.items()}


def small_config(
    page_size: int = 4, host_blocks: int = 16, config_type: type[TieredConfig] = TieredConfig, **fields: Any
) -> TieredConfig:
    """The device holds 10 blocks."""
    block = max(page_size, 4)
    sizes = {"size": 10 * block, "host_size": host_blocks * block, "prefetch_threshold": 2 * block}
    return config_type(**{"page_size": page_size, "storage": True, **sizes, **fields})


class Prompts:
    """Draws moves on a few prompts that share prefixes."""

    def __init__(self, random: Random, config: TieredConfig) -> None:
        self._random, self._config, self._block = random, config, max(config.page_size, 4)
        self.prompts: list[tuple[list[int], str | None]] = []
        for _ in range(7):
            stem, namespace = random.choice([([], None), ([], "a"), *self.prompts])
            path = stem[: random.randint(0, 4)] + random.choices(range(3), k=6)
            self.prompts.append((path[: random.randint(4, 7)], namespace))

    def draw(self, weights: Weights, count: int) -> list[Move]:
        return weighted(self._random, weights, count)

    def opening(self) -> list[Move]:
        """Prompts that are only in storage, so that the first prefetches find something."""
        twice = [moves.Serve(*prompt) for prompt in self.prompts[:3] for _ in range(self._hits_to_store())]
        flush = [Do(op.Evict(self._config.size))] * (self._config.write_policy == "write_back")
        served = [step for serve in twice for step in (serve, *flush, Do(op.CheckEvents()))]
        return [*served, moves.Drain()] if self._config.storage else []

    def _hits_to_store(self) -> int:
        selective = self._config.write_policy == "write_through_selective"
        return (3 if selective else 1) + (self._config.store_rule == "later_hit")

    def calls(self) -> Weights:
        """What a scheduler does, and so the same on every rank."""
        random = self._random
        weights: Weights = {
            self._serve: 10,
            lambda: moves.Read(*self._prompt()): 2,
            moves.Unlock: 2,
            lambda: Do(op.CheckEvents()): 9,
            lambda: Do(op.Evict(self._amount())): 4,
            lambda: Do(op.EvictHost(self._amount())): 2,
        }
        if self._config.storage:
            weights[lambda: moves.Fetch(*self._prompt(), polls=random.randrange(3))] = 7
            weights[lambda: moves.Progress(random.randrange(3), abort=random.random() < 0.15)] = 5
        return weights

    def mishaps(self) -> Weights:
        """What happens to one rank alone."""
        random = self._random
        weights: Weights = {
            lambda: Do(op.Hold(random.sample(LANES, random.choice([0, 1, 1, 2, 5])))): 3,
            lambda: Do(op.Finish(random.choice(LANES), random.randint(1, 3))): 3,
        }
        if self._config.storage:
            weights[lambda: Do(op.AdvanceClock(random.choice([0.25, 1, 1 + self._block / 1024, 3.5])))] = 2
            weights[lambda: moves.LosePage(random.randrange(99), torn=random.random() < 0.3)] = 1
            weights[lambda: Do(op.SetStorage(random.choice([None, None, None, 2]), random.random() < 0.1))] = 0.7
        return weights

    def peer(self) -> Weights:
        random, page = self._random, self._config.page_size
        lengths: list[Any] = ["host_room", "device_room", "stored", "found", "completed"]
        verdicts: list[Any] = ["may_prefetch", "may_wait", "may_stop", "read_all"]
        queues: list[Any] = [*LANES, "revokes", "releases"]
        return {
            lambda: Do(op.CheckEvents({name: random.randrange(2) for name in random.sample(queues, 3)})): 3,
            lambda: Do(op.SetPeer({random.choice(lengths): self._amount() // 2 // page * page})): 0.7,
            lambda: Do(op.SetPeer({random.choice(verdicts): 0})): 0.4,
            lambda: Do(op.SetPeer({})): 2,
        }

    def _prompt(self) -> tuple[list[int], str | None]:
        path, namespace = self._random.choice(self.prompts)
        return path[: self._random.choice([9, 9, self._random.randint(1, len(path))])], namespace

    def _amount(self) -> int:
        return self._random.randrange(8 * self._block)

    def _serve(self) -> Move:
        random = self._random
        return moves.Serve(
            *self._prompt(),
            load=random.random() < 0.8,
            layers_read=random.randint(0, self._config.layer_num),
            priority=random.randint(-1, 2),
            chunked=random.random() < 0.1,
            keep_lock=random.random() < 0.1,
        )


def draw(component: Component, random: Random, length: int, any_config: bool = False, **fields: Any) -> Scenario:
    config = small_config(**_any_config(random) if any_config else fields)
    prompts = Prompts(random, config)
    weights = prompts.calls() | prompts.mishaps() | prompts.peer() | {moves.Restart: 0.1}
    steps = [*prompts.opening(), *prompts.draw(weights, length), Do(op.SetPeer({})), moves.Drain()]
    return Scenario(component, config, steps, fill=random.getrandbits(16))


def draw_large(component: Component, random: Random, length: int, page_size: int, **fields: Any) -> Scenario:
    """A locked prompt takes the low slots of the device and of the host, so the traffic's lie past those."""
    blocks = SLOT_16 // max(page_size, 4)
    config = small_config(
        page_size,
        16 + blocks,
        size=SLOT_16 + 10 * max(page_size, 4),
        storage=False,
        layer_num=1,
        layout="page_first_direct",
        **fields,
    )
    first, second = Prompts(random, config).prompts[:2]
    steps = [moves.Serve([2] * blocks, keep_lock=True), moves.Serve(*first), moves.Settle(), Do(op.Evict(config.size))]
    return Scenario(component, config, [*steps, moves.Serve(*second), moves.Serve(*first, layers_read=1)], fill=0)


def space(component: Component, **fields: Any) -> Space:
    """Two prompts share a block, and the first starts in storage alone. Background jobs end only at a move."""
    config = small_config(host_blocks=4, layer_num=1, layout="page_first_direct", **fields)
    first, second = [0, 0], [0, 1]
    stored = [moves.Serve(first), Do(op.Evict(config.size)), moves.Drain(), Do(op.Hold([*LANES]))]
    steps = [
        moves.Restart(),
        moves.Serve(first, layers_read=1),
        moves.Serve(second),
        moves.Fetch(first),
        moves.Progress(),
    ]
    steps += [moves.FinishJobs(), Do(op.Evict(config.size)), Do(op.EvictHost(config.host_size))]
    return Space(component, config, steps, 0, state=_state, opening=stored, closing=[moves.Drain()])


def _state(session: Session) -> Hashable:
    waiting = (tuple(session.state[name].values()) for name in ("queues", "in_flight"))
    counts = {name: value for name, value in session.state.items() if name != "storage_checksum"}
    return shape_of(counts), *waiting, len(session.memory(moves.Holdings).prefetches)


def _any_config(random: Random) -> dict[str, Any]:
    fields: dict[str, Any] = {name: random.choice(values) for name, values in (POLICIES | OPTIONS).items()}
    flags = ("need_sort", "is_eagle", "separate_namespaces", "debug")
    fields |= {name: random.random() < 0.3 for name in flags} | {"eviction_policy": random.choice(EVICTION_POLICIES)}
    return fields | {"page_size": random.choice([1, 2, 4, 16]), "host_blocks": random.choice([6, 12, 16, 24])}
