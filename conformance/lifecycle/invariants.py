"""What holds for any stack after any step, worked out from the observations alone."""

from collections import Counter

from kvconform.conformance.caches.invariants import check_sizes, held, pages_of
from kvconform.conformance.caches.rules import ONE_OWNER
from kvconform.conformance.lifecycle import operations as op
from kvconform.conformance.lifecycle import rules
from kvconform.conformance.lifecycle.states.rules import DEPTH
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import expect
from kvconform.engine.values import Value


class LifecycleInvariants:
    def __init__(self, config: LifecycleConfig) -> None:
        self._config = config
        self._in_group = False

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        if isinstance(operation, op.GroupBegin):
            self._in_group = not isinstance(operation, op.GroupEnd)
        if "depths_of_wrong_states" in after:
            expect(DEPTH, "depths at which a state is of other tokens", [], after["depths_of_wrong_states"])
        expect(rules.READS_BACK, "positions that read wrong", {}, after["misread"])
        check_sizes(after)
        self._check_owners(after)
        protected = {slot for row in after["rows"].values() for slot in row["slots"][: row["protected"]]}
        odd = protected.symmetric_difference(held(after["tree"], "", locked=True))
        expect(rules.LOCKED_PREFIX, "slots that are locked or protected, but not both", [], sorted(odd))

    def _check_owners(self, state: State) -> None:
        config, size, tree, rows = self._config, self._config.page_size, state["tree"], state["rows"].values()
        sides = {"page": ("", config.size, "available_size")}
        if config.size_swa is not None:
            sides = {
                "page": ("", config.size, "full_available_size"),
                "window page": ("swa_", config.size_swa, "swa_available_size"),
            }
        for at, (noun, (side, total, available)) in enumerate(sides.items()):
            owned = pages_of(held(tree, side), size)
            owned += [page for row in rows for page in pages_of(row[f"{side}slots"][row["protected"] :], size) if page]
            in_use = state["bound_pages"][at] if config.unified else total // size - state[available] // size
            self._check_once(noun, owned, in_use)
        if config.mamba_size is not None:
            states = [*held(tree, "mamba_"), *(slot for row in rows for slot in row["states"])]
            self._check_once("state", states, config.mamba_size - state["mamba_available_size"])
        taken = [request["row"] for request in state["requests"].values()]
        self._check_once("row", taken, config.max_requests - state["free_rows"])

    def _check_once(self, noun: str, owned: list[int], in_use: int) -> None:
        """A free group holds pages that have no owner and are not yet free."""
        for number, count in Counter(owned).most_common(1):
            expect(ONE_OWNER, f"owners of {noun} {number}", 1, count)
        if not self._in_group or in_use < len(owned):
            expect(ONE_OWNER, f"{noun}s that are not free", len(owned), in_use)
