"""The calls on a store, and the accidents that can befall one. None of them knows the format of its files."""

import os
import resource
import signal
import tempfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from kvconform.conformance.kit.processes import Ended, run_apart
from kvconform.conformance.tiers import rules
from kvconform.contract import Backend
from kvconform.contract.tiers.stores import FileStoreConfig, PageStore, Scope
from kvconform.devices import device_label
from kvconform.engine.component import Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError, expect
from kvconform.engine.values import Value

MIN_FILE_LIMIT = 4096
"""A limit on files stands for a full disk only if it leaves room for any store's own records."""


class Shelf:
    """A store, and what it takes to open it again."""

    def __init__(self, backend: Backend, config: Any) -> None:
        self.open = partial(backend.create, config)
        if isinstance(config, FileStoreConfig):
            self._temporary = tempfile.TemporaryDirectory(prefix="kvconform-")
            self.folder = Path(self._temporary.name, "a new", "folder [1]")
            self.open = partial(self.open, folder=self.folder)
        self.store: PageStore = self.open()
        self.scopes: dict[Scope, None] = {}

    def __del__(self) -> None:
        if hasattr(self, "_temporary"):
            self._temporary.cleanup()

    def files(self) -> set[Path]:
        return {path for path in self.folder.rglob("*") if path.is_file()}


def summary(page: bytes) -> str:
    return f"{len(page)} bytes, crc {zlib.crc32(page):08x}"


@contextmanager
def _files_limited_to(num_bytes: int | None) -> Iterator[None]:
    """A write past the limit stores what fits and then fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes or before[0], before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


class InScope(Operation, frozen=True, kw_only=True):
    scope: tuple[str, str, int, str] = ("model", "layout", 0, "")

    def enter(self, shelf: Shelf) -> Scope:
        shelf.scopes[scope := Scope(*self.scope)] = None
        return scope


class Exists(InScope, frozen=True):
    op, rule, returns = "batch_exists", rules.STORE_LEADING_PAGES, True
    keys: list[str]

    def run(self, subject: Shelf, context: Context) -> Value:
        return subject.store.batch_exists(self.enter(subject), list(self.keys))


class Get(InScope, frozen=True):
    """It gives each page's length and CRC-32."""

    op, rule, returns = "batch_get", rules.STORE_LEADING_PAGES, True
    keys: list[str]

    def run(self, subject: Shelf, context: Context) -> Value:
        return [summary(page) for page in subject.store.batch_get(self.enter(subject), list(self.keys))]


class Set(InScope, frozen=True):
    op, rule, returns = "batch_set", rules.STORE_WRITE, True
    keys: list[str]
    pages: list[bytes]

    def run(self, subject: Shelf, context: Context) -> Value:
        return subject.store.batch_set(self.enter(subject), list(self.keys), list(self.pages))


class SetOnFullDisk(Set, frozen=True):
    """No file can grow past `file_limit` bytes."""

    op = "batch_set_on_full_disk"
    file_limit: Annotated[int, Meta(ge=MIN_FILE_LIMIT, le=1 << 30)] = MIN_FILE_LIMIT

    def run(self, subject: Shelf, context: Context) -> Value:
        with _files_limited_to(max(self.file_limit, MIN_FILE_LIMIT)):
            return super().run(subject, context)


class Remove(InScope, frozen=True):
    op, rule = "remove", rules.STORE_KEYS
    key: str

    def run(self, subject: Shelf, context: Context) -> None:
        subject.store.remove(self.enter(subject), self.key)


class Race(Operation, frozen=True):
    """Four threads work on the same few pages, in a scope of their own."""

    op, rule = "race", rules.STORE_THREADS
    rounds: Annotated[int, Meta(ge=0, le=10_000)]

    def run(self, subject: Shelf, context: Context) -> None:
        store, scope = subject.store, Scope("race", "layout")
        keys, pages = [f"{number:064x}" for number in range(3)], [bytes([fill]) * 70_000 for fill in (1, 2, 3)]

        def work(thread: int) -> list[str]:
            wrong = []
            for turn in range(thread, thread + self.rounds):
                if (stored := store.batch_set(scope, keys, pages)) < len(keys):
                    wrong.append(f"a write of {stored} pages")
                store.remove(scope, keys[turn % len(keys)])
                served = store.batch_get(scope, keys)
                wrong += [summary(seen) for seen, due in zip(served, pages, strict=False) if seen != due]
            return wrong

        with ThreadPoolExecutor(4) as threads:
            expect(
                rules.STORE_THREADS,
                "wrong results",
                [],
                [each for part in threads.map(work, range(4)) for each in part],
            )
        for key in keys:
            store.remove(scope, key)


class Reopen(Operation, frozen=True):
    op, rule = "reopen", rules.STORE_DURABLE

    def run(self, subject: Shelf, context: Context) -> None:
        subject.store = subject.open()


class Damage(Operation, frozen=True):
    """Stores a page in a scope of its own, changes the largest new file, and reads the page with a new store.

    `at` is a byte of that file. A negative one counts from its end. "swap" puts another page's file in its place.
    """

    op, rule = "damage", rules.STORE_DAMAGE_IS_A_MISS
    how: Literal["cut", "flip", "grow", "zero", "swap"]
    at: int = 0

    def run(self, subject: Shelf, context: Context) -> None:
        scope, keys = Scope("damage", "layout"), ["a" * 64, "b" * 64]
        pages = [bytes(range(256)) * 16, bytes(reversed(range(256))) * 16]
        path, other = (self._store(subject, scope, *pair) for pair in zip(keys, pages, strict=True))
        content = path.read_bytes()
        head, tail = content[: self.at % len(content)], content[self.at % len(content) :]
        changed = {
            "cut": head,
            "flip": head + bytes([tail[0] ^ 1]) + tail[1:],
            "grow": head + b"\0" + tail,
            "zero": head + bytes(len(tail)),
            "swap": other.read_bytes(),
        }
        path.write_bytes(changed[self.how])

        store = subject.store = subject.open()
        served = [summary(page) for page in store.batch_get(scope, keys[:1])]
        expect(rules.STORE_DAMAGE_IS_A_MISS, "pages served", served and [summary(pages[0])], served)
        expect(
            rules.STORE_DAMAGE_IS_A_MISS,
            "pages that exist after the read",
            len(served),
            store.batch_exists(scope, keys[:1]),
        )
        store.batch_set(scope, keys, pages)
        expect(rules.STORE_DAMAGE_IS_A_MISS, "it can be stored again", True, store.batch_get(scope, keys) == pages)
        for key in keys:
            store.remove(scope, key)

    @staticmethod
    def _store(shelf: Shelf, scope: Scope, key: str, page: bytes) -> Path:
        before = shelf.files()
        shelf.store.batch_set(scope, [key], [page])
        expect(rules.STORE_DURABLE, "the folder has a file", True, bool(after := shelf.files()))
        return max(after - before or after, key=lambda path: path.stat().st_size)


def _write_until_killed(open_store: Any, scope: Scope, keys: list[str], pages: list[bytes]) -> None:
    store = open_store()
    store.batch_set(scope, keys[:-1], pages[:-1])
    signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with _files_limited_to(len(pages[-1]) // 2):
        store.batch_set(scope, keys[-1:], pages[-1:])


class KilledWrite(InScope, frozen=True):
    """Another process stores these pages, and is killed halfway through the last. Then the store is opened again,
    at once and years later.
    """

    op, rule = "killed_write", rules.STORE_ATOMIC
    keys: list[str]
    pages: list[bytes]

    def run(self, subject: Shelf, context: Context) -> None:
        scope = self.enter(subject)
        if len(self.keys) != len(self.pages) or not self.keys or len(self.pages[-1]) < 2 * MIN_FILE_LIMIT:
            raise BadInputError(f"each key needs a page, and the last page {2 * MIN_FILE_LIMIT} bytes")
        subject.store.batch_exists(scope, self.keys)  # It refuses a malformed key here, and not in the other process.
        write = partial(_write_until_killed, subject.open, scope, self.keys, self.pages)
        (outcome,) = run_apart([write], 300, device_label(context.device))
        expect(rules.STORE_ATOMIC, "the writer's end", Ended(-signal.SIGKILL), outcome)
        subject.open()
        for path in subject.files():  # A store may now clear up after the writer, but a page never expires.
            os.utime(path, (0, 0))
        subject.store = subject.open()


ANY_STORE: list[type[Operation]] = [Exists, Get, Set, Remove, Race]
FILES: list[type[Operation]] = [*ANY_STORE, SetOnFullDisk, Reopen, Damage, KilledWrite]
