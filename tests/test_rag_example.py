"""The RAG example of the manual, on workers and against each model API."""

import json
import re
import shutil

import yaml

from tests.conftest import REPOSITORY_ROOT
from tests.support.commands import invoke_cli
from tests.support.processes import FIXED_RUN_ARGUMENTS, wait_until

APIS = ("openai", "responses", "anthropic")
CALL_COUNT = 8 * 4


def respond_from_passages(request):
    """Answer with the first passage, and judge by whether the passages contain a text."""
    if request.body["model"] == "assistant":
        return request.prompt.splitlines()[1]
    sections = dict(re.findall(r"<(\w+)>\n(.*?)\n</\1>", request.prompt, re.S))
    claim = sections.get("output") or sections["expected"]
    ending = " ".join(claim.lower().rstrip(".").split()[-2:])
    labels = [ending in sections[f"passage_{rank}"].lower() for rank in (1, 2)]
    if '"claims"' in request.prompt:
        return json.dumps({"claims": [{"claim": claim, "supported": any(labels)}]})
    items = [{"passage": rank, "relevant": label} for rank, label in enumerate(labels, 1)]
    return json.dumps({"passages": items})


def test_report_is_identical_after_kill_and_resume(cli, fleet, model_server, working_directory):
    """Each API serves one target, and also one of the three judges."""
    shutil.copytree(REPOSITORY_ROOT / "docs/examples/rag", cli.directory, dirs_exist_ok=True)
    suite = yaml.safe_load((cli.directory / "suite.yaml").read_text())
    suite["providers"] = {
        api: model_server.build_provider_config(api=api, concurrency=4) for api in APIS
    }
    target = suite.pop("target")
    suite["targets"] = {api: target | {"with": target["with"] | {"provider": api}} for api in APIS}
    for api, entry in zip(APIS, suite["scorers"].values(), strict=True):
        entry["with"]["provider"] = api
    cli.write_file("suite.yaml", suite)
    model_server.responder = respond_from_passages
    fleet.start_worker("suite.yaml")
    arguments = "run", "suite.yaml", "--redis", fleet.url, "--json", *FIXED_RUN_ARGUMENTS

    expected_report = invoke_cli(*arguments, "--store", "uninterrupted").stdout
    assert len(model_server.requests) == len(APIS) * CALL_COUNT
    assert len({(request.path, request.body["model"]) for request in model_server.requests}) == 6
    assert json.loads(expected_report)["counts"]["scores"] == len(APIS) * 8 * 3

    model_server.requests, model_server.latency_seconds = [], 0.1
    process = cli.start(*arguments)
    wait_until(lambda: len(model_server.requests) > CALL_COUNT)
    process.kill()
    assert process.process.returncode == -9
    model_server.latency_seconds = 0
    assert invoke_cli("resume", "r1", "--redis", fleet.url, "--json").stdout == expected_report
