"""Allocator scenarios with the request lengths of a Mooncake-format file."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from random import Random

from kvconform.conformance.allocators import moves
from kvconform.conformance.allocators.components import PAGED, SWA, TOKEN
from kvconform.conformance.allocators.traffic import WHOLE_ROW, config_of
from kvconform.conformance.allocators.window_moves import Slide
from kvconform.engine.component import Component
from kvconform.engine.errors import BadInputError
from kvconform.engine.jsonl import parse, read_lines
from kvconform.engine.scenario import Case, Level, Move, Scenario
from kvconform.scheduling.requests import Lengths

NUM_REQUESTS = {"smoke": 20, "standard": 200, "deep": 1000}
CHUNK_TOKENS = 16384
DECODE_STEPS = 2
"""After each prefill. A request gets the rest of its output in one extend, when it leaves."""
MAX_RUNNING = 16
WINDOW_TOKENS = 4096


def workload_cases(path: Path, level: Level) -> list[Case]:
    requests = [parse(number, text, Lengths) for number, text in read_lines(path)]
    if not any(request.num_tokens for request in requests):
        raise BadInputError("the file has no request with a token")
    return [
        Case(
            f"{component.name}/workload/page{page_size}",
            level,
            partial(_scenario, component, page_size, requests, level),
        )
        for component, page_size in ((TOKEN, 1), (PAGED, 16), (SWA, 64))
    ]


def sample(requests: list[Lengths], count: int, random: Random) -> list[Lengths]:
    """In file order. They include the longest prompt and the longest request."""
    places = range(len(requests))
    chosen = {
        max(places, key=lambda at: requests[at].input_length),
        max(places, key=lambda at: requests[at].num_tokens),
        *random.sample(places, min(count, len(requests))),
    }
    return [requests[at] for at in sorted(chosen)]


def _scenario(component: Component, page_size: int, requests: list[Lengths], level: Level, random: Random) -> Scenario:
    chosen = sample(requests, NUM_REQUESTS[level], random)
    pages = [-(-request.num_tokens // page_size) for request in chosen]
    num_pages = max(pages) + max(pages) // 2
    steps = _serve(chosen, pages, num_pages, slides=component is SWA)
    return Scenario(component, config_of(component, num_pages, page_size), [*steps, moves.Drain()])


def _serve(requests: list[Lengths], pages: list[int], num_pages: int, slides: bool) -> Iterator[Move]:
    """A request is admitted once all of it fits, so nothing is refused and every length is really allocated."""
    running: deque[int] = deque()
    output_left = [request.output_length for request in requests]

    def finish_oldest() -> Iterator[Move]:
        done = running.popleft()
        yield moves.Grow([(done, output_left[done])])
        prompt_and_output = [(0, requests[done].input_length), (0, WHOLE_ROW)]
        yield moves.FinishInPieces(done, prompt_and_output) if done % 2 else moves.Finish([done])

    for number, request in enumerate(requests):
        while len(running) == MAX_RUNNING or pages[number] + sum(pages[each] for each in running) > num_pages:
            yield from finish_oldest()
        running.append(number)
        for start in range(0, request.input_length, CHUNK_TOKENS):
            yield moves.Grow([(number, min(CHUNK_TOKENS, request.input_length - start))])
        if slides and request.input_length > WINDOW_TOKENS:
            yield Slide(number, request.input_length - WINDOW_TOKENS)
        for _ in range(DECODE_STEPS):
            decoding = [each for each in running if output_left[each]]
            yield moves.decode(decoding)
            for each in decoding:
                output_left[each] -= 1
    while running:
        yield from finish_oldest()
