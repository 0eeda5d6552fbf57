"""The stores as the engine sees them, and their invariants."""

from itertools import takewhile
from typing import Any

from kvconform.conformance.tiers import rules
from kvconform.conformance.tiers.stores import operations as op
from kvconform.contract import Backend
from kvconform.contract.rules import Rule
from kvconform.contract.tiers.stores import FileStoreConfig, StoreConfig
from kvconform.engine.component import Component, Invariants, Operation, State
from kvconform.engine.errors import expect
from kvconform.engine.values import Value


class StoreInvariants:
    def __init__(self) -> None:
        self._pages: dict[tuple[Any, ...], str] = {}

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        match operation:
            case op.Set(keys, pages) | op.KilledWrite(keys, pages):
                stored = list(zip(keys, pages, strict=True))[: -1 if result is None else result]
                self._pages.update({(*operation.scope, key): op.summary(page) for key, page in stored})
            case op.Remove(key):
                self._pages.pop((*operation.scope, key), None)
            case op.Exists(keys) | op.Get(keys):
                leading = list(takewhile(bool, (self._pages.get((*operation.scope, key)) for key in keys)))
                expect(
                    rules.STORE_LEADING_PAGES,
                    "result",
                    leading if isinstance(operation, op.Get) else len(leading),
                    result,
                )
        expect(rules.STORE_KEYS, "keys", sorted(self._pages), [tuple(place) for place in after["keys"]])


class StoreComponent(Component):
    def check_size(self, config: Any) -> None:
        """It has no size."""

    def fill(self, subject: Any, config: Any, seed: int) -> None:
        """It has no buffer."""

    def build(self, backend: Backend, config: Any) -> op.Shelf:
        return op.Shelf(backend, config)

    def observe(self, subject: op.Shelf, config: Any, backend: Backend) -> State:
        return {"keys": [[*scope, key] for scope in sorted(subject.scopes) for key in subject.store.keys(scope)]}

    def invariants(self, config: Any) -> Invariants:
        return StoreInvariants()

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        return operation.rule


STORE = StoreComponent(StoreConfig, op.ANY_STORE)
FILES = StoreComponent(FileStoreConfig, op.FILES)
