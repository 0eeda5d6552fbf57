"""Plans as the cases see them: compared byte for byte, and shown field by field."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvconform.conformance.compressor import rules
from kvconform.contract.compressor import CompressorConfig, CompressStepConfig
from kvconform.contract.rules import Rule
from kvconform.engine.errors import Difference
from kvconform.engine.values import Data

Entries = NDArray[np.void]
Numbers = NDArray[np.int64]


def window_size(config: CompressorConfig) -> int:
    return 8 if config.compress_ratio == 4 else 128


def ring_size(config: CompressorConfig) -> int:
    return config.ring_size or window_size(config)


def row_size(config: CompressStepConfig) -> int:
    return 2 * window_size(config) // config.compress_ratio * config.head_dim


def reads_tables(config: CompressorConfig) -> bool:
    return config.layout == "paged" and (config.compress_ratio == 4 or config.c128_slot_rule == "tables")


class Kind(NamedTuple):
    fields: np.dtype[np.void]
    rule: Rule

    def holds(self, plan: Any) -> bool:
        return isinstance(plan, Tensor) and plan.dtype == torch.uint8 and plan.shape[1:] == (self.fields.itemsize,)

    def read(self, plan: Tensor) -> Entries:
        return np.frombuffer(plan.cpu().numpy().tobytes(), self.fields)

    def write(self, entries: Any) -> Tensor:
        """From entries, or from a list of tuples."""
        return torch.from_numpy(np.array(entries, self.fields).view(np.uint8).reshape(-1, self.fields.itemsize))


_PAGES = [("read_page_0", "<i4"), ("read_page_1", "<i4")]
DECODE = Kind(np.dtype([("seq_len", "<u4"), ("write_loc", "<i4"), *_PAGES]), rules.DECODE_ENTRY)
COMPRESS = Kind(
    np.dtype([("seq_len", "<u4"), ("ragged_id", "<u2"), ("buffer_len", "<u2"), *_PAGES]), rules.COMPRESS_ENTRY
)
WRITE = Kind(np.dtype([("ragged_id", "<u4"), ("write_loc", "<i4")]), rules.WRITE_ENTRY)


def is_valid(entries: Entries) -> NDArray[np.bool_]:
    """Only the first field tells."""
    valid: NDArray[np.bool_] = entries[_names(entries)[0]] != 0xFFFFFFFF
    return valid


def in_token_order(kind: Kind, plan: Tensor) -> Tensor:
    """Sorts a device-mode plan up to its first invalid entry. A valid one after that stays, and so differs."""
    if not kind.holds(plan):
        return plan
    entries = kind.read(plan)
    leading = int(np.logical_and.accumulate(is_valid(entries)).sum())
    order = np.argsort(entries["ragged_id"][:leading], kind="stable")
    return plan if (np.diff(order) > 0).all() else kind.write(np.concatenate([entries[order], entries[leading:]]))


class Batch(NamedTuple):
    """The requests of one call. A decode extends each by 1."""

    rows: list[int]
    seq_lens: list[int]
    extend_lens: list[int]

    def tokens(self) -> tuple[Numbers, Numbers]:
        """For each `ragged_id`, the request's place in the batch and the token's position."""
        requests = np.arange(len(self.rows)).repeat(self.extend_lens)
        return requests, np.arange(len(requests)) + (self.seq_lens - np.cumsum(self.extend_lens))[requests]

    def name_token(self, ragged_id: int) -> str:
        requests, positions = self.tokens()
        if ragged_id >= len(requests):
            return f"ragged_id {ragged_id} (no token)"
        return f"request {requests[ragged_id]}, position {positions[ragged_id]}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan(Data):
    kind: Kind
    batch: Batch

    def entries(self) -> Entries:
        """The valid ones."""
        entries = self.kind.read(self.tensor)
        return entries[is_valid(entries)]

    def differs_from(self, seen: Tensor, index_dtype: torch.dtype) -> Difference | None:
        if not (self.kind.holds(self.tensor) and self.kind.holds(seen)):
            found = Data(self.tensor).differs_from(seen, index_dtype)
            return found and replace(found, index=())
        due, given = self.kind.read(self.tensor), self.kind.read(seen)
        if due.tobytes() == given.tobytes():
            return None
        shared = min(len(due), len(given))
        at = int(np.append(due[:shared] != given[:shared], True).argmax())
        sides = [side[at : at + 1] for side in (due, given)]
        valid = [side for side in sides if is_valid(side).any()]
        where = f"entry {at}, {self._name_token(valid[0], at)}" if valid else f"entry {at}"
        index = (rules.MARKED.index(self.kind.rule if valid else rules.PADDING), at)
        if at == shared or len(valid) == 1:
            return Difference(where, _show(sides[0], at), _show(sides[1], at), index)
        field = next(name for name in _names(due) if due[at][name] != given[at][name])
        return Difference(f"{where}: {field}", str(due[at][field]), str(given[at][field]), index)

    def _name_token(self, entry: Entries, at: int) -> str:
        return self.batch.name_token(at if self.kind is DECODE else int(entry["ragged_id"][0]))


def _names(entries: Entries) -> tuple[str, ...]:
    return entries.dtype.names or ()


def _show(entry: Entries, at: int) -> str:
    if len(entry) == 0:
        return f"no entry: the plan has {at}"
    if not is_valid(entry).any():
        return "an invalid entry"
    return ", ".join(f"{name} {entry[name][0]}" for name in _names(entry))
