"""What a scenario gives to the index functions: a request table, and a pool that shows where each token's KV is."""

from typing import Any

import torch
from torch import Tensor

from kvconform.contract.lifecycle.speculative import SpeculativeConfig, SpeculativeIndices
from kvconform.contract.rules import Rule
from kvconform.engine.errors import BadInputError, BrokenRuleError, Difference
from kvconform.engine.values import Indices, Value

INDEX_DTYPES = {torch.int32, torch.int64}


class TokenPool:
    """A pool whose KV is a token's number. It is also its own allocator.

    It holds only the slots that were written, so it can have the size of a real one. Any other slot `s` reads as `-s`.
    """

    def __init__(self, config: SpeculativeConfig) -> None:
        self.tokens: dict[int, int] = {}
        self._num_slots, self._page_size = config.size + config.page_size, config.page_size
        self._moves: list[tuple[Tensor, Tensor]] = []

    def get_kvcache(self) -> "TokenPool":
        return self

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        """Notes the move for `settle`."""
        self._moves.append((tgt_loc.to("cpu", copy=True), src_loc.to("cpu", copy=True)))

    def settle(self, rule: Rule) -> Value:
        """Makes the moves of one call, and gives what they come to, by ascending target.

        So a function may pad its pairs, order them as it likes, skip those that move nothing, or make several moves.
        """
        moves, self._moves = self._moves, []
        origins: dict[int, int] = {}
        for targets, sources in moves:
            pairs = self._pairs(rule, targets, sources)
            origins |= {target: origins.get(source, source) for target, source in pairs.items()}
        origins = {target: source for target, source in sorted(origins.items()) if target != source}
        self.tokens |= {target: self.tokens.get(source, -source) for target, source in origins.items()}
        sides = {"targets": [*origins], "sources": [*origins.values()]}
        return {
            name: Indices(torch.tensor(slots, dtype=torch.int64), page_size=self._page_size)
            for name, slots in sides.items()
        }

    def _pairs(self, rule: Rule, targets: Tensor, sources: Tensor) -> dict[int, int]:
        def broken(due: str, seen: Any) -> BrokenRuleError:
            return BrokenRuleError(rule, Difference("the arguments of move_kv_cache", due, str(seen)))

        if targets.dim() != 1 or targets.shape != sources.shape or {targets.dtype, sources.dtype} - INDEX_DTYPES:
            seen = " and ".join(f"{each.dtype} {list(each.shape)}" for each in (targets, sources))
            raise broken("two integer vectors of one length", seen)
        pairs: dict[int, int] = {}
        for target, source in zip(targets.tolist(), sources.tolist(), strict=True):
            if not (0 <= target < self._num_slots and 0 <= source < self._num_slots):
                raise broken(f"slots from 0 to {self._num_slots - 1}", f"a move from {source} to {target}")
            if target and pairs.setdefault(target, source) != source:
                raise broken(f"one source for slot {target}", f"{pairs[target]} and {source}")
        return pairs


class Stage:
    """The functions under test, with a table and a pool of the suite's own."""

    def __init__(self, functions: SpeculativeIndices, config: SpeculativeConfig, device: torch.device) -> None:
        self.functions, self.pool = functions, TokenPool(config)
        self.cells = torch.zeros(config.max_requests + 2, config.max_context_len, dtype=torch.int32, device=device)
        """The table and one more row, in which a write past the table's end shows."""
        self.req_to_token = self.cells[:-1]
        self._config = config

    def reserved(self, runs: list[tuple[int, int, int]]) -> list[list[int]] | None:
        """Gives the slots of each `(row, start, end)`, or None if one is outside the table. The functions refuse that.

        They cannot tell whether cells were reserved. So this refuses the scenario unless an allocator could have
        filled the runs: with slots of the pool that are distinct, and in whole pages.
        """
        table, page_size = self.req_to_token.cpu(), self._config.page_size
        if not all(0 <= row < len(table) and 0 <= start <= end <= table.shape[1] for row, start, end in runs):
            return None
        found = [table[row, start:end].tolist() for row, start, end in runs]
        for (row, start, _), slots in zip(runs, found, strict=True):
            for at, slot in enumerate(slots):
                offset = (start + at) % page_size
                if slot % page_size != offset or (at and offset and slot != slots[at - 1] + 1):
                    raise BadInputError(f"position {start + at} of row {row} is not in a reserved page")
        self.check_distinct([slot for slots in found for slot in slots])
        return found

    def check_distinct(self, slots: list[int]) -> None:
        """Refuses the scenario unless these are distinct slots of the pool, outside its padding page."""
        first = self._config.page_size
        if len(set(slots)) < len(slots) or not all(first <= slot < first + self._config.size for slot in slots):
            raise BadInputError("the batch's slots are not distinct slots of the pool")
