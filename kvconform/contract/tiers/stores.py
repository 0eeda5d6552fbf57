"""Stores of KV pages: the tier below the host pool."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from kvconform.contract.configs import Config


class StoreConfig(Config, frozen=True, kw_only=True):
    """Any store. The built-in one keeps its pages in memory."""

    component = "storage.store"
    debug: bool = False


class FileStoreConfig(Config, frozen=True, kw_only=True):
    """A store whose pages outlive the process. Its factory takes `folder=`, a Path that need not exist yet."""

    component = "storage.files"
    debug: bool = False


class Scope(NamedTuple):
    """A digest covers tokens only. The scope has all else that decides a page's bytes."""

    model: str
    layout: str
    rank: int = 0
    namespace: str = ""


class PageStore(Protocol):
    """Bytes under keys. Scopes share no pages. Several threads may call at once.

    A key is a page's digest: 64 lowercase hex digits. Anything else is an IllegalCallError. The keys of one call
    are a chain, of which only the leading pages are of use. So each call stops at the first page that fails.
    """

    def batch_exists(self, scope: Scope, keys: Sequence[str]) -> int:
        """How many leading keys have a page. A later read may still find one gone or damaged."""

    def batch_get(self, scope: Scope, keys: Sequence[str]) -> list[bytes]:
        """The leading pages. A torn or corrupt page is a miss, and leaves the store."""

    def batch_set(self, scope: Scope, keys: Sequence[str], pages: Sequence[bytes]) -> int:
        """How many leading pages it stored. A page appears whole or not at all. A full disk is no error."""

    def remove(self, scope: Scope, key: str) -> None:
        """The page need not exist."""

    def keys(self, scope: Scope) -> list[str]:
        """Sorted. It is for checks and for cleaning up: the cache does not call it."""
