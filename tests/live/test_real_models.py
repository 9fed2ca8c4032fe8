"""Real models, downloaded by name and run on this machine. Run these with `make live`."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from evals_core.transcripts import read_transcript
from tests.conftest import REPOSITORY_ROOT
from tests.live.gguf_file import write_gguf
from tests.support.processes import find_free_port, is_listening, wait_until

pytestmark = pytest.mark.timeout(1200)

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid"}


def build_transformers_command(port, directory):
    executable = shutil.which("transformers", path=Path(sys.executable).parent)
    if not executable:
        pytest.skip("needs: pip install 'transformers[serving]'")
    return [executable, "serve", CHAT_MODEL, "--host", "127.0.0.1", "--port", str(port)]


def build_llama_cpp_command(port, directory):
    if not (shutil.which("llama-server") and find_spec("gguf")):
        pytest.skip("needs llama-server on PATH, and: pip install gguf")
    write_gguf(CHAT_MODEL, model_path := directory / "model.gguf")
    address_options = "--host", "127.0.0.1", "--port", str(port)
    return ["llama-server", "-m", model_path, *address_options, "-c", "4096", "-t", "1"]


@pytest.fixture
def model_server_factory(tmp_path):
    processes = []

    def start_server(build_command):
        port = find_free_port()
        with (tmp_path / "server.log").open("w") as log:
            processes.append(
                subprocess.Popen(build_command(port, tmp_path), stdout=log, stderr=log)
            )

        def is_ready():
            assert processes[-1].poll() is None, (tmp_path / "server.log").read_text()
            return is_listening(port)

        wait_until(is_ready, timeout_seconds=600, description="the model server")
        return f"http://127.0.0.1:{port}/v1"

    yield start_server
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("build_command", "api", "enforces_schema"),
    [
        (build_transformers_command, "openai", False),
        (build_llama_cpp_command, "openai", True),
        (build_llama_cpp_command, "responses", False),
        (build_llama_cpp_command, "anthropic", False),
    ],
)
def test_local_model_works_as_target_and_judge(
    cli, model_server_factory, build_command, api, enforces_schema
):
    model_options = {"provider": "local", "model": CHAT_MODEL, "temperature": 0}
    judge_options = {"rubric": "correctness", "grades": {"right": 1, "wrong": 0}, "max_tokens": 120}
    base_url = model_server_factory(build_command)
    provider = {"api": api, "base_url": base_url, "retries": 8}
    suite = {
        "name": "capitals",
        "cases": [
            {"name": country, "input": f"What is the capital of {country}?", "expected": city}
            for country, city in CAPITALS.items()
        ],
        "target": {
            "use": "chat",
            "with": model_options | {"max_tokens": 200, "system": "Be brief."},
        },
        "scorers": {
            "named": "contains",
            "judged": {"use": "judge", "with": model_options | judge_options},
        },
        "providers": {"local": provider | {"price": {"input": 1, "output": 1}}},
    }
    cli.write_file("suite.yaml", suite)
    result = cli.start("run", "suite.yaml").wait_for_exit(timeout_seconds=900)
    observations = cli("export", "latest").json_lines
    judge_rows = [row for row in observations if row["scorerName"] == "judged"]
    print(result.stderr, *judge_rows, sep="\n")
    assert any(row["score"] for row in observations if row["scorerName"] == "named")
    assert "tokens in" in result.stderr
    assert "unknown" not in result.stderr
    assert judge_rows
    assert all("reply" in row["meta"] for row in judge_rows)
    assert any(row["kind"] == "score" for row in judge_rows) or not enforces_schema


@pytest.mark.parametrize("api", ["openai", "responses", "anthropic"])
def test_llama_cpp_holds_conversation_with_simulated_user(cli, model_server_factory, api):
    shutil.copy(REPOSITORY_ROOT / "docs/examples/support-agent/shop.py", cli.directory)
    model = {"provider": "local", "model": CHAT_MODEL, "temperature": 0, "max_tokens": 400}
    options = {
        "assistant": {"use": "chat", "with": model | {"on_truncation": "score", "max_tokens": 20}},
        "user": model | {"prompt": "You want {{ input }}.", "first_message": "I want {{ input }}."},
        "tools": ["shop:get_order"],
        "max_turns": 2,
    }
    base_url = model_server_factory(build_llama_cpp_command)
    suite = {
        "name": "conversations",
        "cases": [{"name": "tea", "input": "a cup of tea"}, {"input": "to return a lamp"}],
        "target": {"use": "conversation", "with": options},
        "scorers": {"answered": {"use": "regex", "with": {"pattern": "."}}},
        "providers": {"local": {"api": api, "base_url": base_url, "retries": 8}},
    }
    cli.write_file("suite.yaml", suite)
    result = cli.start("run", "suite.yaml").wait_for_exit(timeout_seconds=900)
    print(result.stdout, result.stderr, cli("show", "latest", "tea").stdout)
    rows = cli("export", "latest", "--with-outputs").json_lines
    transcripts = [read_transcript(row["transcript"]) for row in rows if row.get("score") == 1]
    assert any(transcript.turn_count == 2 for transcript in transcripts)
    assert "simulated user of conversation" in result.stderr


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_llama_cpp_limits_on_prompt_and_reply_are_recognized(cli, model_server_factory, api):
    inputs = {"short": "Write a long story.", "long": "Tell me about cats. " * 270}
    inputs["too long"] = inputs["long"] * 4
    options = {"provider": "local", "model": CHAT_MODEL, "max_tokens": 1, "on_truncation": "score"}
    base_url = model_server_factory(build_llama_cpp_command)
    suite = {
        "name": "limits",
        "cases": [{"name": name, "input": text} for name, text in inputs.items()],
        "target": {"use": "chat", "with": options},
        "scorers": {"any": {"use": "regex", "with": {"pattern": "."}}},
        "providers": {"local": {"api": api, "base_url": base_url, "retries": 8}},
    }
    cli.write_file("suite.yaml", suite)
    result = cli.start("run", "suite.yaml").wait_for_exit(timeout_seconds=900)
    print(result.stdout, result.stderr)
    rows = cli("export", "latest").json_lines
    assert {row["case"] for row in rows if row.get("score") == 1} == {"short", "long"}
    assert "2 replies cut off" in result.stderr
    assert "context size" in result.stdout


def test_embedding_similarity_ranks_paraphrase_above_unrelated(cli):
    if not find_spec("sentence_transformers"):
        pytest.skip("needs: pip install 'evalfleet[embeddings]'")
    sentence = "A cat is sleeping on the sofa."
    filler = "The meeting was moved to Tuesday. " * 50
    pairs = {
        "same": (sentence, sentence),
        "paraphrase": ("There is a kitten asleep on the couch.", sentence),
        "unrelated": ("Interest rates rose again in March.", sentence),
        "nearest": (sentence, ["Interest rates rose.", sentence]),
        "late difference": (filler + sentence * 40, filler + "Interest rates rose. " * 60),
        "empty": ("", sentence),
        "half a pair": (f"{sentence}\ud83d", sentence),
    }
    rows = [
        {"name": name, "input": name, "output": output, "expected": expected}
        for name, (output, expected) in pairs.items()
    ]
    cli.write_file("cases.jsonl", rows)
    scorers = {"meaning": "embedding_similarity"}
    cli.write_file("suite.yaml", {"name": "meaning", "cases": "cases.jsonl", "scorers": scorers})
    print(cli.start("run", "suite.yaml").wait_for_exit(0, timeout_seconds=900).stderr)
    scores = {row["case"]: row["score"] for row in cli("export", "latest").json_lines}
    print(scores)
    assert (scores["same"], scores["nearest"], scores["empty"]) == (1, 1, 0)
    assert scores["unrelated"] < 0.2 < 0.6 < scores["paraphrase"]
    assert scores["late difference"] < 0.9 < scores["half a pair"]
