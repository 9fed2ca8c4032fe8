import pytest

from evals_core.errors import InvalidSuiteError
from evals_workers.builtins.model_based import execute_chat, score_with_panel
from evals_workers.templates import MAX_PROMPT_FILE_BYTES, get_file_options, inline_prompt_files
from tests.support.commands import invoke_cli

SUITE = """
name: files
cases: [{input: France}]
target: {use: chat, with: {provider: main, model: m, prompt_file: p.txt, system_file: s.txt}}
scorers: {right: {use: judge, with: {provider: main, model: m, rubric_file: r.txt}}}
providers: {main: {base_url: "%s"}}
"""


def test_prompt_files_are_read_relative_to_suite(model_server, tmp_path):
    texts = {"p.txt": "Capital of {{ input }}?", "s.txt": "Be brief.", "r.txt": "It is a city."}
    for name, text in (texts | {"suite.yaml": SUITE % model_server.url}).items():
        (tmp_path / name).write_text(text)
    model_server.responder = lambda request: (
        "Paris" if "Capital" in request.prompt else '{"score": 1}'
    )
    invoke_cli("run", str(tmp_path / "suite.yaml"))
    chat_request, judge_request = model_server.requests
    assert [message["content"] for message in chat_request.body["messages"]] == [
        "Be brief.",
        "Capital of France?",
    ]
    assert "<rubric>\nIt is a city.\n</rubric>" in judge_request.prompt


def test_file_has_same_config_as_its_text_on_any_platform(tmp_path):
    (tmp_path / "p.txt").write_bytes("\ufeffé\r\n{{ input }}\r\n".encode())
    config = inline_prompt_files(execute_chat, {"model": "m", "prompt_file": "p.txt"}, tmp_path)
    assert config == {"model": "m", "prompt": "é\n{{ input }}\n"}
    assert get_file_options(score_with_panel) == {"rubric_file": "rubric"}


@pytest.mark.parametrize(
    ("content", "config", "message"),
    [
        (b"a", {"prompt": "b"}, "cannot be combined with prompt"),
        (b"a", {"prompt_file": "other.txt"}, "there is no file .*other.txt"),
        (b"a", {"prompt_file": "."}, "there is no file"),
        (b"a", {"prompt_file": 5}, "should be the path"),
        (b" \n", {}, "is empty"),
        (b"caf\xe9", {}, "is not UTF-8"),
        pytest.param(
            b"a" * (MAX_PROMPT_FILE_BYTES + 1), {}, "exceeds the limit of 4 MiB", id="large"
        ),
    ],
)
def test_unusable_prompt_file_is_rejected(tmp_path, content, config, message):
    (tmp_path / "p.txt").write_bytes(content)
    with pytest.raises(InvalidSuiteError, match=f"config.prompt_file: .*{message}"):
        inline_prompt_files(execute_chat, {"prompt_file": "p.txt"} | config, tmp_path)
