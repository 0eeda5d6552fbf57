"""The main function of a worker process."""

import copyreg
import faulthandler
import gc
import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import BinaryIO

import msgspec

from kvconform.contract import BackendUnavailableError
from kvconform.engine.errors import BadInputError, UnsupportedError
from kvconform.worker.candidate import Candidate
from kvconform.worker.choice import Choice
from kvconform.worker.standby import stand_by


def _unset() -> msgspec.UnsetType:
    return msgspec.UNSET


# Left to itself, pickle searches all loaded modules for this constant, at a cost of milliseconds for each call.
copyreg.pickle(msgspec.UnsetType, lambda _: (_unset, ()))


class _ImportNotes:
    """An import finder that finds nothing. It writes the name of each module that is asked for, once, to a file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._names: set[str] = set()

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name not in self._names and not self._file.closed:
            self._names.add(name)
            self._file.write(name.encode())


@contextmanager
def _imports_as_progress(journal: Path) -> Iterator[None]:
    """Lets the journal grow while a backend loads. A loop that tries one import over and over is still a hang."""
    with journal.open("wb", buffering=0) as file:
        sys.meta_path.insert(0, notes := _ImportNotes(file))
        try:
            yield
        finally:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not notes]


def serve(connection: Connection, choice: Choice, journal: Path, log: Path) -> None:
    """Sends its process id, then the facts, then an outcome or an error for each scenario."""
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    faulthandler.enable(output, all_threads=False)
    connection.send(os.getpid())
    try:
        with _imports_as_progress(journal):
            candidate = Candidate(choice, journal)
            facts = candidate.facts()
    except BackendUnavailableError as error:
        connection.send(error)
        return
    # The keeper removes this folder after a crash too. A port has by now chosen the places of its lasting caches.
    tempfile.tempdir = str(journal.parent)
    connection.send(facts)
    gc.freeze()  # The collector need not go through all that was imported, again and again.
    if candidate.forkable:
        faulthandler.disable()
        stand_by(connection)
        faulthandler.enable(output, all_threads=False)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            request = connection.recv_bytes()
            try:
                connection.send(candidate.attempt(pickle.loads(request)))
            except (BadInputError, UnsupportedError) as error:
                connection.send(error)
            except Exception:
                connection.send(RuntimeError(f"in the worker:\n{traceback.format_exc()}"))
