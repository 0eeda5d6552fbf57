"""The requests of a workload: read from a Mooncake-format file, or drawn from a seed."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from kvconform.engine.errors import BadInputError
from kvconform.engine.jsonl import parse, read_lines

BLOCK = 512
"""The number of tokens that an id stands for in Mooncake's own files."""
MAX_REQUEST_TOKENS = 1 << 21
_BLOCK_SIZES = [1 << power for power in range(MAX_REQUEST_TOKENS.bit_length())]
_HEAD_REQUESTS, _HEAD_IDS = 1000, 1 << 20
"""The block size follows from the start of a file, up to this many requests or ids."""


class Lengths(msgspec.Struct, frozen=True):
    """The token counts of one request."""

    file_format: ClassVar[str] = (
        "A workload is JSON Lines in Mooncake's format, with one request on each line, such as "
        '{"input_length": 600, "output_length": 3, "hash_ids": [0, 1]}'
    )
    input_length: Annotated[int, msgspec.Meta(ge=0)]
    output_length: Annotated[int, msgspec.Meta(ge=0)]

    def __post_init__(self) -> None:
        if self.num_tokens > MAX_REQUEST_TOKENS:
            raise ValueError(f"a request of {self.num_tokens} tokens is past the limit of {MAX_REQUEST_TOKENS}")

    @property
    def num_tokens(self) -> int:
        return self.input_length + self.output_length


class _Line(Lengths, frozen=True):
    """A request as a file has it. The file does not say how many tokens an id stands for."""

    hash_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=2**54)]]

    def ids_needed(self, block_size: int) -> int:
        return -(-self.input_length // block_size)

    def could_have(self, block_size: int) -> bool:
        """Some files also have ids for the output, or one to spare."""
        most = -(-self.num_tokens // block_size) + 1
        return not self.input_length or self.ids_needed(block_size) <= len(self.hash_ids) <= most


class Request(_Line, frozen=True):
    """Each id stands for a block of prompt tokens. Equal ids mean an equal prefix."""

    block_size: int = BLOCK

    def prompt(self) -> "array[int]":
        size = self.block_size
        blocks = np.array(self.hash_ids[: self.ids_needed(size)], dtype=np.int64)
        tokens = blocks[:, None] * size + np.arange(min(size, self.input_length))
        return array("q", tokens.ravel()[: self.input_length].tobytes())


def read_requests(path: Path, block_size: int | None = None) -> Iterator[tuple[int, Request]]:
    """Gives each request with its line number. A bad line raises BadInputError only when its turn comes.

    Without `block_size`, that follows from the ids and lengths at the start of the file.
    """
    lines = ((number, parse(number, text, _Line)) for number, text in read_lines(path))
    head, num_ids, deferred = [], 0, None
    try:
        for number, line in itertools.islice(lines, 0 if block_size else _HEAD_REQUESTS):
            head.append((number, line))
            if (num_ids := num_ids + len(line.hash_ids)) > _HEAD_IDS:
                break
    except BadInputError as error:
        deferred = error
    size = block_size or _implied_block_size([line for _, line in head])
    for number, line in itertools.chain(head, lines):
        if len(line.hash_ids) < line.ids_needed(size) or not (block_size or line.could_have(size)):
            raise BadInputError(_misfit(line, size), number)
        if size > BLOCK and max(line.hash_ids, default=0) >= 2**63 // size:
            raise BadInputError(f"with blocks of {size} tokens, hash_ids must be below {2**63 // size}", number)
        yield number, Request(line.input_length, line.output_length, line.hash_ids, size)
    if deferred:
        raise deferred


def _implied_block_size(lines: Sequence[_Line]) -> int:
    """Gives the power of two at which every prompt has exactly its ids. Without one, the first lines decide."""
    sizes = _BLOCK_SIZES
    for line in (line for line in lines if line.input_length):
        if not (fitting := [size for size in sizes if line.ids_needed(size) == len(line.hash_ids)]):
            if all(each.could_have(BLOCK) for each in lines):
                return BLOCK
            break
        sizes = fitting
    return BLOCK if BLOCK in sizes else sizes[0]


def _misfit(line: _Line, size: int) -> str:
    length, count = line.input_length, len(line.hash_ids)
    cause = f"input_length {length} needs {line.ids_needed(size)} hash_ids in blocks of {size} tokens, not {count}"
    least, most = -(-length // max(count, 1)), (length - 1) // max(count - 1, 1)
    if count < 2 or least > most:
        return cause
    sizes = f"{least} to {most}" if least < most else least
    return f"{cause}; that many would fit blocks of {sizes} tokens, and `workload --block-size` sets the size"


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
