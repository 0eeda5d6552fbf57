"""storage.page_hash: the names under which pages are stored."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise

from kvconform.contract.caches.configs import PageHashConfig
from kvconform.reference.caches import preconditions


class PageHasher:
    """The hash that names a page by its own tokens and by all tokens before it."""

    def __init__(self, config: PageHashConfig) -> None:
        self.page_size = config.page_size

    def hash(self, token_ids: Sequence[int], prior_hash: str | None = None, *, bigram: bool = False) -> str:
        """Gives one digest over the prior digest and all units. Rules: storage.page-hash."""
        return _digest(_digest_bytes(prior_hash), _units(token_ids, bigram)).hex()

    def hash_pages(self, token_ids: Sequence[int], prior_hash: str | None = None, *, bigram: bool = False) -> list[str]:
        """Gives a digest for each page of units, each chained to the one before. Rules: storage.page-hash."""
        digest, units = _digest_bytes(prior_hash), _units(token_ids, bigram)
        digests = []
        for start in range(0, len(units), self.page_size):
            digest = _digest(digest, units[start : start + self.page_size])
            digests.append(digest.hex())
        return digests

    def hash_to_int64(self, digest: str) -> int:
        """Reads the first 16 hex digits as a signed number. Rules: storage.hash-to-int64."""
        return int.from_bytes(_digest_bytes(digest)[:8], "big", signed=True)


def _units(token_ids: Sequence[int], bigram: bool) -> list[bytes]:
    preconditions.hashed_tokens(token_ids)
    tokens = [int(token).to_bytes(4, "little") for token in token_ids]
    return [first + second for first, second in pairwise(tokens)] if bigram else tokens


def _digest(prior: bytes, units: list[bytes]) -> bytes:
    return hashlib.sha256(prior + b"".join(units)).digest()


def _digest_bytes(digest: str | None) -> bytes:
    if digest is None:
        return b""
    preconditions.digest(digest)
    return bytes.fromhex(digest)


CLASSES = {"storage.page_hash": PageHasher}
