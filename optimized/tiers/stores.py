"""storage.store and storage.files. docs/contract/storage.md has the format of the files."""

import json
import re
import secrets
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from itertools import takewhile
from os.path import isfile
from pathlib import Path
from typing import cast

import torch

from kvconform.contract import IllegalCallError
from kvconform.contract.tiers.stores import FileStoreConfig, Scope, StoreConfig
from kvconform.optimized.checks import check
from kvconform.optimized.kernels import Kernels

_DIGEST = re.compile("[0-9a-f]{64}")
_MAGIC = b"kvconform-page/1\n"
_HEADER_BYTES = len(_MAGIC) + sha256().digest_size
_STALE_SECONDS = 60 * 60


class MemoryStore:
    def __init__(self, config: StoreConfig, kernels: Kernels, device: torch.device) -> None:
        self._scopes: dict[Scope, dict[str, bytes]] = {}

    def batch_exists(self, scope: Scope, keys: Sequence[str]) -> int:
        return len(self.batch_get(scope, keys))

    def batch_get(self, scope: Scope, keys: Sequence[str]) -> list[bytes]:
        return _leading(map(self._scopes.get(scope, {}).get, checked_keys(keys)))

    def batch_set(self, scope: Scope, keys: Sequence[str], pages: Sequence[bytes]) -> int:
        self._scopes.setdefault(scope, {}).update(_pairs(keys, [bytes(page) for page in pages]))
        return len(keys)

    def remove(self, scope: Scope, key: str) -> None:
        self._scopes.get(scope, {}).pop(checked_keys([key])[0], None)

    def keys(self, scope: Scope) -> list[str]:
        return sorted(self._scopes.get(scope, {}).copy())


class FileStore:
    """A store with one file for each page. It keeps no index, so processes may share a folder.

    It never syncs, as a file that a power cut tears fails its checksum.
    """

    def __init__(self, config: FileStoreConfig, kernels: Kernels, device: torch.device, folder: Path) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._root = Path(folder, "v1").absolute()
        self._unfinished = self._root / "unfinished"
        for left in self._unfinished.glob("*"):  # A young one may have a live writer.
            with suppress(OSError):
                if left.stat().st_mtime < time.time() - _STALE_SECONDS:
                    left.unlink()

    def _file(self, scope: Scope, key: str) -> str:
        return f"{self._root}/{_scope_digest(scope)}/{key[:2]}/{key}.page"

    def batch_exists(self, scope: Scope, keys: Sequence[str]) -> int:
        return len(list(takewhile(isfile, (self._file(scope, key) for key in checked_keys(keys)))))

    def batch_get(self, scope: Scope, keys: Sequence[str]) -> list[bytes]:
        return _leading(self._read(scope, key) for key in checked_keys(keys))

    def _read(self, scope: Scope, key: str) -> bytes | None:
        path = Path(self._file(scope, key))
        with suppress(OSError):
            with path.open("rb", buffering=0) as file:
                header, page = file.read(_HEADER_BYTES), file.readall()
            if header == _header(scope, key, page):
                return page
            path.unlink()
        return None

    def batch_set(self, scope: Scope, keys: Sequence[str], pages: Sequence[bytes]) -> int:
        for count, (key, page) in enumerate(_pairs(keys, pages)):
            draft, path = self._unfinished / secrets.token_hex(16), Path(self._file(scope, key))
            try:
                for folder in (draft.parent, path.parent):
                    folder.mkdir(parents=True, exist_ok=True)
                with draft.open("xb") as file:
                    file.writelines((_header(scope, key, page), page))
                draft.replace(path)
            except OSError:
                with suppress(OSError):
                    draft.unlink()
                return count
        return len(keys)

    def remove(self, scope: Scope, key: str) -> None:
        Path(self._file(scope, *checked_keys([key]))).unlink(missing_ok=True)

    def keys(self, scope: Scope) -> list[str]:
        stems = (path.stem for path in (self._root / _scope_digest(scope)).glob("??/*.page"))
        return sorted(filter(_DIGEST.fullmatch, stems))


@lru_cache(maxsize=256)
def _scope_digest(scope: Scope) -> str:
    return sha256(json.dumps(scope).encode()).hexdigest()


def _header(scope: Scope, key: str, page: bytes) -> bytes:
    checksum = sha256(f"{_scope_digest(scope)}{key}".encode())
    checksum.update(page)
    return _MAGIC + checksum.digest()


def checked_keys(keys: Sequence[str]) -> Sequence[str]:
    """Gives the keys, if each is a digest. This check is always on, since a key becomes part of a path."""
    for key in keys:
        if not _DIGEST.fullmatch(key):
            raise IllegalCallError(f"a key must be a digest of 64 lowercase hex digits, not {key[:80]!r}")
    return keys


def _pairs(keys: Sequence[str], pages: Sequence[bytes]) -> Iterable[tuple[str, bytes]]:
    check(len(keys) == len(pages), "each key needs one page")
    return zip(checked_keys(keys), pages, strict=True)


def _leading(pages: Iterable[bytes | None]) -> list[bytes]:
    return cast(list[bytes], list(takewhile(lambda page: page is not None, pages)))


CLASSES = {"storage.store": MemoryStore, "storage.files": FileStore}
