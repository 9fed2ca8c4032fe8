"""Write an archive of this version's stored formats: `python -m tests.stored.write NAME`.

Run it once for each release that raises a format's version. An existing archive is never changed.
"""

import platform
import shutil
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support.processes import CliDriver

STORED_DIRECTORY = Path(__file__).parent
EXAMPLES_DIRECTORY = STORED_DIRECTORY.parent.parent / "docs/examples"
SUITE_DOCUMENT = {
    "name": "capitals",
    "cases": "cases.jsonl",
    "scorers": {"right": "exact", "brief": {"use": "length", "with": {"max": 5}}},
    "gate": {"slices": ["region"]},
}
FLAKY_SUITE_KEYS = {"scorers": {"graded": "app:graded"}, "target": "app:answer", "trials": 2}
FLAKY_APP_SOURCE = """
    from evals_core import Inconclusive, Score, StopRun

    def answer(input, trial):
        if input == "Chad" and trial:
            raise ValueError("no map")
        return {"said": input.upper(), "trial": trial}

    def graded(output):
        if output["said"] == "JAPAN":
            return Inconclusive("cannot tell")
        return Score(0.25, reason="a quarter", meta={"big": 2**70})

    def halting(output):
        raise StopRun("the quota is spent")
"""


def write_cases(cli, japan_output):
    rows = [
        ("Peru", "Lima", "Lima", "west"),
        ("Japan", "Tokyo", japan_output, "east"),
        ("Chad", "N'Djaména", "N'Djaména", "west"),
    ]
    cases = [
        {
            "name": name,
            "input": name,
            "expected": city,
            "output": output,
            "metadata": {"region": region},
        }
        for name, city, output, region in rows
    ]
    cli.write_file("cases.jsonl", cases)


def write_runs_and_campaign(cli):
    cli.write_file("suite.yaml", SUITE_DOCUMENT)
    cli.write_file("nightly.yaml", {"name": "nightly", "suites": ["suite.yaml"]})
    write_cases(cli, japan_output="Tokyo")
    cli("run", "--run-id", "first", "--baseline", "baseline.json", "--update")
    cli("campaign", "run", "nightly.yaml", "--slot", "2026-01-01")
    write_cases(cli, japan_output="Kyoto")
    cli("run", "--run-id", "regressed", "--baseline", "baseline.json", exit_code=1)
    cli("campaign", "run", "nightly.yaml", "--slot", "2026-01-03", exit_code=1)
    cli.write_file("app.py", FLAKY_APP_SOURCE)
    cli.write_file("unsteady.yaml", SUITE_DOCUMENT | FLAKY_SUITE_KEYS)
    cli("run", "unsteady.yaml", "--run-id", "unsteady", exit_code=5)
    cli.write_file("halting.yaml", SUITE_DOCUMENT | {"scorers": {"halting": "app:halting"}})
    cli("run", "halting.yaml", "--run-id", "stopped", exit_code=5)


def write_tasks_and_timings(cli):
    shutil.copytree(EXAMPLES_DIRECTORY, cli.directory, dirs_exist_ok=True)
    cli("run", "agent-tasks/suite.yaml", "--run-id", "tasks", exit_code=1)
    cli("bench", "timing/dedupe.py", "--preset", "quick", "--records", "timing.jsonl")
    records_path = cli.directory / "timing.jsonl"
    anonymized_text = records_path.read_text().replace(f'"{platform.node()}"', '"example"')
    records_path.write_text(anonymized_text.replace(f" {platform.release()}", ""))


def anonymize_tar_member(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def main(name):
    with tempfile.TemporaryDirectory() as directory, closing(CliDriver(Path(directory))) as cli:
        write_runs_and_campaign(cli)
        write_tasks_and_timings(cli)
        paths = [*cli.directory.glob(".evalfleet/*/*.sqlite"), *cli.directory.glob("baseline.json")]
        with tarfile.open(STORED_DIRECTORY / f"{name}.tar.xz", "x:xz") as archive:
            for path in sorted([*paths, cli.directory / "timing.jsonl"]):
                archive.add(path, path.relative_to(cli.directory), filter=anonymize_tar_member)


if __name__ == "__main__":
    main(sys.argv[1])
