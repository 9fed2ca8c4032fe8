"""Runs with images: the snapshot, what models and functions receive, and workers without a disk."""

import json
import sqlite3
from contextlib import closing

import pytest

from evals_core import Suite, scorer
from evals_orchestrator import read_cases, run
from tests.support.commands import invoke_cli
from tests.support.images import join_text, list_content, list_images, make_data_url, make_image
from tests.support.model_server import make_error_response, make_verdict_json

APIS = ("openai", "responses", "anthropic")
IMAGES = {"a.png": make_image(1), "b.jpg": make_image(2, "jpeg")}
PROMPT = "Look: {{ input.photo }} {{ input.question }}"


def respond_by_model(request):
    return "a cat" if request.body["model"] == "pupil" else make_verdict_json(1)


def make_chat(provider):
    return {"use": "chat", "with": {"provider": provider, "model": "pupil", "prompt": PROMPT}}


def make_judge(provider):
    return {"use": "judge", "with": {"provider": provider, "model": "judge", "rubric": "relevance"}}


@pytest.fixture
def write_suite(cli, model_server, working_directory):
    """Return a function that writes a suite whose cases have the images at `photos`."""
    model_server.responder = respond_by_model
    for name, data in IMAGES.items():
        (working_directory / name).write_bytes(data)

    def write(photos, **settings):
        rows = [
            {"name": f"c{index}", "input": {"photo": photo, "question": "What is it?"}}
            for index, photo in enumerate(photos)
        ]
        suite = {
            "name": "photos",
            "cases": {"inline": rows, "images": ["input.photo"]},
            "target": make_chat("openai"),
            "scorers": {"seen": make_judge("openai")},
            "providers": {
                api: model_server.build_provider_config(api=api, retries=0) for api in APIS
            },
        }
        cli.write_file("suite.yaml", suite | settings)
        return suite | settings

    return write


def query_run(run_id, sql):
    with closing(sqlite3.connect(f".evalfleet/runs/{run_id}.sqlite", autocommit=True)) as database:
        return database.execute(sql).fetchall()


@pytest.mark.parametrize("api", APIS)
def test_chat_and_judge_receive_content_parts(write_suite, model_server, api):
    write_suite(["b.jpg"], target=make_chat(api), scorers={"seen": make_judge(api)})
    invoke_cli("run", "suite.yaml")
    chat_request, judge_request = model_server.requests
    assert list_content(chat_request) == ["Look: ", ("image/jpeg", IMAGES["b.jpg"]), " What is it?"]
    assert list_images(judge_request) == [IMAGES["b.jpg"]]
    assert '"<image>"' in join_text(judge_request)


def test_run_is_self_contained(write_suite, model_server, working_directory):
    write_suite(["a.png", "b.jpg", make_data_url(IMAGES["a.png"])])
    model_server.responder = lambda _: make_error_response(500)
    invoke_cli("run", "suite.yaml", "--run-id", "r1", exit_code=5)
    assert query_run("r1", "SELECT data FROM images") == [(data,) for data in IMAGES.values()]
    for name in IMAGES:
        (working_directory / name).unlink()
    model_server.responder, model_server.requests = respond_by_model, []
    invoke_cli("resume", "r1", "--retry-errors")
    invoke_cli("rescore", "r1", "suite.yaml", "--run-id", "r2")
    received = [image for request in model_server.requests for image in list_images(request)]
    assert sorted(received) == sorted([IMAGES["a.png"]] * 6 + [IMAGES["b.jpg"]] * 3)
    assert "evalfleet-image:" in invoke_cli("show", "r2", "c1").stdout
    invoke_cli("verify", "r2")
    query_run("r2", "UPDATE images SET data = x'00' WHERE rowid = 1")
    assert "images: evalfleet-image:" in invoke_cli("verify", "r2", exit_code=1).output


def test_step_key_depends_on_content_and_not_on_path(write_suite, working_directory):
    (working_directory / "copy.png").write_bytes(IMAGES["a.png"])
    write_suite(["a.png", "copy.png", "b.jpg"])
    invoke_cli("run", "suite.yaml", "--run-id", "r1")
    blocks = query_run("r1", "SELECT step_keys FROM blocks")
    assert len({key for (keys,) in blocks for key in json.loads(keys)}) == 2


def test_image_in_system_message_fails_the_case(write_suite, model_server):
    chat = make_chat("openai")
    write_suite(["a.png"], target=chat | {"with": chat["with"] | {"system": PROMPT}})
    result = invoke_cli("run", "suite.yaml", exit_code=5)
    assert "a system message cannot contain an image" in result.output
    assert not model_server.requests


def test_rescore_stores_new_expected_image(write_suite, working_directory, cli):
    def write_cases(expected):
        rows = [{"input": "q", "expected": expected, "output": "b.jpg"}]
        write_suite(
            [],
            cases={"inline": rows, "images": ["expected", "output"]},
            target={"recorded": "output"},
            scorers={"same": "exact"},
        )

    def compute_mean(*arguments):
        return json.loads(invoke_cli(*arguments, "suite.yaml", "--json").stdout)["scorers"][0][
            "mean"
        ]

    write_cases("b.jpg")
    assert compute_mean("run", "--run-id", "r1") == 1
    write_cases("a.png")
    assert compute_mean("rescore", "--run-id", "r2", "r1") == 0
    assert query_run("r2", "SELECT count(*) FROM images") == [(2,)]


def test_functions_receive_data_urls(cli, working_directory):
    (working_directory / "a.png").write_bytes(IMAGES["a.png"])
    cli.write_file("cases.jsonl", [{"input": "a.png"}])
    data_url = make_data_url(IMAGES["a.png"])

    async def check_async(input):
        return input == data_url

    scorers = [
        scorer(lambda input, output: output and input == data_url, id="sync"),
        scorer(check_async),
        scorer(lambda input: [value == data_url for value in input], id="batch", batch=4),
    ]
    cases = read_cases("cases.jsonl", images=["input"])
    suite = Suite("photos", cases=cases, target=lambda input: input == data_url, bindings=scorers)
    assert [summary.mean for summary in run(suite).report().scorers] == [1, 1, 1]


def test_worker_without_the_files_fetches_each_image_once(write_suite, model_server, fleet, cli):
    suite = write_suite(list(IMAGES) * 20, execute="workers")
    worker_file = cli.write_file("worker/suite.yaml", suite)
    fleet.start_worker(worker_file.name, cwd=worker_file.parent)
    with fleet.server.client.monitor() as monitor:
        invoke_cli("run", "suite.yaml", "--redis", fleet.url)
        fleet.server.client.echo("end")
        commands = list(iter(lambda: monitor.next_command()["command"], "ECHO end"))
    received = [image for request in model_server.requests for image in list_images(request)]
    assert sorted(received) == sorted(list(IMAGES.values()) * 40)
    assert sum(":images:requests " in text and "LPUSH" in text for text in commands) == 2
    assert fleet.server.list_keys("*:images:*") == []


def test_conversation_passes_content_parts(write_suite, model_server, cli):
    source = """
        def reply(input):
            return str([part["type"] for part in input[0]["content"]])
    """
    cli.write_file("photo_assistant.py", source)
    user = {"provider": "openai", "model": "pupil", "prompt": "Ask.", "first_message": PROMPT}
    config = {"assistant": "photo_assistant:reply", "user": user, "max_turns": 1}
    write_suite(["a.png"], target={"use": "conversation", "with": config})
    invoke_cli("run", "suite.yaml", "--run-id", "r1")
    assert "['text', 'image_url', 'text']" in join_text(model_server.requests[-1])
    assert list_images(model_server.requests[-1]) == [IMAGES["a.png"]] * 2
    assert "base64" not in str(query_run("r1", "SELECT data FROM output_details"))
