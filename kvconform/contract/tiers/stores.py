"""Stores of KV pages: the tier below the host pool."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from kvconform.contract.configs import Config


class StoreConfig(Config, frozen=True, kw_only=True):
    """The config of any store. The built-in one keeps its pages in memory."""

    component = "storage.store"
    debug: bool = False


class FileStoreConfig(Config, frozen=True, kw_only=True):
    """The config of a store whose pages outlive the process.

    Its factory takes `folder=`, a Path that need not exist.
    """

    component = "storage.files"
    debug: bool = False


class Scope(NamedTuple):
    """All that decides a page's bytes other than its tokens, which are all that its digest covers."""

    model: str
    layout: str
    rank: int = 0
    namespace: str = ""


class PageStore(Protocol):
    """A store of pages of bytes. Scopes share no pages, and several threads may call at once.

    A key is a page's digest: 64 lowercase hex digits. Anything else is an IllegalCallError. The keys of one call are a
    chain, of which only the leading pages are of use. So each call stops at the first page that fails.
    """

    def batch_exists(self, scope: Scope, keys: Sequence[str]) -> int:
        """Counts the leading keys that have a page. A later read may still find one gone or damaged."""

    def batch_get(self, scope: Scope, keys: Sequence[str]) -> list[bytes]:
        """Gives the pages before the first miss. A torn or corrupt page is a miss, and leaves the store."""

    def batch_set(self, scope: Scope, keys: Sequence[str], pages: Sequence[bytes]) -> int:
        """Stores the leading pages, and counts them. A page appears whole or not at all. A full disk is no error."""

    def remove(self, scope: Scope, key: str) -> None:
        """Removes a page, which need not exist."""

    def keys(self, scope: Scope) -> list[str]:
        """Lists a scope's keys, sorted. It is for checks and for cleaning up, and the cache does not call it."""
