"""Which workers a run accepts, and what a running worker executes after its files are edited."""

import shutil

import pytest

from evals_core import EvalError
from evals_orchestrator import resume, run
from tests.support.distributions import build_distribution_files
from tests.support.model_server import MockModelServer, make_verdict_json

CASES = [{"input": index, "expected": "good"} for index in range(20)]
APP_SOURCE = """
    from pathlib import Path

    PROMPT = Path(__file__).with_name("prompt.txt").read_text()
    EXAMPLES = [path.read_text() for path in Path(__file__).parent.glob("*.md")]

    def answer(input):
        return PROMPT

    def grade(output):
        import limits
        return limits.SCORE
"""


def write_suite(cli, name, **keys):
    suite = {"name": "s", "cases": CASES, "execute": "workers", "scorers": {"e": "exact"}}
    return cli.write_file(name, suite | keys)


def get_stop_reason(suite_path, fleet):
    """Return why a run of the suite finds no worker."""
    with pytest.raises(EvalError, match="no worker serves") as raised:
        run(suite_path, redis=fleet.url, wait=0)
    return str(raised.value)


def list_means(stored_run):
    return [summary.mean for summary in stored_run.report().scorers]


def test_worker_is_stale_after_edit_and_runs_hashed_source(cli, fleet):
    files = {"app.py": APP_SOURCE, "prompt.txt": "good", "a.md": "", "limits.py": "SCORE = 1"}
    for name, text in (files | {"grade.sh": "echo 1"}).items():
        cli.write_file(f"worker/{name}", text)
    scorers = {"own": "app:grade", "script": {"use": "command", "with": {"run": "sh grade.sh"}}}
    write_suite(cli, "worker/suite.yaml", target="app:answer", scorers=scorers)
    fleet.start_worker("worker/suite.yaml")

    def copy_project(name):
        return shutil.copytree(cli.directory / "worker", cli.directory / f"copy-{name}")

    for name in "prompt.txt", "a.md", "limits.py", "grade.sh":
        directory = copy_project(name)
        (directory / name).write_text("# edited")
        assert "has other code" in get_stop_reason(directory / "suite.yaml", fleet), name
    (copy_project("fewer") / "a.md").unlink()
    assert "has other code" in get_stop_reason(cli.directory / "copy-fewer/suite.yaml", fleet)

    suite_path = copy_project("same") / "suite.yaml"
    cli.write_file("worker/limits.py", "SCORE = 0.25")
    assert list_means(run(suite_path, redis=fleet.url, wait=5)) == [1, 1]
    cli.write_file("worker/grade.sh", "echo 0.25")
    stopped = run(suite_path, redis=fleet.url, wait=5)
    assert "grade.sh is part of the code, and has changed" in stopped.state.stop_reason


def test_worker_must_match_only_stated_target_address(cli, fleet, model_server, monkeypatch):
    def write_model_suite(name, target_provider, judge_url):
        options = {"provider": "judge", "model": "m", "rubric": "correctness"}
        return write_suite(
            cli,
            name,
            cases=CASES[:1],
            target={"use": "chat", "with": {"provider": "app", "model": "app"}},
            scorers={"j": {"use": "judge", "with": options}},
            providers={"app": target_provider, "judge": {"base_url": judge_url}},
        )

    replies_by_model = {"app": "good", "m": make_verdict_json(1)}
    model_server.responder = lambda request: replies_by_model[request.body["model"]]
    url = model_server.url
    fleet.start_worker(write_model_suite("worker.yaml", {"base_url": url}, url))
    with MockModelServer() as other_server:
        other_url = other_server.url
        moved_target = write_model_suite("moved.yaml", {"base_url": other_url}, url)
        assert '"app" at another address' in get_stop_reason(moved_target, fleet)
        moved_judge = write_model_suite("judge.yaml", {"base_url": url}, other_url)
        stored = run(moved_judge, redis=fleet.url, wait=5)
        assert list_means(
            resume(stored, cli.directory / "worker.yaml", redis=fleet.url, wait=5)
        ) == [1]
        with pytest.raises(EvalError, match=r'provider "app" .* has another address'):
            resume(stored, moved_target, redis=fleet.url, wait=5)
        monkeypatch.setenv("APP_URL", other_url)
        unstated = write_model_suite("unstated.yaml", {"base_url_env": "APP_URL"}, url)
        assert list_means(run(unstated, redis=fleet.url, wait=5)) == [1]
        assert other_server.requests == []


def test_run_never_mixes_package_versions(cli, fleet):
    cli.write_file(
        "checks.py", "def grade(output):\n    import acme\n    return output + acme.SCORE"
    )
    cases = [{"input": index, "output": 0} for index in range(200)]
    cases.append({"input": "its score is inconclusive", "output": "text"})
    suite_path = write_suite(cli, "suite.yaml", cases=cases, scorers={"g": "checks:grade"})
    workers_by_score = {}
    for score in 0.25, 0.75:
        module = {"acme.py": f"SCORE = {score}"}
        for name, text in build_distribution_files("acme", score, module).items():
            cli.write_file(f"site{score}/{name}", text)
        environment = {"PYTHONPATH": str(cli.directory / f"site{score}")}
        workers_by_score[score] = fleet.start_worker("suite.yaml", env=environment)
    stored = run(suite_path, redis=fleet.url, wait=5)
    (score,) = {observation.score for observation in stored.observations()} - {None}
    assert list(stored.state.package_versions.values()) == [{"acme": str(score)}]

    workers_by_score[score].process.terminate()
    workers_by_score[score].wait_for_exit()
    with pytest.raises(EvalError, match=f"other packages .*acme {1 - score}, not {score}"):
        resume(stored, redis=fleet.url, wait=0, retry_errors=True)


def test_worker_serves_projects_whose_modules_have_same_names(cli, fleet):
    paths_by_score = {}
    for score in 0.25, 0.75:
        source = f"def grade(output):\n    import limits\n    return limits.SCORE * {score}"
        cli.write_file(f"{score}/checks.py", source)
        cli.write_file(f"{score}/limits.py", f"SCORE = {score}")
        options = {"cases": [{"input": 1, "output": ""}], "scorers": {"g": "checks:grade"}}
        paths_by_score[score] = write_suite(cli, f"{score}/suite.yaml", **options)
    fleet.start_worker(*paths_by_score.values())
    for score in 0.25, 0.75, 0.25:
        assert list_means(run(paths_by_score[score], redis=fleet.url, wait=2)) == [score * score]
