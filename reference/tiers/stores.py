"""storage.store and storage.files. docs/contract/storage.md has the format of the files."""

import hashlib
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kvconform.contract.tiers.stores import FileStoreConfig, Scope, StoreConfig
from kvconform.reference.tiers import preconditions

FIRST_LINE = b"kvconform-page/1\n"
ABANDONED_AFTER_SECONDS = 3600


class Store(ABC):
    """A store of pages. This class has the calls on chains of pages, and a subclass has those on one page."""

    @abstractmethod
    def _has(self, scope: Scope, key: str) -> bool: ...

    @abstractmethod
    def _get(self, scope: Scope, key: str) -> bytes | None: ...

    @abstractmethod
    def _set(self, scope: Scope, key: str, page: bytes) -> bool: ...

    def batch_exists(self, scope: Scope, keys: Sequence[str]) -> int:
        """Counts the keys before the first that has no page. Rules: store.leading-pages."""
        preconditions.digests(keys)
        count = 0
        while count < len(keys) and self._has(scope, keys[count]):
            count += 1
        return count

    def batch_get(self, scope: Scope, keys: Sequence[str]) -> list[bytes]:
        """Gives the pages before the first that is missing. Rules: store.leading-pages."""
        preconditions.digests(keys)
        pages = []
        for key in keys:
            if (page := self._get(scope, key)) is None:
                break
            pages.append(page)
        return pages

    def batch_set(self, scope: Scope, keys: Sequence[str], pages: Sequence[bytes]) -> int:
        """Stores the pages up to the first that fails, and counts those stored. Rules: store.write."""
        preconditions.batch_set(keys, pages)
        count = 0
        while count < len(keys) and self._set(scope, keys[count], bytes(pages[count])):
            count += 1
        return count


class MemoryStore(Store):
    """A store in a dict. Each step on it is one atomic dict operation, so it needs no lock. Rules: store.threads."""

    def __init__(self, config: StoreConfig) -> None:
        self._pages: dict[tuple[Scope, str], bytes] = {}

    def _has(self, scope: Scope, key: str) -> bool:
        return (scope, key) in self._pages

    def _get(self, scope: Scope, key: str) -> bytes | None:
        return self._pages.get((scope, key))

    def _set(self, scope: Scope, key: str, page: bytes) -> bool:
        self._pages[scope, key] = page
        return True

    def remove(self, scope: Scope, key: str) -> None:
        """Removes a page, which need not exist. Rules: store.keys."""
        preconditions.digests([key])
        self._pages.pop((scope, key), None)

    def keys(self, scope: Scope) -> list[str]:
        """Lists the keys of a scope, sorted. Rules: store.keys."""
        return sorted(key for its_scope, key in list(self._pages) if its_scope == scope)


class FileStore(Store):
    """A store with one file for each page, and no state but its folder. Rules: store.durable."""

    def __init__(self, config: FileStoreConfig, folder: Path) -> None:
        self._folder = Path(folder).absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        for unfinished in self._folder.glob("v1/unfinished/*"):
            with suppress(OSError):
                if time.time() - unfinished.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                    unfinished.unlink()

    def _path(self, scope: Scope, key: str) -> Path:
        return self._folder / "v1" / _name_of(scope) / key[:2] / f"{key}.page"

    def _has(self, scope: Scope, key: str) -> bool:
        try:
            return self._path(scope, key).is_file()
        except OSError:
            return False

    def _get(self, scope: Scope, key: str) -> bytes | None:
        """Reads a page. A file with a wrong checksum is removed, and is a miss. Rules: store.damage-is-a-miss."""
        try:
            content = self._path(scope, key).read_bytes()
            page = content[len(FIRST_LINE) + 32 :]
            if content == _file_content(scope, key, page):
                return page
            self.remove(scope, key)
        except OSError:
            pass
        return None

    def _set(self, scope: Scope, key: str, page: bytes) -> bool:
        """Writes a page under another name first, as a rename is atomic. Rules: store.atomic, store.threads."""
        unfinished, path = self._folder / "v1" / "unfinished" / uuid.uuid4().hex, self._path(scope, key)
        try:
            for each in (unfinished, path):
                each.parent.mkdir(parents=True, exist_ok=True)
            unfinished.write_bytes(_file_content(scope, key, page))
            unfinished.replace(path)
        except OSError:
            with suppress(OSError):
                unfinished.unlink()
            return False
        return True

    def remove(self, scope: Scope, key: str) -> None:
        """Removes a page, which need not exist. Rules: store.keys."""
        preconditions.digests([key])
        self._path(scope, key).unlink(missing_ok=True)

    def keys(self, scope: Scope) -> list[str]:
        """Lists the keys of a scope, sorted. Rules: store.keys."""
        names = [path.stem for path in self._folder.glob(f"v1/{_name_of(scope)}/*/*.page")]
        return sorted(name for name in names if preconditions.DIGEST.fullmatch(name))


def _name_of(scope: Scope) -> str:
    return hashlib.sha256(json.dumps(list(scope)).encode()).hexdigest()


def _file_content(scope: Scope, key: str, page: bytes) -> bytes:
    """Gives the bytes of a page's file. The checksum covers the names too, so a misplaced file is a miss."""
    return FIRST_LINE + hashlib.sha256(_name_of(scope).encode() + key.encode() + page).digest() + page


CLASSES = {"storage.store": MemoryStore, "storage.files": FileStore}
