"""One pytest item for each case and backend."""

from collections.abc import Callable, Generator
from functools import partial

import msgspec
import pytest

from kvconform.conformance.catalog import FOLDER_OF
from kvconform.engine.scenario import Case
from kvconform.plugin.suite import Suite
from kvconform.plugin.summary import Summary, item_id
from kvconform.verdict.model import FAILURES, Result
from kvconform.worker.worker import DeadDeviceError

_SUITE = pytest.StashKey[Suite]()
_RESULT = pytest.StashKey[tuple[str, Result]]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "folder(name): runs the conformance cases of this folder's components")
    config.stash[_SUITE] = suite = Suite(config.option)
    config.add_cleanup(suite.close)
    if not hasattr(config, "workerinput"):  # Under pytest -n, the workers' reports reach the main process.
        config.pluginmanager.register(Summary(suite, config))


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
        if (earlier := request.node.stash.get(_RESULT, None)) and earlier[1].outcome in FAILURES:
            pytest.fail(earlier[1].message, pytrace=False)  # A rerun undoes no failure, in pytest's own counts either.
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
