"""A prefill/decode transfer: allocating ahead, naming a prompt's pages, and turning pages into blocks."""

from functools import partial
from typing import Any

import numpy as np

from kvconform.benchmarks.job import Job, Trial, create
from kvconform.benchmarks.jobs.inputs import scattered_slots
from kvconform.contract import Backend
from kvconform.contract.lifecycle.transfer import TransferConfig, TransferReq

PAGE, WINDOW, BUFFERS = 16, 1024, 64


def _end(backend: Backend, size: int) -> Any:
    slots = (size // PAGE + 1) * PAGE
    window: dict[str, Any] = {"kv": "swa", "size_swa": slots, "sliding_window_size": WINDOW}
    return create(backend, TransferConfig(size=slots, page_size=PAGE, max_requests=1, max_context_len=size, **window))


def _pre_alloc(backend: Backend, size: int) -> Trial:
    end, req = _end(backend, size), TransferReq([0] * size)

    def restore() -> None:
        end.token_to_kv_pool_allocator.clear()
        end.req_to_token_pool.free(req)

    def observe(slots: Any) -> list[Any]:
        return [slots, end.req_to_token_pool.req_to_token, end.token_to_kv_pool_allocator.full_to_swa_index_mapping]

    return Trial(partial(end.pre_alloc, req), observe, restore)


def _name_pages(backend: Backend, size: int) -> Trial:
    end, req = _end(backend, size), TransferReq([0] * size)
    end.pre_alloc(req)
    return Trial(partial(end.destination_pages, req), lambda pages: [each.tolist() for each in pages])


def _blocks(backend: Backend, size: int) -> Trial:
    """The destination's pages come in runs of 8."""
    sources, targets = np.arange(1, size + 1, dtype=np.int32), scattered_slots(size, 8 * size, 8).int().numpy()
    addresses = [number << 36 for number in range(1, BUFFERS + 1)]
    call = partial(
        _end(backend, PAGE).transfer_blocks, addresses, addresses[::-1], [1 << 15] * BUFFERS, sources, targets
    )
    return Trial(call, lambda blocks: [number for block in sorted(blocks) for number in block])


JOBS = [
    Job("lifecycle.transfer/pre-alloc", "allocate ahead for a prompt of {} tokens", 8192, _pre_alloc),
    Job("lifecycle.transfer/name-pages", "name the pages of a prompt of {} tokens", 8192, _name_pages),
    Job("lifecycle.transfer/blocks", f"join {{}} pages into blocks of {BUFFERS} buffers", 512, _blocks),
]
