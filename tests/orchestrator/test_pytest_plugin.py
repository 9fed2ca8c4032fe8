import inspect
import subprocess
import sys

from evals_orchestrator import pytest_plugin

SUITE = {
    "name": "sums",
    "cases": [{"name": "one", "input": "1+1", "expected": "2", "output": "2"}],
    "scorers": {"right": "exact"},
}
REGRESSED_CASES = [SUITE["cases"][0] | {"output": "3"}]
TEST_MODULE_SOURCE = """
    from evals_core import Case, Suite

    def test_file(run_suite):
        assert run_suite("good.yaml").report().counts.scores == 1

    def test_undecided(run_suite):
        def raise_timeout(output):
            raise TimeoutError("the judge is away")

        run_suite(Suite("s", [Case("c", 1)], [raise_timeout], target=lambda input: input))
"""


def run_pytest(cli, *arguments):
    plugin_options = ["-p", "evals_orchestrator.pytest_plugin", "--disable-plugin-autoload"]
    command = [sys.executable, "-m", "pytest", "-v", *plugin_options, *arguments]
    return subprocess.run(command, cwd=cli.directory, capture_output=True, text=True).stdout


def test_suite_files_run_as_tests_and_failures_show_report(cli):
    cli.write_file("pytest.ini", "[pytest]\nevalfleet_suites = evals/*.yaml\n")
    cli.write_file("evals/good.yaml", SUITE)
    cli.write_file("evals/held.yaml", SUITE | {"baseline": "b.json"})
    cli.write_file("evals/typo.yaml", SUITE | {"gaet": {}})
    cli.write_file("evals/test_them.py", TEST_MODULE_SOURCE)
    cli.write_file("other.yaml", "not: a suite")
    assert "2 passed" in run_pytest(cli, "--evalfleet-update", "-m", "evalfleet", "-k", "not typo")

    cli.write_file("evals/held.yaml", SUITE | {"baseline": "b.json", "cases": REGRESSED_CASES})
    output = run_pytest(cli)
    for expected_text in (
        "3 failed, 2 passed",
        "evals/held.yaml::gate FAILED",
        "FAILED  sums, run",
        "- 1 regression",
        'gaet: unknown key. Did you mean "gate"?',
        "UNDECIDED  s, run",
        "the judge is away",
    ):
        assert expected_text in output
    assert "Traceback" not in output


def test_update_that_misses_a_threshold_needs_force(cli):
    suite = SUITE | {"baseline": "b.json", "gate": {"mean": 1}}
    cli.write_file("pytest.ini", "[pytest]\nevalfleet_suites = *.yaml\n")
    cli.write_file("suite.yaml", suite)
    cli("run", "--update")
    cli.write_file("suite.yaml", suite | {"cases": REGRESSED_CASES})
    output = run_pytest(cli, "--evalfleet-update")
    assert "1 failed" in output
    assert "--evalfleet-force in pytest" in output
    output = run_pytest(cli, "--evalfleet-update", "--evalfleet-force")
    assert "1 passed" in output
    assert "right: mean 1.000 -> 0.000" in output


def test_fixture_annotations_can_be_evaluated_at_startup():
    signature = inspect.signature(inspect.unwrap(pytest_plugin.run_suite))
    assert list(signature.parameters) == ["request"]
