"""The index work of one speculative decoding step, for a tree of 4 branches and 5 steps at page size 16."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kvconform.benchmarks.job import Job, Trial, create
from kvconform.benchmarks.jobs.inputs import lengths, scattered_slots
from kvconform.contract import Backend
from kvconform.contract.lifecycle.speculative import SpeculativeConfig

PAGE, CONTEXT, TOPK, STEPS, WINDOW = 16, 512, 4, 5, 16


class _Pool:
    """Keeps the pairs of the latest move and copies nothing, so that only the index work is timed."""

    def get_kvcache(self) -> "_Pool":
        return self

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        self._pairs = tgt_loc, src_loc

    def moved(self) -> list[Tensor]:
        """Gives the targets and sources, without the padding."""
        targets, sources = (each.cpu() for each in self._pairs)
        return [targets[targets > 0], sources[targets > 0]]


def _batch(backend: Backend, size: int, operation: str) -> tuple[Any, Tensor, Tensor, Tensor]:
    """Gives the function, the rows, a table in which every cell has a slot of its own, and the lengths."""
    config = SpeculativeConfig(size=(size + 1) * CONTEXT, page_size=PAGE, max_requests=size, max_context_len=CONTEXT)
    table = scattered_slots(config.size, config.size, PAGE).view(size + 1, CONTEXT).int()
    tensors = scattered_slots(size, size, 1), table, lengths(1, CONTEXT // 2, size)
    rows, table, seq_lens = (each.to(backend.device) for each in tensors)
    return getattr(create(backend, config, operation), operation), rows, table, seq_lens


def _reserve(backend: Backend, size: int) -> Trial:
    assign, rows, table, seq_lens = _batch(backend, size, "assign_req_to_token_pool_func")
    counts = torch.arange(size) % 3 * PAGE + PAGE
    starts, slots = seq_lens.int(), torch.arange(int(counts.sum())).to(backend.device) + PAGE
    ends = starts + counts.to(backend.device, torch.int32)
    return Trial(partial(assign, rows, table, starts, ends, slots, size), lambda _: table)


def _draft(backend: Backend, size: int) -> Trial:
    (prepare, *batch), pool = _batch(backend, size, "prepare_draft_cache_locs"), _Pool()
    return Trial(partial(prepare, pool, *batch, TOPK, STEPS, PAGE), lambda slots: [slots, *pool.moved()])


def _windows(backend: Backend, size: int) -> Trial:
    read, *batch = _batch(backend, size, "assign_extend_cache_locs_uniform_func")
    return Trial(partial(read, *batch, size, WINDOW, backend.device))


def _move(backend: Backend, size: int) -> Trial:
    (move, rows, table, seq_lens), pool = _batch(backend, size, "move_accept_tokens_to_target_kvcache"), _Pool()
    slots = table[rows[:, None], seq_lens[:, None] + torch.arange(WINDOW).to(backend.device)].flatten().long()
    owner = SimpleNamespace(req_to_token=table)
    batch = SimpleNamespace(req_to_token_pool=owner, req_pool_indices=rows, seq_lens=seq_lens, out_cache_loc=slots)
    requests, depths = torch.arange(size), torch.arange(STEPS + 1)
    num_correct = requests % (STEPS + 1)
    paths = torch.where(depths <= num_correct[:, None], requests[:, None] * WINDOW + 3 * depths, -1)
    accepted = (each.to(backend.device, torch.int32) for each in (paths, num_correct))
    return Trial(partial(move, batch, *accepted, pool), lambda _: pool.moved())


JOBS = [
    Job("speculative.indices/reserve", "write the reserved slots of {} requests", 64, _reserve),
    Job("speculative.indices/draft", "lay out the branches of {} requests", 64, _draft),
    Job("speculative.indices/windows", "find the verify slots of {} requests", 64, _windows),
    Job("speculative.indices/move", "find the accepted tokens' move for {} requests", 64, _move),
]
