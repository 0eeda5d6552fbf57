"""Keys as bytes, so that comparing two is one `memcmp`."""

from array import array
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from kvconform.contract import IllegalCallError
from kvconform.contract.caches import RadixKey
from kvconform.contract.caches.requests import Req

TOKEN_BYTES = 8


def as_int64(token_ids: Sequence[int]) -> "array[int]":
    if isinstance(token_ids, array) and token_ids.typecode == "q":
        return token_ids
    try:
        return array("q", token_ids)
    except (OverflowError, TypeError) as error:
        raise IllegalCallError(f"a token is not a 64-bit integer: {error}") from error


def request_key(req: Req, length: int) -> RadixKey:
    prompt = req.origin_input_ids
    tokens = prompt[:length] if length <= len(prompt) else prompt + req.output_ids[: length - len(prompt)]
    return RadixKey(tokens, req.extra_key, cache_salt=req.cache_salt)


class Key(NamedTuple):
    """A key's tokens as bytes. With EAGLE, units `[a, b)` are tokens `[a, b]`, so pieces overlap by a token."""

    namespace: Hashable
    data: memoryview
    length: int
    """The number of units, cut to whole pages."""


class KeyCodec:
    """Turns a caller's keys into bytes, and cuts and compares them in units."""

    def __init__(self, page_size: int, is_eagle: bool) -> None:
        self._page_size = page_size
        self._overlap = int(is_eagle)
        self.edge_bytes = (page_size + self._overlap) * TOKEN_BYTES
        """The length of one page of units."""

    def view(self, key: RadixKey) -> Key:
        """Reads a key with no copy. The result shares the caller's memory, so it must not outlast the call."""
        tokens = as_int64(key.token_ids)
        length = (len(tokens) - self._overlap) & -self._page_size if tokens else 0
        return Key((key.extra_key, key.cache_salt or None), memoryview(tokens).cast("B"), length)

    def read(self, key: RadixKey) -> Key:
        """Reads a key into a copy, which may be kept."""
        namespace, data, length = self.view(key)
        return Key(namespace, memoryview(bytes(data)), length)

    def cut(self, data: bytes | memoryview, start: int, end: int) -> bytes:
        """Gives a copy of units `[start, end)`."""
        return bytes(data[start * TOKEN_BYTES : (end + self._overlap) * TOKEN_BYTES])

    def shared(self, piece: bytes, length: int, key: Key, at: int) -> int:
        """Counts the units, in whole pages, that a piece of `length` units has in common with the key from `at` on."""
        if at + length > key.length:
            length = key.length - at
        theirs = key.data[at * TOKEN_BYTES : (at + length + self._overlap) * TOKEN_BYTES]
        if piece.startswith(theirs):
            return length
        # A bisection over pages. Each comparison stops at its first difference, so the rest is never read.
        page_bytes, overlap_bytes = self._page_size * TOKEN_BYTES, self._overlap * TOKEN_BYTES
        equal, unequal = 0, length // self._page_size
        while unequal - equal > 1:
            middle, start = (equal + unequal) >> 1, equal * page_bytes
            if piece.startswith(theirs[start : middle * page_bytes + overlap_bytes], start):
                equal = middle
            else:
                unequal = middle
        return equal * self._page_size
