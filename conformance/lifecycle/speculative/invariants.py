"""What must hold of the table and of each token's KV, whatever the layout of drafts and the pairs of a move."""

from kvconform.conformance.lifecycle.speculative import operations as op
from kvconform.conformance.lifecycle.speculative import rules
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import expect
from kvconform.engine.values import Value


class SpeculativeInvariants:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        match operation:
            case op.MoveAccepted():
                _check_others(set(operation.out_cache_loc), before, after)
                _check_reads_back(operation, before, after)
            case op.PrepareDraft():
                starts = zip(operation.req_pool_indices, operation.seq_lens, strict=True)
                _check_others({slot for row, start in starts for slot in _cells(after, row, start)}, before, after)
                self._check_branches(operation, result["out_cache_loc"].tensor.tolist(), after)
            case op.CountSpare():
                width, num_spare = operation.draft_token_num, result["to_free_num_slots"].tensor.tolist()
                freed = [token >= width - count for count in num_spare for token in range(width)]
                self._check_pages(operation.seq_lens, [count + 1 for count in operation.num_correct_drafts], freed)
            case op.AlignMask():
                width, flags = operation.num_draft_tokens, operation.evict_mask
                windows = [flags[start : start + width] for start in range(0, len(flags), width)]
                if all(window == sorted(window) for window in windows):  # The kept tokens are at the front.
                    self._check_pages(operation.seq_lens, [each.count(0) for each in windows], result.tensor.tolist())

    def _check_branches(self, call: op.PrepareDraft, slots: list[int], state: State) -> None:
        """An attention kernel finds a branch's first page from its first slot."""
        expect(rules.BRANCH_PAGES, "distinct slots", len(call.seq_lens) * call.topk * call.num_steps, len(set(slots)))
        firsts = iter(slots[:: call.num_steps])
        for row, seq_len in zip(call.req_pool_indices, call.seq_lens, strict=True):
            tail = _read(state, _cells(state, row, seq_len - seq_len % self._page_size, seq_len))
            for branch, first in zip(range(call.topk), firsts, strict=False):
                seen = _read(state, [*range(first - first % self._page_size, first)])
                expect(rules.BRANCH_PAGES, f"the tokens before branch {branch} of row {row}, in its page", tail, seen)

    def _check_pages(self, seq_lens: list[int], num_accepted: list[int], freed: list[bool]) -> None:
        width = len(freed) // len(seq_lens)
        for request, (seq_len, count) in enumerate(zip(seq_lens, num_accepted, strict=True)):
            pages = [(seq_len + token) // self._page_size for token in range(width)]
            seen = {page for token, page in enumerate(pages) if freed[request * width + token]}
            due = set(pages) - set(pages[:count])
            expect(rules.WHOLE_PAGES, f"the freed pages of request {request}'s row", sorted(due), sorted(seen))


def _cells(state: State, row: int, start: int, end: int | None = None) -> list[int]:
    cells: list[int] = state["req_to_token"].tensor[row, start:end].tolist()
    return cells


def _read(state: State, slots: list[int]) -> list[int]:
    return [state["kv"].get(str(slot), -slot) for slot in slots]


def _check_others(own_slots: set[int], before: State, after: State) -> None:
    changed = {int(slot) for slot, _ in after["kv"].items() - before["kv"].items()}
    expect(rules.OTHERS_KEEP, "the slots of prefixes and other requests that changed", [], sorted(changed - own_slots))


def _check_reads_back(call: op.MoveAccepted, before: State, after: State) -> None:
    width = len(call.out_cache_loc) // len(call.seq_lens)
    requests = zip(call.req_pool_indices, call.seq_lens, call.accept_index, strict=True)
    for request, (row, seq_len, path) in enumerate(requests):
        due = _read(before, [call.out_cache_loc[index] for index in path if index >= 0])
        if call.is_reused(row):
            slots = call.out_cache_loc[request * width :][: len(due)]
        else:
            slots = _cells(after, row, seq_len, seq_len + len(due))
        expect(rules.READS_BACK, f"the tokens of row {row} from position {seq_len}", due, _read(after, slots))
