import re
import shutil
import sqlite3
from contextlib import closing

from evals_core import Case, Suite, scorer
from evals_orchestrator import run
from tests.support.agent_tasks import make_report_command


@scorer
def accept_output(output):
    return True


def create_run_file(run_id, suite_name="small"):
    with run(Suite(suite_name, [Case("a", 1, output=1)], [accept_output]), run_id=run_id) as stored:
        return stored.file.path


def read_files(directory):
    return {path: path.read_bytes() for path in directory.iterdir()}


def test_absent_and_empty_stores_differ_and_are_not_modified(cli):
    assert cli("runs", "--json").json["store"] == "absent"
    assert "no store" in cli("runs").stdout
    (cli.directory / ".evalfleet").mkdir()
    inventory = cli("runs", "--json").json
    assert (inventory["store"], inventory["runs"], inventory["truncated"]) == ("present", [], False)
    assert list((cli.directory / ".evalfleet").iterdir()) == []


def test_runs_are_listed_newest_first_and_unreadable_are_counted(cli):
    path = create_run_file("c")
    create_run_file("a", "other")
    create_run_file("b")
    shutil.copy(path, path.with_stem("renamed"))
    path.with_stem("junk").write_text("not a database" * 100)
    path.with_stem("empty").touch()
    for run_id, sql in ("stateless", "DELETE FROM notes"), ("headless", "DELETE FROM header"):
        with closing(sqlite3.connect(create_run_file(run_id))) as connection, connection:
            connection.execute(sql)
    original_files = read_files(path.parent)

    inventory = cli("runs", "--json").json
    groups = [(entry["runId"], entry["group"]) for entry in inventory["runs"]]
    assert groups == [("b", 1), ("a", 2), ("c", 1)]
    assert (inventory["total"], inventory["unreadable"], inventory["truncated"]) == (3, 5, False)
    assert cli("runs", "--json", "--limit", 1).json["truncated"]
    listing = cli("runs", "--suite", "other")
    assert re.fullmatch(r"a +other +\S+ \S+ +passed +1 +[\d.]+", listing.stdout.splitlines()[1])
    assert "cannot be read" in listing.stderr
    assert original_files == read_files(path.parent)


def test_task_inventory_is_bounded_and_omits_private_data(cli):
    cli.write_file("repo/file", "")
    commands = [f"echo private-words; {make_report_command('usage', input=2, cost=0.5)}; exit $1"]
    workspace = {"kind": "temp_copy", "path": "repo"}
    tasks = [
        {
            "id": f"t{index}",
            "workspace": workspace,
            "runner": {"args": [index % 2]},
            "verify": {"commands": ["true"]},
        }
        for index in range(17)
    ]
    for model, task_count in ("m1", 2), ("m2", 2), ("m1", 2), ("m1", 17):
        matrix = {"targets": [{"id": "x", "model": model, "commands": commands}]}
        suite = {"name": "s", "title": "T", "matrix": matrix, "tasks": tasks[:task_count]}
        run(cli.write_file("s.yaml", suite))
    listing = cli("runs", "--json")
    assert not re.search(r"private-words|/|[0-9a-f]{12}", listing.stdout)
    assert [entry["group"] for entry in listing.json["runs"]] == [1, 2, 3, 2]
    newest = listing.json["runs"][0]
    assert [task["outcome"] for task in newest["tasks"]] == ["pass", "fail"] * 8
    assert (newest["tasksTruncated"], newest["about"]) == (True, {"title": "T"})
    assert newest["failureClasses"] == {"runner_failed": 8}
    (target,) = newest["targets"]
    assert (target["configuration"]["model"], target["measuredRuns"]) == ("m1", 17)
    assert target["accounting"] == {
        "reported": {"calls": 17, "input": 34, "total": 34, "cost": 8.5}
    }
