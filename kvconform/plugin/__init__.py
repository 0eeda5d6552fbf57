"""The pytest plug-in: options, one item per case and backend, and the summary.

It has no entry point on purpose: `--backend`, `--device` and `--seed` would clash with the options of other
test suites in a vendor's environment. The checkout's conftest.py and `kvconform run` load it.
"""

import signal
import threading
from collections.abc import Callable, Generator
from functools import partial

import msgspec
import pytest

from kvconform.conformance.catalog import FOLDER_OF
from kvconform.engine.scenario import Case
from kvconform.options import add_run_options
from kvconform.plugin.suite import Suite
from kvconform.plugin.summary import Summary, item_id
from kvconform.verdict.files import clear_folder
from kvconform.verdict.model import Result
from kvconform.worker.worker import DeadDeviceError

_SUITE = pytest.StashKey[Suite]()
_RESULT = pytest.StashKey[tuple[str, Result] | None]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add_run_options(parser.getgroup("kvconform").addoption)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "folder(name): runs the conformance cases of this folder's components")
    is_main = not hasattr(config, "workerinput")  # Under pytest -n, the workers' reports reach the main process.
    if is_main and config.option.report and not config.option.help:
        try:
            clear_folder(config.option.report)
        except OSError as error:
            raise pytest.UsageError(str(error)) from error
    _end_on_signals(config)
    config.stash[_SUITE] = suite = Suite(config.option)
    config.add_cleanup(suite.close)
    if is_main:
        config.pluginmanager.register(Summary(suite, config))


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


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("folder"):
        suite = metafunc.config.stash[_SUITE]
        cases = [case for case in suite.shard if FOLDER_OF[case.id.partition("/")[0]] == marker.args[0]]
        items = [pytest.param(name, case, id=item_id(name, case.id)) for name in suite.load() for case in cases]
        metafunc.parametrize(("backend", "case"), items)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """pytest makes a skipped item of a test with no parameters, such as a folder with no case in this shard."""
    items[:] = [item for item in items if not (item.get_closest_marker("folder") and item.get_closest_marker("skip"))]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call" and item.stash.get(_RESULT, None):
        vars(report)["kvconform"] = msgspec.to_builtins(item.stash[_RESULT])
    return report


@pytest.fixture
def conforms(request: pytest.FixtureRequest) -> Callable[[str, Case], None]:
    """Runs a case on a backend. Unsupported is a skip to pytest, and waived an expected failure."""

    def announce(backend: str, result: Result) -> None:
        """Sends a result ahead of the item's own report, in one that pytest does not count."""
        report = pytest.TestReport(request.node.nodeid, request.node.location, {}, "passed", None, "setup")
        vars(report)["kvconform"] = msgspec.to_builtins((backend, result))
        request.node.ihook.pytest_runtest_logreport(report=report)

    def check(backend: str, case: Case) -> None:
        checker = request.config.stash[_SUITE].load()[backend]
        request.node.stash[_RESULT] = None
        try:
            result = checker.check(case, partial(announce, backend))
        except DeadDeviceError as error:
            request.session.shouldfail = str(error)
            result = Result(case.id, "not run", message=str(error))
        request.node.user_properties += [("backend", backend), ("mode", checker.facts.mode)]
        request.node.stash[_RESULT] = backend, result
        if result.outcome in ("unsupported", "not run"):
            pytest.skip(f"{result.outcome}: {result.message}")
        if result.outcome == "waived":
            pytest.xfail(result.message.partition("\n")[0])
        if result.outcome != "passed":
            pytest.fail(result.message, pytrace=False)

    return check
