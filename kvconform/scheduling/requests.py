"""The requests of a workload: read from a Mooncake-format file, or drawn from a seed."""

import itertools
from array import array
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Annotated

import msgspec
import numpy as np

from kvconform.engine.jsonl import parse, read_lines

BLOCK = 512
MAX_REQUEST_TOKENS = 1 << 21


class Lengths(msgspec.Struct, frozen=True):
    """The token counts of one request."""

    input_length: Annotated[int, msgspec.Meta(ge=0)]
    output_length: Annotated[int, msgspec.Meta(ge=0)]

    def __post_init__(self) -> None:
        if self.num_tokens > MAX_REQUEST_TOKENS:
            raise ValueError(f"a request of {self.num_tokens} tokens is past the limit of {MAX_REQUEST_TOKENS}")

    @property
    def num_tokens(self) -> int:
        return self.input_length + self.output_length


class Request(Lengths, frozen=True):
    """Each id stands for a block of prompt tokens. Equal ids mean an equal prefix."""

    hash_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=2**54)]]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.hash_ids) * BLOCK < self.input_length:
            due = -(-self.input_length // BLOCK)
            raise ValueError(f"input_length {self.input_length} needs {due} hash_ids, not {len(self.hash_ids)}")

    def prompt(self) -> "array[int]":
        blocks = np.array(self.hash_ids[: -(-self.input_length // BLOCK)], dtype=np.int64)
        return array("q", (blocks[:, None] * BLOCK + np.arange(BLOCK)).ravel()[: self.input_length].tobytes())


def read_requests(path: Path) -> Iterator[tuple[int, Request]]:
    """Each with its line number. It reads no further than it is asked to."""
    return ((number, parse(number, text, Request)) for number, text in read_lines(path))


def synthetic_requests(seed: int, max_tokens: int) -> Iterator[tuple[int, Request]]:
    """Endless conversations. A turn starts from one of four system prompts, or continues a recent turn."""
    random, fresh = Random(seed), itertools.count(4)
    recent: list[list[int]] = []
    for number in itertools.count(1):
        start = random.choice(recent) if recent and random.random() < 0.6 else [random.randrange(4)]
        ids = [*start, *itertools.islice(fresh, random.randint(1, 12))]
        output_length = min(random.randint(1, 64), max_tokens // 2)
        input_length = min(len(ids) * BLOCK - random.randrange(BLOCK), max_tokens - output_length)
        recent = [*recent[-99:], ids[: input_length // BLOCK]]
        yield number, Request(input_length, output_length, ids)
