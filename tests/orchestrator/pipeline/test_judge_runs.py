"""Runs that call models: retries, cost, caching, API keys and concurrency limits."""

import signal
import time

import pytest

from evals_core import Case, Suite, scorer
from evals_orchestrator import run
from evals_workers.pool import serial_runner
from tests.support.model_server import MockModelServer, make_error_response, make_verdict_json
from tests.support.processes import FIXED_RUN_ARGUMENTS, wait_until

API_KEY = "sk-dummy-0123456789abcdef"
PRICE = {"input": 10, "output": 100}  # $0.003 for the server's default reply
JUDGE = {"use": "judge", "with": {"provider": "main", "model": "judge", "rubric": "It is right."}}
CHAT = {"use": "chat", "with": {"provider": "main", "model": "pupil", "prompt": "Say {{ input }}"}}


def make_suite(case_count=20, **settings):
    cases = [
        {"name": f"c{index}", "input": f"q{index}.", "output": f"a{index}"}
        for index in range(case_count)
    ]
    return {"name": "judged", "cases": cases, "scorers": {"right": JUDGE}, **settings}


def count_requests(server, model):
    return sum(request.body["model"] == model for request in server.requests)


def test_retry_errors_repeats_only_failed_requests(cli, model_server):
    def respond_with_errors(request):
        if request.body["model"] == "pupil":
            return "an answer"
        if any(f"q{index}." in request.prompt for index in (3, 7, 11)):
            return make_error_response(500)
        return make_verdict_json(1)

    model_server.responder = respond_with_errors
    providers = {"main": model_server.build_provider_config(retries=0)}
    cli.write_file("suite.yaml", make_suite(target=CHAT, providers=providers))
    assert cli("run", "suite.yaml", "--json", exit_code=5).json["counts"]["inconclusive"] == 3
    model_server.responder, model_server.requests = lambda _: make_verdict_json(1), []
    resumed = cli("resume", "latest", "--retry-errors", "--json")
    assert (count_requests(model_server, "judge"), count_requests(model_server, "pupil")) == (3, 0)
    assert resumed.json["counts"]["scores"] == 20
    assert "23 model calls" in resumed.stderr


def test_request_estimate_cost_summary_and_cache_hits(cli, model_server):
    model_server.responder = lambda request: (
        "an answer" if request.body["model"] == "pupil" else make_verdict_json(1)
    )
    providers = {"main": model_server.build_provider_config(price=PRICE)}
    cli.write_file("suite.yaml", make_suite(target=CHAT, providers=providers, trials=2, cache=True))
    assert "in all: 80 model calls" in cli("validate", "suite.yaml").stdout
    assert not model_server.requests
    uncached = cli("run", "suite.yaml", "--json", *FIXED_RUN_ARGUMENTS)
    assert "in all: 80 model calls, 16,000 tokens in, 800 out, $0.2400" in uncached.stderr
    (cli.directory / ".evalfleet/runs/r1.sqlite").unlink()
    cached = cli("run", "suite.yaml", "--json", *FIXED_RUN_ARGUMENTS)
    assert "80 cache hits" in cached.stderr
    assert (cached.stdout, len(model_server.requests)) == (uncached.stdout, 80)


def test_budget_without_price_is_rejected(cli, model_server):
    providers = {"main": model_server.build_provider_config()}
    cli.write_file("suite.yaml", make_suite(providers=providers, max_cost_usd=1))
    assert "has no price" in cli("run", "suite.yaml", exit_code=2).stderr
    assert not model_server.requests


def test_budget_applies_across_workers_and_resumes(cli, model_server):
    model_server.latency_seconds = 0.02
    providers = {"main": model_server.build_provider_config(price=PRICE, concurrency=4)}
    cli.write_file("suite.yaml", make_suite(100, providers=providers, max_cost_usd=0.09))
    stopped = cli("run", "suite.yaml", "--workers", 2, "--json", exit_code=5)
    assert "max_cost_usd is spent" in stopped.stderr
    assert 30 <= stopped.json["counts"]["scores"] == len(model_server.requests) < 30 + 4
    cli("resume", "latest", exit_code=5)
    assert len(model_server.requests) < 30 + 4
    finished = cli("resume", "latest", "--max-cost-usd", 1, "--json")
    assert finished.json["counts"]["scores"] == len(model_server.requests) == 100
    assert "$0.3000" in finished.stderr


def test_api_key_stays_on_worker_and_is_redacted(cli, fleet, model_server):
    providers = {"main": model_server.build_provider_config(key_env="JUDGE")}
    cli.write_file("judges.yaml", {"scorers": {"right": JUDGE}, "providers": providers})
    without_key = cli("worker", "judges.yaml", "--redis", fleet.url, exit_code=2)
    assert "JUDGE, which is not set" in without_key.stderr
    worker = fleet.start_worker("judges.yaml", env={"JUDGE": API_KEY})
    captured_texts = []
    with MockModelServer() as unused_server, fleet.server.client.monitor() as monitor:
        unused_providers = {"main": unused_server.build_provider_config(key_env="JUDGE")}
        cli.write_file("suite.yaml", make_suite(providers=unused_providers))
        model_server.responder = lambda request: make_error_response(
            401, f"Incorrect key: {request.headers['Authorization']}"
        )
        stopped = cli("run", "suite.yaml", "--redis", fleet.url, "--json", exit_code=5)
        assert "rejected the key (HTTP 401)" in stopped.stderr
        assert stopped.json["counts"]["inconclusive"] == 0
        model_server.responder = lambda request: (
            make_error_response(400, API_KEY)
            if "q1." in request.prompt
            else make_verdict_json(1, API_KEY)
        )
        resumed = cli("resume", "latest", "--redis", fleet.url, "--json", exit_code=5)
        assert resumed.json["counts"]["scores"] == 19
        fleet.server.client.echo("the end")
        while "the end" not in (command := monitor.next_command()["command"]):
            captured_texts.append(command)
    assert not unused_server.requests
    assert model_server.requests[0].headers["Authorization"] == f"Bearer {API_KEY}"
    assert any("bad" in text or "HTTP 400" in text for text in captured_texts)
    for output in stopped, resumed, worker:
        captured_texts += [output.stdout, output.stderr]
    captured_texts += [cli("export", "latest").stdout]
    captured_texts += [
        path.read_text("latin-1") for path in cli.directory.rglob("*") if path.is_file()
    ]
    assert not any("0123456789abcdef" in text for text in captured_texts)


def test_remote_judge_completes_after_worker_sigterm(cli, fleet, model_server):
    model_server.latency_seconds = 0.05
    providers = {"main": model_server.build_provider_config(concurrency=8)}
    cli.write_file("judges.yaml", {"scorers": {"right": JUDGE}, "providers": providers})
    cli.write_file("suite.yaml", make_suite(200, scorers={"right": {"remote": "right"}}))
    workers = fleet.start_workers(2, "judges.yaml")
    run_process = cli.start("run", "suite.yaml", "--redis", fleet.url, "--json")
    wait_until(lambda: len(model_server.requests) > 40 or not run_process.is_running)
    workers[0].send_signal(signal.SIGTERM)
    assert (
        run_process.wait_for_exit(0).json["counts"]["scores"] == len(model_server.requests) == 200
    )
    assert model_server.peak_concurrency == 8


def test_sigint_cancels_calls_waiting_for_rate_limit(cli, model_server):
    providers = {"main": model_server.build_provider_config(concurrency=2)}
    cli.write_file("suite.yaml", make_suite(providers=providers))
    model_server.latency_seconds = 0.5
    run_process = cli.start("run", "suite.yaml")
    wait_until(lambda: model_server.requests or not run_process.is_running)
    run_process.send_signal(signal.SIGINT)
    run_process.wait_for_exit(130)
    model_server.latency_seconds = 0
    cli("resume", "latest")
    assert len(model_server.requests) == 20


@pytest.mark.parametrize("is_nested", [False, True])
def test_custom_scorer_uses_provider_limits_and_usage_tracking(cli, model_server, is_nested):
    cli.write_file(
        "custom.py",
        """
        from evals_core import scorer
        from evals_workers.models import ask

        @scorer(unkeyed=("provider",))
        async def check_agreement(output, *, provider: str, model: str):
            return (await ask(output, provider=provider, model=model)).text == "yes"
        """,
    )
    model_server.latency_seconds, model_server.responder = 0.02, lambda _: "yes"
    scorer_spec = {"use": "custom:check_agreement", "with": {"provider": "main", "model": "m"}}
    scorers = {"own": {"use": "all", "with": {"of": [scorer_spec]}} if is_nested else scorer_spec}
    providers = {"main": model_server.build_provider_config(concurrency=3, price=PRICE)}
    cli.write_file("suite.yaml", make_suite(scorers=scorers, providers=providers, gate={"mean": 1}))
    assert "20 model calls, 4,000 tokens in, 200 out, $0.0600" in cli("run", "suite.yaml").stderr
    assert model_server.peak_concurrency == 3


def test_slow_batch_scorer_receives_each_case_once(tmp_path, monkeypatch):
    monkeypatch.setattr(serial_runner, "REQUEUE_AFTER_SECONDS", 0.01)

    @scorer(batch=8)
    def score_slowly(output):
        time.sleep(0.05)
        with (tmp_path / "seen").open("a") as log_file:
            print(*output, file=log_file)
        return [1] * len(output)

    cases = [Case(f"{index}", index, output=index) for index in range(20)]
    with run(Suite("slow", cases, [score_slowly])):
        assert sorted(map(int, (tmp_path / "seen").read_text().split())) == list(range(20))
