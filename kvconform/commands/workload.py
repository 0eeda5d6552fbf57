"""`kvconform workload`: a Mooncake-format file on one backend."""

import argparse
import dataclasses
import itertools
import json
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from kvconform.backends import load_backend
from kvconform.contract import Backend, BackendUnavailableError
from kvconform.contract.caches.configs import CacheConfig, RadixConfig
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.contract.profiles import with_profile
from kvconform.devices import device_label
from kvconform.engine.errors import BadInputError, BrokenRuleError, UnsupportedError
from kvconform.engine.report import FAILURES_FOLDER, save_failure
from kvconform.recording.history import History
from kvconform.reference.backend import REFERENCE
from kvconform.scheduling.requests import BLOCK, MAX_REQUEST_TOKENS, Request, read_requests, synthetic_requests
from kvconform.worker.choice import Choice
from kvconform.workload import Figures, Requests, prefill_only, serve

DONE, DIFFERENCE, BAD_INPUT = 0, 1, 2
FORMAT = "kvconform-workload/1"
MAX_POOL_SIZE = 1 << 26
MAX_RUNNING = 32
LATEST_REQUESTS = 3 * MAX_RUNNING
SYNTHETIC_REQUESTS, SYNTHETIC_TOKENS = 500, 1 << 15


def main(options: argparse.Namespace) -> int:
    try:
        config = _config(options)
        backend = load_backend(options.backend, options.device)
        if reason := backend.unsupported(config):
            raise ValueError(reason)
    except (ValueError, BackendUnavailableError) as error:
        about = f"backend {options.backend}: " if isinstance(error, BackendUnavailableError) else ""
        print(f"kvconform: {about}{error}", file=sys.stderr)
        return BAD_INPUT
    history = History(config := with_profile(config, backend.profile))
    latest: deque[tuple[int, Request]] = deque(maxlen=LATEST_REQUESTS)
    try:
        figures = _with_progress(_run(_requests(options, latest), config, backend, history if options.check else None))
    except UnsupportedError as error:
        print(f"kvconform: {error}", file=sys.stderr)
        return BAD_INPUT
    except BadInputError as error:
        print(error.in_file(options.file or Path("synthetic")), file=sys.stderr)
        return BAD_INPUT
    except BrokenRuleError as broken:
        found = broken.difference
        lines = [f"{backend.name} breaks {broken.rule.id}: {broken.rule.text}", f"  at    {found.where}"]
        print(*lines, f"  due   {found.due}", f"  seen  {found.seen}", sep="\n", file=sys.stderr, flush=True)
        print(*_trace_lines(options, history, broken, backend, latest), sep="\n", file=sys.stderr)
        return DIFFERENCE

    result = {
        "backend": backend.name,
        "mode": backend.mode,
        "device": device_label(backend.device),
        "checked": options.check,
    }
    result |= dataclasses.asdict(figures) | {"seconds": round(figures.seconds, 6)}
    lines = [f"{key:<16}{value}" for key, value in result.items()]
    print(json.dumps({"format": FORMAT, **result}) if options.json else "\n".join(lines))
    return DONE


def _trace_lines(
    options: argparse.Namespace, history: History, broken: BrokenRuleError, backend: Backend, latest: Requests
) -> list[str]:
    """If the whole history is too long for a trace, the `latest` requests may show the failure by themselves."""
    if not options.check:
        return ["trace    not written: only --check keeps the calls"]
    try:
        if history.is_too_long():
            try:
                deque(_run(latest, history.config, backend, shorter := History(history.config)), 0)
            except BrokenRuleError as again:
                history, broken = (shorter, again) if again.rule == broken.rule else (history, broken)
        failed = history.trace(broken, backend)
    except (BadInputError, UnsupportedError) as error:
        return [f"trace    not written: {error}"]
    name = f"{backend.name}-workload-{options.file.name if options.file else f'seed{options.seed}'}"
    words = Choice(options.backend, options.device).options()
    return save_failure(failed, options.failures or FAILURES_FOLDER, name, backend, words)


def _config(options: argparse.Namespace) -> CacheConfig:
    size = options.pool_size
    if not max(options.page_size, 1) <= size <= MAX_POOL_SIZE:
        raise ValueError(f"--pool-size must be from one page to {MAX_POOL_SIZE} slots, not {size}")
    if options.limit is not None and options.limit < 1:
        raise ValueError(f"--limit must be at least 1, not {options.limit}")
    if options.block_size is not None and not (options.file and 1 <= options.block_size <= MAX_REQUEST_TOKENS):
        raise ValueError(f"--block-size needs a file, and must be from 1 to {MAX_REQUEST_TOKENS} tokens")
    fields = {"size": size, "page_size": options.page_size, "eviction_policy": options.policy}
    if options.prefill_only:
        return RadixConfig(**fields)
    return LifecycleConfig(**fields, max_requests=MAX_RUNNING, max_context_len=min(size, MAX_REQUEST_TOKENS))


def _requests(options: argparse.Namespace, latest: deque[tuple[int, Request]]) -> Requests:
    """Each request also goes to `latest` as it is read."""
    if options.file is None:
        longest = min(max(options.pool_size // 2, 1), SYNTHETIC_TOKENS)
        source, limit = synthetic_requests(options.seed, longest), options.limit or SYNTHETIC_REQUESTS
    else:
        source, limit = read_requests(options.file, options.block_size), options.limit or sys.maxsize
    for line, request in itertools.islice(source, min(limit, sys.maxsize)):
        if not latest and request.block_size not in (options.block_size, BLOCK):
            print(f"{options.file}: its ids and lengths imply blocks of {request.block_size} tokens", file=sys.stderr)
        latest.append((line, request))
        yield line, request


def _run(requests: Requests, config: CacheConfig, backend: Backend, history: History | None) -> Iterator[Figures]:
    """With a history to keep, it runs in lockstep with the reference."""
    reference, note = (REFERENCE, history.add) if history else (None, None)
    if isinstance(config, LifecycleConfig):
        return serve(requests, config, backend, reference, note)
    return prefill_only(requests, config, backend, reference, note)


def _with_progress(run: Iterator[Figures]) -> Figures:
    """A terminal gets one line that is written over, and a log gets a line every few seconds."""
    terminal = sys.stderr.isatty()
    figures, shown = Figures(), time.monotonic()
    try:
        for figures in run:
            if time.monotonic() - shown > (0.2 if terminal else 5):
                line = f"{figures.requests} requests done, {figures.retractions} retractions"
                print(line, end="\r" if terminal else "\n", file=sys.stderr, flush=True)
                shown = time.monotonic()
    finally:
        if terminal:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
    if figures.requests == 0:
        raise BadInputError("the file has no request")
    return figures
