"""Joins a watch to SGLang's scheduler."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kvconform.live.hooks import RefusedError, around, check_arguments, find, release
from kvconform.live.plugin import WATCH
from kvconform.watch.findings import LOG, Folder
from kvconform.watch.taps import Observer
from kvconform.watch.watch import Watch

_BATCHES = ("running_batch", "last_batch", "cur_batch", "cur_batch_for_debug")


def install(parent: Path) -> None:
    def start(original: Callable[..., None], scheduler: Any, server_args: Any, *args: Any, **kwargs: Any) -> None:
        check_arguments(WATCH, server_args)
        original(scheduler, server_args, *args, **kwargs)
        try:
            scheduler._kvconform_watch = _attach(scheduler, parent)
        except Exception as error:
            raise RefusedError(f"kvconform: {WATCH} cannot be followed: {error}") from error

    def run(original: Callable[..., None], scheduler: Any) -> None:
        try:
            original(scheduler)
        finally:
            scheduler._kvconform_watch.server_ends()

    around(find("managers.scheduler:Scheduler"), "__init__", start)
    around(find("managers.scheduler:Scheduler"), "run_event_loop", run)


def _attach(scheduler: Any, parent: Path) -> Watch:
    allocator, table, tree = scheduler.token_to_kv_pool_allocator, scheduler.req_to_token_pool, scheduler.tree_cache
    if getattr(scheduler, "uocr_runtime", None) is not None or scheduler.model_config.is_encoder_decoder:
        raise ValueError("this model lays out its rows in a way of its own")
    if lacking := [name for name in ("run_batch", "process_batch_result", "on_idle") if not hasattr(scheduler, name)]:
        raise ValueError(f"the scheduler has no {lacking[0]}")
    is_sharing = tree.supports_prefix_sharing() if hasattr(tree, "supports_prefix_sharing") else not tree.disable
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    classes = ", ".join(each.__class__.__name__ for each in (allocator, table, tree))
    about = (
        f"rank {rank} of SGLang {release()}: {classes}; {allocator.size_full} slots in pages of {allocator.page_size}"
    )
    tree = getattr(tree, "served", tree) if is_sharing else None
    watch = Watch(Folder(parent, f"rank{rank}", about), allocator, table, tree, scheduler.sliding_window_size)
    observers: dict[str, Observer] = {
        "run_batch": lambda batch, *_, **__: watch.batch_starts(batch.reqs),
        "process_batch_result": lambda *_, **__: lambda _: watch.batch_ends(_running(scheduler)),
        "on_idle": lambda: watch.idles(_running(scheduler)),
    }
    watch.taps.add(scheduler, observers)
    LOG.info("kvconform: watching %s, into %s", about, watch.folder.path)
    return watch


def _running(scheduler: Any) -> list[Any]:
    """Gives the requests that may hold memory. With overlap, a batch is under way while an earlier one ends."""
    batches = [getattr(scheduler, name, None) for name in _BATCHES]
    distinct = {id(batch): batch for batch in batches if batch is not None}
    return [scheduler.chunked_req, *(req for batch in distinct.values() for req in batch.reqs)]
