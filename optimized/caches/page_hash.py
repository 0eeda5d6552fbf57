"""storage.page_hash. The tokens are packed once, and each page is a slice of that."""

from collections.abc import Sequence
from hashlib import sha256

import numpy as np
import torch

from kvconform.contract import IllegalCallError
from kvconform.contract.caches.configs import PageHashConfig
from kvconform.optimized.caches.keys import as_int64
from kvconform.optimized.checks import check
from kvconform.optimized.kernels import Kernels


class PageHasher:
    def __init__(self, config: PageHashConfig, kernels: Kernels, device: torch.device) -> None:
        self.page_size = config.page_size

    def hash(self, token_ids: Sequence[int], prior_hash: str | None = None, *, bigram: bool = False) -> str:
        return sha256(_raw(prior_hash) + _pack(token_ids, bigram)).hexdigest()

    def hash_pages(self, token_ids: Sequence[int], prior_hash: str | None = None, *, bigram: bool = False) -> list[str]:
        last, data = _raw(prior_hash), _pack(token_ids, bigram)
        step = self.page_size * (8 if bigram else 4)
        return [(last := sha256(last + data[at : at + step]).digest()).hex() for at in range(0, len(data), step)]

    def hash_to_int64(self, digest: str) -> int:
        return int(np.frombuffer(_raw(digest), ">i8")[0])


def _pack(token_ids: Sequence[int], bigram: bool) -> bytes:
    wide = np.frombuffer(as_int64(token_ids), np.int64)
    tokens = wide.astype("<u4")
    check(np.array_equal(tokens, wide), "a token is not an unsigned 32-bit number")
    return (tokens.repeat(2)[1:-1] if bigram else tokens).tobytes()


def _raw(digest: str | None) -> bytes:
    if digest is None:
        return b""
    try:
        raw = bytes.fromhex(digest)
    except ValueError as error:
        raise IllegalCallError(f"a digest is not hexadecimal: {error}") from error
    check(len(raw) == 32 and len(digest) == 64, "a digest must have 64 hex digits")
    return raw


CLASSES = {"storage.page_hash": PageHasher}
