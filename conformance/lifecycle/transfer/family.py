"""Prefill/decode transfer: its sweeps and its traffic."""

from collections.abc import Iterator
from itertools import product
from random import Random
from typing import Any

from kvconform.conformance.kit import SLOT_16, Do, Family, Options, Traffic, Variant, Weights, past_16_bits, weighted
from kvconform.conformance.lifecycle.transfer import moves, stories
from kvconform.conformance.lifecycle.transfer import operations as op
from kvconform.conformance.lifecycle.transfer.components import TRANSFER
from kvconform.conformance.lifecycle.transfer.stories import EXAMPLES
from kvconform.contract.lifecycle.transfer import ROLES, TransferConfig
from kvconform.engine.component import Component
from kvconform.engine.scenario import Case, Level, Move, Scenario


def _scattered(random: Random, count: int) -> list[int]:
    """Gives pages with runs, gaps and steps back between them."""
    pages = [random.choice([60, 2**16 - 2, 2**24 - 2])]
    for _ in range(count):
        pages.append(pages[-1] + random.choice([1, 1, 1, 1, 2, -1, 9, -5]))
    return pages[1:]


def _draw(
    component: Component, random: Random, length: int, page_size: int, kv: str = "mha", taken: int = 0, **fields: Any
) -> Scenario:
    """`length` counts rounds. In each, one request makes its whole way, and others take single steps."""
    unit, has_window = max(page_size, 2), kv in ("swa", "unified")
    if kv == "dsa" and page_size != 64:
        page_size = unit = 64
    sizes: dict[str, Any] = {"size": 12 * unit + taken, "max_requests": 3, "pre_alloc_size": random.randrange(3)}
    if has_window:
        sizes |= {"size_swa": random.choice([8, 12]) * unit, "sliding_window_size": random.randint(1, 2 * unit + 1)}
    config = TransferConfig(kv=kv, page_size=page_size, max_context_len=5 * unit, **sizes | fields)  # type: ignore[arg-type]

    def tokens(most: int) -> int:
        """Lengths gather around the page edges."""
        return max(random.randint(0, most) * unit + random.choice([-1, 0, 0, 1, random.randrange(unit)]), 1)

    def arrive(output_len: int) -> Move:
        return moves.Arrive(tokens(4), output_len, random.randrange(3) * (kv != "dsa"), random.randrange(4))

    def finish(role: Any, aborts: bool = False) -> Move:
        return moves.Finish(role, random.randrange(4), aborts)

    weights: Weights = {
        lambda: arrive(random.choice([0, 0, 1, 2, unit])): 3,
        lambda: moves.Compute(random.randrange(4), tokens(2), random.choice([0, 1, unit])): 5,
        lambda: moves.Send(random.randrange(4)): 4,
        lambda: moves.Copy(random.randrange(4)): 2,
        lambda: finish(random.choice(ROLES), aborts=True): 2,
        moves.Idle: 2,
    }
    steps: list[Move] = [Do(op.Occupy(role, taken)) for role in ROLES if taken]
    for number in range(length):
        steps += weighted(random, weights, 5 if number else 0)
        steps += [arrive(0), moves.Deliver(tokens(2) + unit, random.choice([0, 1]))]
        steps += [finish(role) for role in ROLES if random.random() < 0.8]
    count = random.randrange(12)
    pages = _scattered(random, count), _scattered(random, count)
    buffers = [[random.randrange(2**47) for _ in range(3)] for _ in ROLES]
    steps += [Do(op.Join(*pages)), Do(op.Blocks(*pages, buffers[0], buffers[1], [2**17, 0, random.randint(1, 2**12)]))]
    return Scenario(component, config, steps, random.randrange(1000))


def _every_length(name: str, level: Level, lengths: range, chunks: tuple[int, ...], **fields: Any) -> Case:
    """Each prompt travels in chunks of each size. The ends release in turn, so that their free lists differ."""
    steps: list[Move] = []
    for number, (length, chunk) in enumerate(product(lengths, chunks)):
        steps += [moves.Arrive(length), moves.Deliver(chunk, spare=number % 2), moves.Finish("prefill", 0)]
        steps += [moves.Finish("decode", 0)] * (2 * (number % 2))
    return EXAMPLES.sweep(name, *steps, level=level, **fields)


def _other_free_lists() -> Iterator[Case]:
    """Each end frees other pages. A prompt then travels in one send, while the ends free more and are idle."""
    steps: list[Move] = [move for _ in range(3) for move in (moves.Arrive(2), moves.Deliver(2))]
    steps += [moves.Finish("prefill", 2), moves.Finish("decode", 1), *(moves.Finish(role, 0) for role in ROLES)]
    steps += [moves.Arrive(7), moves.Compute(0, 7), moves.Send(0), *(moves.Finish(role, 0) for role in ROLES)]
    steps += [moves.Idle(), moves.Copy(0), moves.Idle()]
    window: dict[str, Any] = {"size_swa": 32, "sliding_window_size": 6}
    kinds: dict[str, dict[str, Any]] = {
        "paged": {"page_size": 2},
        "token-window": window | {"page_size": 1, "kv": "swa"},
        "unified-lazy": window | {"page_size": 2, "kv": "unified", "lazy_compaction": True},
    }
    for name, fields in kinds.items():
        yield EXAMPLES.sweep(f"other-free-lists-{name}", *steps, **fields)


def _sweeps() -> Iterator[Case]:
    steps = (0, 1, 2, -1)
    walks = [[9, 9 + first, 9 + first + second] for first, second in product(steps, repeat=2)]
    pairs = [(one, [page + 20 for page in other]) for one, other in product(walks, repeat=2)]
    joined = ([page for pair in pairs for page in pair[end]] for end in (0, 1))
    yield EXAMPLES.sweep("every-pair-of-steps", Do(op.Join(*joined)))
    yield from _other_free_lists()
    window: dict[str, Any] = {"kv": "swa", "size_swa": 32}
    yield _every_length("window-edges", "standard", range(2, 6), (9,), **window, page_size=2, sliding_window_size=2)
    yield _every_length("every-chunk", "deep", range(1, 14), (1, 2, 3, 4, 5, 13))
    for size, keeps in product((1, 3, 4, 5, 9), (False, True)):
        name = f"window-{size}{'-with-a-tree' * keeps}"
        yield _every_length(
            name, "deep", range(1, 16), (3, 15), **window, sliding_window_size=size, keep_insert_boundary=keeps
        )


_KINDS: dict[str, dict[str, Any]] = {
    "token": {"page_size": 1, "kv": "mla"},
    "paged-sorted": {"page_size": 4, "need_sort": True},
    "window": {"page_size": 4, "kv": "swa"},
    "unified-lazy": {"page_size": 2, "kv": "unified", "lazy_compaction": True},
}
_MORE_KINDS: dict[str, dict[str, Any]] = {
    "index": {"page_size": 64, "kv": "dsa"},
    "token-window": {"page_size": 1, "kv": "swa"},
    "window-with-a-tree": {"page_size": 16, "kv": "swa", "keep_insert_boundary": True, "need_sort": True},
    "unified": {"page_size": 4, "kv": "unified"},
    "token-unified-lazy": {"page_size": 1, "kv": "unified", "lazy_compaction": True},
}
_VARIANTS = {name: Variant("standard", 4, **fields) for name, fields in _KINDS.items()}
_VARIANTS |= {f"{name}-long": Variant("deep", 40, **fields) for name, fields in (_KINDS | _MORE_KINDS).items()}
_OPTIONS = Options(1, page_size=(1, 4), kv=("mha", "mla", "swa"), lazy_compaction=(False,))
_LARGE = past_16_bits(1, page_size=1, kv="mla", taken=SLOT_16)
FAMILY = Family(
    [TRANSFER],
    [stories.stories, stories.illegal, _sweeps],
    [Traffic(TRANSFER, _draw, _VARIANTS, options=_OPTIONS, large=_LARGE)],
)
