"""storage.page_hash: its operations, its invariants and its cases."""

import hashlib
import struct
from collections.abc import Iterator
from random import Random
from typing import Any

from kvconform.conformance.caches import rules
from kvconform.conformance.kit import Examples, Family, Options, Traffic, Variant
from kvconform.contract import Backend
from kvconform.contract.caches import PageHasher
from kvconform.contract.caches.configs import PageHashConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Component, Invariants, Operation, State
from kvconform.engine.context import Context
from kvconform.engine.errors import expect
from kvconform.engine.scenario import Call, Case, Scenario
from kvconform.engine.values import Value


class Hash(Operation, frozen=True):
    op, rule, returns = "hash", rules.HASH, True
    tokens: list[int]
    bigram: bool = False
    prior_hash: str | None = None

    def run(self, subject: PageHasher, context: Context) -> Value:
        given = {
            name: value for name in ("prior_hash", "bigram") if (value := getattr(self, name)) not in (None, False)
        }
        return getattr(subject, self.op)(list(self.tokens), **given)


class HashPages(Hash, frozen=True):
    op = "hash_pages"


class HashToInt64(Operation, frozen=True):
    """The result is a decimal string, so that no JSON reader rounds it."""

    op, rule, returns = "hash_to_int64", rules.HASH_TO_INT, True
    hash: str

    def run(self, subject: PageHasher, context: Context) -> Value:
        return str(subject.hash_to_int64(self.hash))


class HashInvariants:
    def __init__(self, config: PageHashConfig) -> None:
        self._page_size = config.page_size

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        if isinstance(operation, HashToInt64):
            expect(rules.HASH_TO_INT, "result, as hex", operation.hash[:16].lower(), f"{int(result) % 2**64:016x}")
            expect(rules.HASH_TO_INT, "the result is an int64", True, -(2**63) <= int(result) < 2**63)
        elif isinstance(operation, HashPages):
            num_units = max(len(operation.tokens) - operation.bigram, 0)
            expect(rules.HASH, "number of digests", -(-num_units // self._page_size), len(result))
            for page, prior in enumerate([operation.prior_hash, *result][:-1]):
                units = range(page * self._page_size, min((page + 1) * self._page_size, num_units))
                expect(rules.HASH, f"digest of page {page}", _link(operation, prior, units), result[page])
        elif isinstance(operation, Hash):
            units = range(len(operation.tokens) - operation.bigram)
            expect(rules.HASH, "result", _link(operation, operation.prior_hash, units), result)


def _link(call: Hash, prior: str | None, units: range) -> str:
    tokens = [call.tokens[unit + step] for unit in units for step in range(1 + call.bigram)]
    return hashlib.sha256(bytes.fromhex(prior or "") + struct.pack(f"<{len(tokens)}I", *tokens)).hexdigest()


class PageHashComponent(Component):
    def check_size(self, config: Any) -> None:
        """The page hash holds nothing, so no config is too large."""

    def fill(self, subject: Any, config: Any, seed: int) -> None:
        """The page hash has no buffer to fill."""

    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        return {}

    def invariants(self, config: Any) -> Invariants:
        return HashInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        return operation.rule


PAGE_HASH = PageHashComponent(PageHashConfig, [Hash, HashPages, HashToInt64])

_OF_NOTHING = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
_OF_1_2 = "34fb5c825de7ca4aea6e712f19d439c1da0c92c37b423936c5f618545ca4fa1f"
_THEN_3 = "3ac5d352be720e428633fe34fc74591b2b80060a7764e195d8f34068203ae98f"
_OF_1_2_2_3 = "ede8ef26a097f0fd889f9f39f6f5af921370630b164c4a4fa28eb716b2df9269"


def _examples() -> Iterator[Case]:
    stories = {
        "pages-form-a-chain": [
            Call(Hash([]), _OF_NOTHING),
            Call(HashPages([]), []),
            Call(HashPages([1, 2, 3]), [_OF_1_2, _THEN_3]),
            Call(Hash([3], prior_hash=_OF_1_2), _THEN_3),
        ],
        "a-pair-repeats-the-inner-tokens": [
            Call(Hash([1, 2, 2, 3]), _OF_1_2_2_3),
            Call(HashPages([1, 2, 3], bigram=True), [_OF_1_2_2_3]),
            Call(HashPages([1], bigram=True), []),
        ],
        "the-number-is-signed": [
            Call(HashToInt64("7" + "f" * 63), "9223372036854775807"),
            Call(HashToInt64("8" + "0" * 63), "-9223372036854775808"),
            Call(HashToInt64("f" * 16 + "0" * 48), "-1"),
        ],
    }
    examples = Examples(PAGE_HASH, {"page_size": 2})
    yield from (examples.story(name, *calls) for name, calls in stories.items())
    wrong: dict[str, list[Operation]] = {
        "token-out-of-range": [Hash([2**32]), HashPages([1, -1]), Hash([2**64], bigram=True)],
        "malformed-digest": [Hash([1], prior_hash="ab"), HashPages([], prior_hash="z" * 64), HashToInt64("")],
    }
    yield from examples.each_illegal(wrong)


def _draw(component: Component, random: Random, _: int, page_size: int, **fields: Any) -> Scenario:
    operations: list[Operation] = []
    for length in sorted({0, 1, 2, page_size - 1, page_size, page_size + 1, 3 * page_size + 1, 5 * page_size - 1}):
        tokens = [random.choice([0, 2**31, 2**32 - 1, random.getrandbits(32)]) for _ in range(length)]
        digest = random.randbytes(32).hex()
        operations += [
            kind(tokens, bigram, random.choice([None, digest]))
            for kind in (Hash, HashPages)
            for bigram in (False, True)
        ]
        operations.append(HashToInt64(digest))
    return Scenario(component, PageHashConfig(page_size=page_size, **fields), [*map(Call, operations)])


_VARIANTS = {f"page{page_size}": Variant("standard", 1, page_size=page_size) for page_size in (1, 3, 16, 64)}
FAMILY = Family(
    [PAGE_HASH], [_examples], [Traffic(PAGE_HASH, _draw, _VARIANTS, kind="random", options=Options(1, page_size=(2,)))]
)
