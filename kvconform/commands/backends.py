"""`kvconform backends`: each one is loaded in a worker, so one that crashes is listed too."""

import argparse
from contextlib import closing

from kvconform.backends import NAMES, registered
from kvconform.contract import BackendUnavailableError
from kvconform.options import TIME_LIMITS
from kvconform.worker.choice import Choice
from kvconform.worker.worker import Worker


def main(options: argparse.Namespace) -> int:
    for name in (*NAMES, *registered()):
        choice = Choice(name, None if name == "reference" else options.device)
        try:
            with closing(Worker(choice, TIME_LIMITS["standard"])) as worker:
                print(f"{name:10} can run here: {worker.facts.mode}, {worker.facts.device}")
        except BackendUnavailableError as error:
            print(f"{name:10} cannot run here: {error}")
    return 0
