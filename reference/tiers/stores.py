"""storage.store and storage.files. docs/storage.md has the format of the files."""

import hashlib
import json
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kvconform.contract.tiers.stores import FileStoreConfig, Scope, StoreConfig
from kvconform.reference.preconditions import require

FIRST_LINE = b"kvconform-page/1\n"
ABANDONED_AFTER_SECONDS = 3600


class Store(ABC):
    """The calls on chains of pages, in terms of calls on one page."""

    @abstractmethod
    def _has(self, scope: Scope, key: str) -> bool: ...

    @abstractmethod
    def _get(self, scope: Scope, key: str) -> bytes | None: ...

    @abstractmethod
    def _set(self, scope: Scope, key: str, page: bytes) -> bool: ...

    def batch_exists(self, scope: Scope, keys: Sequence[str]) -> int:
        _require_digests(keys)
        count = 0
        while count < len(keys) and self._has(scope, keys[count]):
            count += 1
        return count

    def batch_get(self, scope: Scope, keys: Sequence[str]) -> list[bytes]:
        _require_digests(keys)
        pages = []
        for key in keys:
            if (page := self._get(scope, key)) is None:
                break
            pages.append(page)
        return pages

    def batch_set(self, scope: Scope, keys: Sequence[str], pages: Sequence[bytes]) -> int:
        _require_digests(keys)
        require(len(keys) == len(pages), f"there are {len(keys)} keys for {len(pages)} pages")
        count = 0
        while count < len(keys) and self._set(scope, keys[count], bytes(pages[count])):
            count += 1
        return count


class MemoryStore(Store):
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
        _require_digests([key])
        self._pages.pop((scope, key), None)

    def keys(self, scope: Scope) -> list[str]:
        return sorted(key for its_scope, key in list(self._pages) if its_scope == scope)


class FileStore(Store):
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
        """A rename is atomic, so the file is written under another name first."""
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
        _require_digests([key])
        self._path(scope, key).unlink(missing_ok=True)

    def keys(self, scope: Scope) -> list[str]:
        names = [path.stem for path in self._folder.glob(f"v1/{_name_of(scope)}/*/*.page")]
        return sorted(name for name in names if _is_digest(name))


def _name_of(scope: Scope) -> str:
    return hashlib.sha256(json.dumps(list(scope)).encode()).hexdigest()


def _file_content(scope: Scope, key: str, page: bytes) -> bytes:
    """The checksum covers the names too, so a file in the wrong place is a miss."""
    return FIRST_LINE + hashlib.sha256(_name_of(scope).encode() + key.encode() + page).digest() + page


def _is_digest(key: str) -> bool:
    return re.fullmatch("[0-9a-f]{64}", key) is not None


def _require_digests(keys: Sequence[str]) -> None:
    for key in keys:
        require(_is_digest(key), f"key {key[:80]!r} is not 64 lowercase hex digits")
