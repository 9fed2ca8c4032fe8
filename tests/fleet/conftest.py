import pytest

from tests.support.processes import FIXED_RUN_ARGUMENTS, wait_until

SCORERS = {"g": "scorers:grade_output"}
SCORERS_SOURCE = """
    import os, pathlib, time
    from evals_core import Score, scorer

    DIRECTORY = pathlib.Path(__file__).parent

    @scorer
    def grade_output(input, output):
        with (DIRECTORY / "calls.log").open("a") as log:
            log.write(f"{input}\\n")
        while input >= 10 and (DIRECTORY / "blocked").exists():
            time.sleep(0.02)
        return Score(input % 5 / 4, f"saw {output[:20]}")
"""


class FleetProject:
    """A suite whose scorer logs each call, and blocks on inputs from 10 after `block_jobs`."""

    def __init__(self, cli):
        self.cli = cli
        cli.write_file("scorers.py", SCORERS_SOURCE)
        cli.write_file("suite.yaml", {"name": "s", "cases": "cases.jsonl", "scorers": SCORERS})
        self.write_cases(40)

    def write_cases(self, case_count, padding_length=1):
        self.case_count, padding = case_count, "x" * padding_length
        cases = [
            {"name": f"c{index}", "input": index, "output": f"{index}{padding}"}
            for index in range(case_count)
        ]
        self.cli.write_file("cases.jsonl", cases)

    def edit_scorer_source(self, old_text, new_text):
        path = self.cli.directory / "scorers.py"
        source = path.read_text()
        assert old_text in source
        path.write_text(source.replace(old_text, new_text))

    def slow_down_scorer(self, delay_seconds):
        self.edit_scorer_source("    return", f"    time.sleep({delay_seconds})\n    return")

    @property
    def scored_inputs(self):
        log_path = self.cli.directory / "calls.log"
        return [int(text) for text in log_path.read_text().split()] if log_path.exists() else []

    def block_jobs(self):
        (self.cli.directory / "blocked").touch()

    def unblock_jobs(self):
        (self.cli.directory / "blocked").unlink()

    def start_run_and_block_job(self, *run_arguments):
        """Start a run, and return once a worker is running a blocked job."""
        self.block_jobs()
        run_process = self.cli.start("run", "suite.yaml", *FIXED_RUN_ARGUMENTS, *run_arguments)
        wait_until(
            lambda: max(self.scored_inputs, default=0) >= 10 or not run_process.is_running,
            description="a job",
        )
        assert run_process.is_running, run_process.stderr
        return run_process

    def assert_each_case_scored_once(self, *export_arguments):
        """Assert that the export of run r1 has exactly the expected score for each case."""
        records = self.cli("export", "r1", *export_arguments).json_lines
        assert [(record["case"], record["score"]) for record in records] == [
            (f"c{index}", index % 5 / 4) for index in range(self.case_count)
        ]


@pytest.fixture
def project(cli):
    return FleetProject(cli)
