"""Secrets and case data, from the code that leaks them to the report."""

import pytest

from evals_core.protocol import BatchRunner
from evals_orchestrator import rescore, run
from evals_workers.redaction import CREDENTIAL_MARKER, reload_environment_secrets
from tests.support.model_server import MockModelServer, RawResponse

FORMATS = ("text", "md", "json", "junit", "html")
CASE = {"name": "a", "input": "question", "expected": "ask me anything"}


@pytest.fixture(autouse=True)
def forget_environment():
    yield
    reload_environment_secrets()


def render_reports(stored, outputs=False):
    return [stored.render(format, outputs=outputs) for format in FORMATS]


def test_target_error_keeps_origin_and_loses_secrets(cli, monkeypatch):
    names = ["GH_PAT", "DB_PASS", "SERVICE_AUTH", "OPENAIKEY", "UNNAMED"]
    variables = {name: f"Zq8x{index}T3vLw9RkB7mN2pY" for index, name in enumerate(names)}
    variables["SLACK_WEBHOOK"] = "https://hooks.example.com/services/T0/B0/Zq8xhook7"
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    text = " ".join(["/v1?key=Zq8xquery1", "Bearer sk-Zq8xbearer1", *variables.values()])
    lines = ["def answer(input):", "    try:", "        {}['id']", "    except KeyError as error:"]
    cli.write_file("leaky.py", "\n".join([*lines, f"        raise OSError({text!r}) from error"]))
    suite = {"name": "s", "cases": [CASE], "target": "leaky:answer", "scorers": {"s": "contains"}}
    stored = run(cli.write_file("suite.yaml", suite))
    assert not [report for report in render_reports(stored, outputs=True) if "Zq8x" in report]
    (failure,) = stored.report().failed_cases
    assert failure.message.startswith("OSError: /v1?key=*** Bearer *** *** ")
    assert failure.message.endswith("(at leaky.py:5), caused by KeyError: 'id' (at leaky.py:3)")


def test_service_with_secret_path_is_named_by_host(cli):
    with MockModelServer() as server:
        server.responder = lambda request: RawResponse(400, f"no route {request.path}")
        host = server.url.split("/")[2]
        target = {"use": "http", "with": {"url": f"http://{host}/hook/Zq8xpath/run", "retries": 0}}
        suite = {"name": "s", "cases": [CASE], "target": target, "scorers": {"s": "contains"}}
        reports = render_reports(run(cli.write_file("suite.yaml", suite)))
    assert f"the service at {host} answered" in reports[0]
    assert not [report for report in reports if "Zq8x" in report]


def test_quoted_case_data_needs_with_outputs(cli):
    source = """
        def answer(input):
            if input.startswith("fail"):
                raise ValueError(f"cannot answer {input}")
            return "Zq8x is a private answer"

        def check(output):
            return float(output)
    """
    cli.write_file("quoting.py", source)
    cases = [
        CASE | {"context": "Zq8x context"},
        {"name": "b", "input": "fail on Zq8x, a private question"},
    ]
    suite = {"name": "s", "cases": cases, "target": "quoting:answer"}
    path = cli.write_file("suite.yaml", suite | {"scorers": {"s": "quoting:check"}})
    for report in render_reports(stored := run(path)):
        assert "Zq8x" not in report
        assert report.count("case data") >= 2
    for report in render_reports(stored, outputs=True):
        assert "Zq8x is a private answer" in report
        assert "cannot answer fail on Zq8x" in report
    assert "Zq8x context" in stored.render("html", outputs=True)


@pytest.mark.parametrize(
    ("key", "exit_code", "score", "output"),
    [
        ("anything", 0, 1, "ask me anything"),
        ("Zq8x-configured-1", 5, None, f"ask me {CREDENTIAL_MARKER}"),
    ],
)
def test_output_with_configured_key_is_never_scored(
    cli, monkeypatch, key, exit_code, score, output
):
    monkeypatch.setenv("MODEL_KEY", key)
    source = """
        from evals_core import scorer

        @scorer(batch=2)
        def check(output):
            return [True] * len(output)
    """
    cli.write_file("batched.py", source)
    with MockModelServer() as server:
        server.responder = lambda _: f"ask me {key}"
        suite = {
            "name": "s",
            "cases": [CASE],
            "providers": {
                "main": {"api": "openai", "base_url": server.url, "key_env": "MODEL_KEY"}
            },
            "target": {"use": "chat", "with": {"provider": "main", "model": "m"}},
            "scorers": {"plain": "contains", "batched": "batched:check"},
        }
        first_run = run(path := cli.write_file("suite.yaml", suite))
    for stored in first_run, rescore(first_run.id, path):
        assert stored.verdict.exit_code == exit_code
        assert [observation.score for observation in stored.observations()] == [score, score]
        assert list(stored.outputs()) == [("a", 0, output)]


def test_python_target_loses_key_of_judge_and_batch_runner_scores_nothing(cli, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "Zq8x-judge-key-2")
    cli.write_file(
        "echoing.py", "import os\ndef answer(input):\n    return os.environ['JUDGE_KEY']"
    )
    provider = {"api": "openai", "base_url": "http://127.0.0.1:1/v1", "key_env": "JUDGE_KEY"}
    suite = {"name": "s", "cases": [CASE], "target": "echoing:answer", "scorers": {"s": "contains"}}
    path = cli.write_file("suite.yaml", suite | {"providers": {"main": provider}})
    stored = run(path, runner=BatchRunner(lambda jobs: [job.result(1) for job in jobs]))
    assert list(stored.outputs()) == [("a", 0, CREDENTIAL_MARKER)]
    assert [observation.score for observation in stored.observations()] == [None]
