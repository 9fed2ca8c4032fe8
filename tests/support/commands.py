"""Invocation of the command line in the test's own process."""

from click.testing import CliRunner

from evals_orchestrator.cli import root_group


def invoke_cli(*arguments, exit_code=0):
    """Run `evalfleet` with `arguments`, assert its `exit_code`, and return click's result."""
    result = CliRunner().invoke(root_group, arguments)
    assert result.exit_code == exit_code, result.output
    return result
