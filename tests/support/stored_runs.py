"""A project whose commands run in the test's own process, and small stored runs."""

import pytest

from tests.support.commands import invoke_cli


class StoreProject:
    """The working directory, with a suite of recorded outputs that `exact` scores."""

    def __init__(self, cli, monkeypatch):
        self.write_file, self.directory = cli.write_file, cli.directory
        monkeypatch.chdir(cli.directory)
        self.write_suite()

    def write_suite(self, outputs="yy", name="suite", **keys):
        """Write a case for each character of `outputs`, of which "y" is correct."""
        cases = [
            {"name": f"c{index}", "input": index, "expected": "y", "output": output}
            for index, output in enumerate(outputs)
        ]
        self.write_file(f"{name}.jsonl", cases)
        document = {"name": name, "cases": f"{name}.jsonl", "scorers": {"right": "exact"}}
        self.write_file(f"{name}.yaml", document | keys)

    def invoke(self, *arguments, exit_code=0):
        return invoke_cli(*map(str, arguments), exit_code=exit_code)

    def run_suite(self, run_id, *options, name="suite", exit_code=0):
        arguments = "run", f"{name}.yaml", "--run-id", run_id, "--processes", 1, *options
        return self.invoke(*arguments, exit_code=exit_code)


@pytest.fixture
def project(cli, monkeypatch):
    return StoreProject(cli, monkeypatch)
