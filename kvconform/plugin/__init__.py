"""The pytest plug-in: options, one item per case and backend, and the summary.

It has no entry point on purpose: `--backend`, `--device` and `--seed` would clash with the options of other
test suites in a vendor's environment. The checkout's conftest.py and `kvconform run` load it.
"""

from collections.abc import Callable
from pathlib import Path

import pytest

from kvconform.engine.scenario import LEVELS, Case
from kvconform.plugin.suite import Suite
from kvconform.plugin.summary import Summary

_SUITE = pytest.StashKey[Suite]()


def pytest_addoption(parser: pytest.Parser) -> None:
    option = parser.getgroup("kvconform").addoption
    option(
        "--backend",
        action="append",
        default=[],
        metavar="NAME",
        help="a backend's name or module:attribute; repeatable (default: every optimized one that can run here)",
    )
    option("--device", help="a torch device (default: a GPU if there is one, else the CPU)")
    option("--level", choices=LEVELS, default="standard", help="how many cases to run (default: standard)")
    option("--seed", type=int, default=0, help="seeds the generated scenarios (default: 0)")
    option("--workload", type=Path, metavar="FILE", help="adds scenarios with a Mooncake file's request lengths")
    option(
        "--failures",
        type=Path,
        default=Path("kvconform-failures"),
        metavar="DIR",
        help="where the traces of failures go (default: kvconform-failures)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "component(name): runs this component's conformance cases")
    config.stash[_SUITE] = suite = Suite(config)
    if not hasattr(config, "workerinput"):  # Under pytest -n, the workers' reports reach the main process.
        config.pluginmanager.register(Summary(suite))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("component"):
        suite = metafunc.config.stash[_SUITE]
        cases = [case for case in suite.cases if case.id.partition("/")[0] == marker.args[0]]
        items = [pytest.param(name, case, id=f"{name}-{case.id}") for name in suite.backends for case in cases]
        metafunc.parametrize(("backend", "case"), items)


@pytest.fixture
def conforms(request: pytest.FixtureRequest) -> Callable[[str, Case], None]:
    """Runs a case on a backend. It fails with the report, or skips if the backend does not support the case."""
    return lambda backend, case: request.config.stash[_SUITE].check(backend, case, request.node.user_properties)
