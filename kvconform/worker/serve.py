"""The main function of a worker process."""

import faulthandler
import os
import pickle
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from kvconform.contract import BackendUnavailableError
from kvconform.engine.errors import BadInputError, UnsupportedError
from kvconform.worker.candidate import Candidate
from kvconform.worker.choice import Choice
from kvconform.worker.standby import stand_by


def serve(connection: Connection, choice: Choice, journal: Path, log: Path) -> None:
    """Says that it has started, then sends the facts, then an outcome or an error for each scenario."""
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    faulthandler.enable(output, all_threads=False)
    connection.send(None)
    try:
        candidate = Candidate(choice, journal)
    except BackendUnavailableError as error:
        connection.send(error)
        return
    connection.send(candidate.facts())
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
