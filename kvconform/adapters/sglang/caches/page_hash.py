"""SGLang's page hash. Its first use compiles a C++ extension."""

from array import array
from collections.abc import Sequence
from typing import Any

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, takes
from kvconform.contract.caches.configs import PageHashConfig


class PageHash:
    def __init__(self, sglang: Installation, get_hash_str: Any, config: PageHashConfig) -> None:
        self._get_hash_str, self._page_size = get_hash_str, config.page_size
        self._key = sglang.find("mem_cache.radix_cache:RadixKey")
        self.hash_to_int64 = sglang.find("mem_cache.utils:hash_str_to_int64")

    def hash(self, token_ids: Sequence[int], prior_hash: str | None = None, *, bigram: bool = False) -> Any:
        return self._get_hash_str(self._key(array("q", token_ids), is_bigram=bigram), prior_hash)

    def hash_pages(self, token_ids: Sequence[int], prior_hash: str | None = None, *, bigram: bool = False) -> Any:
        key = self._key(array("q", token_ids), is_bigram=bigram)
        return self._get_hash_str(key, prior_hash, page_size=self._page_size)


def _left_out(sglang: Installation) -> list[str]:
    return [] if takes(sglang.find(_HASH), "page_size") else ["hash_pages"]


_HASH = "mem_cache.utils:get_hash_str"
PARTS = {PageHashConfig.component: Part(_HASH, PageHash, left_out=_left_out)}
