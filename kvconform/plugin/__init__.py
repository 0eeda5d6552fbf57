"""The pytest plug-in: its options, and what a run does before it imports torch.

It has no entry point on purpose: `--backend`, `--device` and `--seed` would clash with the options of other
test suites in a vendor's environment. The checkout's conftest.py and `kvconform run` load it.
"""

import signal
import threading
from functools import partial

import pytest

from kvconform.options import add_run_options
from kvconform.verdict.folder import clear_folder


def pytest_addoption(parser: pytest.Parser) -> None:
    add_run_options(parser.getgroup("kvconform").addoption)


def pytest_configure(config: pytest.Config) -> None:
    """The import takes seconds. An earlier report goes before it, as the run may be killed in that time."""
    if config.option.report and not (config.option.help or hasattr(config, "workerinput")):
        try:
            clear_folder(config.option.report)
        except OSError as error:
            raise pytest.UsageError(str(error)) from error
    config.pluginmanager.import_plugin("kvconform.plugin.items")
    _end_on_signals(config)


def _end_on_signals(config: pytest.Config) -> None:
    """Makes SIGTERM and SIGHUP end the run as Ctrl-C does. Only the first counts, so that the report gets written."""
    received = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise KeyboardInterrupt(signal.Signals(number).name)

    for number in (signal.SIGTERM, signal.SIGHUP):
        if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
            config.add_cleanup(partial(_restore, number))
            signal.signal(number, interrupt)


def _restore(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
