import json
import signal

import pytest

PLAN_PREAMBLE = """
import ctypes, os, time
from evals_workers.timing import Benchmark, Function

def make_plan(id, **candidates):
    return Benchmark(
        id,
        scales=[4],
        make_input=lambda scale, seed: list(range(scale, 0, -1)),
        implementations={"base": sorted, **candidates},
        baseline="base",
        reference=sorted,
        protocol="quick",
    )
"""


@pytest.fixture
def write_plans(cli):
    return lambda source: cli.write_file("plans.py", PLAN_PREAMBLE + source)


def test_crashes_and_hangs_do_not_stop_other_measurements(cli, write_plans):
    write_plans("""
print("chatter")
def exit_if_empty(values):
    return values if values else os._exit(0)
plans = [
    make_plan("before"),
    make_plan(
        "rough",
        segfault=lambda _: ctypes.string_at(0),
        stuck=Function(lambda _: sum(range(10**14)), timeout=0.01),
        fragile=exit_if_empty,
        sound=sorted,
    ),
]
""")
    report = cli("bench", "plans.py", "--json", exit_code=1).json
    assert [run["case"] for run in report["runs"]] == ["before", "rough"]
    reasons = {entry["implementation"]: entry["reason"] for entry in report["problems"]}
    assert reasons["segfault"] == "was ended by signal 11 (SIGSEGV)"
    assert reasons["stuck"] == "timed out after 0.01 s"
    assert report["failures"][0]["minimalInput"] == "[1, 0]"
    assert {entry["implementation"] for entry in report["timings"]} == {"base", "sound"}


def test_replay_runs_only_when_confirmed(cli, write_plans, tmp_path):
    write_plans("open('imported', 'w').close()\nbenchmark = make_plan('sort', mine=list)")
    first_run = cli("bench", "plans.py", "--records", "r.jsonl", exit_code=1)
    assert cli("bench", "r.jsonl", exit_code=1).stdout == first_run.stdout
    (tmp_path / "imported").unlink()
    assert (
        cli("bench", "r.jsonl", "--replay", exit_code=0).stdout.split("  #")[0] in first_run.stdout
    )
    assert not (tmp_path / "imported").exists()
    assert "given [1, 0]" in cli("bench", "r.jsonl", "--replay", "--yes", exit_code=1).stdout
    write_plans("benchmark = make_plan('sort', mine=sorted)")
    assert "mine is valid" in cli("bench", "r.jsonl", "--replay", "--yes", exit_code=0).stdout
    write_plans("benchmark = make_plan('sort')")
    stderr = cli("bench", "r.jsonl", "--replay", "--yes", exit_code=5).stderr
    assert "plans.py: \"sort\" no longer has the implementation 'mine'." in stderr

    records_path = tmp_path / "r.jsonl"
    records_path.write_text(records_path.read_text().replace('"evalfleet"', '"echo"'))
    assert "did not write" in cli("bench", "r.jsonl", "--replay", "--yes", exit_code=2).stderr


def test_options_select_benchmark_and_protocol(cli, write_plans, tmp_path):
    write_plans("plans = {id: make_plan(id) for id in 'ab'}")
    options = ("--only", "b", "--preset", "development", "--set", "outliers=mad", "--seed", "7")
    assert "PASSED" in cli("bench", "plans.py", *options, "--out", "r.json", exit_code=0).stdout
    (run,) = json.loads((tmp_path / "r.json").read_text())["runs"]
    assert (run["case"], run["seed"]) == ("b", 7)
    assert (run["protocol"]["confirmatoryBlocks"], run["protocol"]["outliers"]) == (10, "mad")


def test_exit_code_is_5_without_measurements(cli, write_plans):
    write_plans("benchmark = make_plan('sort', base=lambda _: os._exit(3))")
    assert "exited with code 3" in cli("bench", "plans.py", exit_code=5).stdout


def test_interrupt_keeps_records_of_finished_benchmarks(cli, write_plans):
    write_plans("plans = make_plan('first'), make_plan('second', waits=lambda _: time.sleep(60))")
    process = cli.start("bench", "plans.py", "--records", "r.jsonl")
    process.wait_for_stderr("measured first")
    process.send_signal(signal.SIGINT)
    process.wait_for_exit(130)
    assert "1 benchmark" in cli("bench", "r.jsonl", exit_code=0).stdout


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("", (), "plans.py: has no benchmark"),
        ("a = Benchmark('a')", (), "make_input: must be a function"),
        ("a, b = make_plan('x'), make_plan('x')", (), "2 benchmarks have the id 'x'"),
        ("a = make_plan('sort')", ("--only", "srot"), 'Did you mean "sort"?'),
        ("a = make_plan('a')", ("--set", "confidence=95"), "confidence: must be between 0 and 1"),
        ("a = make_plan('a')", ("--counterexample", "[1]"), "Copy the whole command"),
        ("a = make_plan('a')", ("--records", "plans.py"), "must be different files"),
    ],
)
def test_invalid_input_exits_2_with_message(cli, write_plans, source, options, message):
    write_plans(source)
    assert message in cli("bench", "plans.py", *options, exit_code=2).stderr


@pytest.mark.parametrize("option", ["--records", "--out"])
def test_output_option_refuses_case_file_before_measuring(cli, write_plans, option):
    write_plans('plan = make_plan("sort")')
    path = cli.write_file("cases.jsonl", content := '{"name": "a", "input": 1}\n')
    stderr = cli("bench", "plans.py", option, "cases.jsonl", exit_code=2).stderr
    assert "would be overwritten" in stderr
    assert "measured" not in stderr
    assert path.read_text() == content
