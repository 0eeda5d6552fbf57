"""Keys as bytes, so that comparing two is one `memcmp`."""

from array import array
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from kvconform.contract import IllegalCallError
from kvconform.contract.caches import RadixKey
from kvconform.contract.requests import Req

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
    """With EAGLE, units `[a, b)` are tokens `[a, b]`. So pairs are never built, and pieces overlap by a token."""

    namespace: Hashable
    data: bytes
    length: int
    """In units, and whole pages."""


class KeyCodec:
    def __init__(self, page_size: int, is_eagle: bool) -> None:
        self._page_size = page_size
        self._overlap = int(is_eagle)

    def read(self, key: RadixKey) -> Key:
        tokens = as_int64(key.token_ids)
        length = max(len(tokens) - self._overlap, 0) & -self._page_size
        return Key((key.extra_key, key.cache_salt or None), tokens.tobytes(), length)

    def cut(self, data: bytes, start: int, end: int) -> bytes:
        """A copy of units `[start, end)`."""
        return data[start * TOKEN_BYTES : (end + self._overlap) * TOKEN_BYTES]

    def shared(self, piece: bytes, length: int, key: Key, at: int) -> int:
        """How many units, in whole pages, a piece of `length` units has in common with the key from `at` on."""
        if length <= key.length - at and key.data.startswith(piece, at * TOKEN_BYTES):
            return length
        count = min(length, key.length - at) + self._overlap
        differs = np.frombuffer(piece, np.int64, count) != np.frombuffer(key.data, np.int64, count, at * TOKEN_BYTES)
        first = int(differs.argmax())
        return ((first if differs[first] else count) - self._overlap) & -self._page_size
