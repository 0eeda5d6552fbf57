"""storage.page_hash: the names under which pages are stored."""

import hashlib
import re
from collections.abc import Sequence
from itertools import pairwise

from kvconform.contract.caches.configs import PageHashConfig
from kvconform.reference.preconditions import require, require_within


class PageHasher:
    def __init__(self, config: PageHashConfig) -> None:
        self.page_size = config.page_size

    def hash(self, token_ids: Sequence[int], prior_hash: str | None = None, *, bigram: bool = False) -> str:
        return _digest(_read(prior_hash), _units(token_ids, bigram)).hex()

    def hash_pages(self, token_ids: Sequence[int], prior_hash: str | None = None, *, bigram: bool = False) -> list[str]:
        digest, units = _read(prior_hash), _units(token_ids, bigram)
        digests = []
        for start in range(0, len(units), self.page_size):
            digest = _digest(digest, units[start : start + self.page_size])
            digests.append(digest.hex())
        return digests

    def hash_to_int64(self, digest: str) -> int:
        return int.from_bytes(_read(digest)[:8], "big", signed=True)


def _units(token_ids: Sequence[int], bigram: bool) -> list[bytes]:
    require_within(token_ids, 0, 2**32 - 1, "token")
    tokens = [int(token).to_bytes(4, "little") for token in token_ids]
    return [first + second for first, second in pairwise(tokens)] if bigram else tokens


def _digest(prior: bytes, units: list[bytes]) -> bytes:
    return hashlib.sha256(prior + b"".join(units)).digest()


def _read(digest: str | None) -> bytes:
    if digest is None:
        return b""
    require(re.fullmatch("[0-9a-fA-F]{64}", digest) is not None, f"{digest[:80]!r} is not 64 hex digits")
    return bytes.fromhex(digest)
