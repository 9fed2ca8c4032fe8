"""The pytest plugin, which runs suites as tests.

pytest loads it in every session, so it imports the rest of evalfleet only when a suite runs.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from evals_orchestrator.pipeline.api import SuiteArgument
    from evals_orchestrator.runs.stored_run import StoredRun

_SUITE_GLOBS_INI_KEY = "evalfleet_suites"
_BASELINE_CHANGES_KEY = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(_SUITE_GLOBS_INI_KEY, "globs of the suite files to run as tests", type="args")
    group = parser.getgroup("evalfleet")
    group.addoption("--evalfleet-update", action="store_true", help="record the suites' baselines")
    force_help = "with --evalfleet-update, replace even a better, larger or unrelated baseline"
    group.addoption("--evalfleet-force", action="store_true", help=force_help)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "evalfleet: a suite file that runs as a test")
    if config.getoption("evalfleet_force") and not config.getoption("evalfleet_update"):
        raise pytest.UsageError("--evalfleet-force needs --evalfleet-update.")


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if lines := config.stash.get(_BASELINE_CHANGES_KEY, []):
        terminalreporter.section("evalfleet baselines")
        for line in lines:
            terminalreporter.write_line(line)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if any(file_path.match(pattern) for pattern in parent.config.getini(_SUITE_GLOBS_INI_KEY)):
        return SuiteFileCollector.from_parent(parent, path=file_path)
    return None


# The return type is quoted, because pytest 8.3 evaluates a fixture's annotations at start-up.
@pytest.fixture
def run_suite(request: pytest.FixtureRequest) -> Callable[..., "StoredRun"]:  # noqa: UP037
    """Return a function that runs a suite, and fails the test with the report unless it passes.

    The function takes a Suite or a path relative to the test file, and the options of
    `evals_orchestrator.run`. It returns the stored run.
    """

    def run_and_check(suite: SuiteArgument, **options: Any) -> StoredRun:
        __tracebackhide__ = True
        suite = request.path.parent / suite if isinstance(suite, str | Path) else suite
        return _run_suite_or_fail(suite, request.config, options)

    return run_and_check


class SuiteFileCollector(pytest.File):
    """Collects a suite file as one test, named `gate`."""

    def collect(self) -> Iterator[pytest.Item]:
        item = SuiteTestItem.from_parent(self, name="gate")
        item.add_marker("evalfleet")
        yield item


class SuiteTestItem(pytest.Item):
    """Runs a suite file, and passes if its gate passes."""

    def runtest(self) -> None:
        _run_suite_or_fail(self.path, self.config, {})

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.path.name


def _run_suite_or_fail(
    suite: SuiteArgument, config: pytest.Config, options: dict[str, Any]
) -> StoredRun:
    """Run `suite`. An inconclusive run also fails the test, because a skip would hide an outage."""
    # Deferred for the start-up time of pytest.
    from evals_core.errors import EvalError
    from evals_core.reports import text_report
    from evals_orchestrator.pipeline import api
    from evals_orchestrator.suites.settings import get_suite_settings
    from evals_workers.redaction import redact_secrets

    try:
        suite = api.resolve_suite(suite)
        baseline = options.get("baseline", get_suite_settings(suite).baseline_path)
        if baseline is not None and config.getoption("evalfleet_update"):
            options = {"update": True} | options
        if options.get("update") and config.getoption("evalfleet_force"):
            options = {"force": True} | options
        run = api.run(suite, **options)
        config.stash.setdefault(_BASELINE_CHANGES_KEY, []).extend(run.baseline_changes)
    except EvalError as error:
        message = redact_secrets(str(error))
    else:
        if run.verdict.status == "passed" or (run.header.updates_baseline and not run.stopped_by):
            return run
        message = text_report(*map(run.report, run.variants))
    pytest.fail(message, pytrace=False)
