import json

import pytest

from evals_workers.agent_tasks.redactor import TaskRedactor
from evals_workers.redaction import CREDENTIAL_MARKER
from tests.support.agent_tasks import make_behavior_rule, make_report_command

API_KEY = "sk-" + "a1" * 12


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "home" / ".aws").mkdir(parents=True)
    (directory / "credentials").write_text("invented credentials\n")
    monkeypatch.setenv("HOME", str(directory.parent))
    return directory.parent


def test_home_directory_is_replaced_only_as_whole_path(home_directory):
    text = f"{home_directory} {home_directory}/a {home_directory}s src{home_directory}"
    assert TaskRedactor().redact_log(text) == f"~ ~/a {home_directory}s src{home_directory}"


def test_home_directory_is_empty_unless_passed_on(run_task, home_directory):
    command = 'ls -A "$HOME"; cat ~/.aws/credentials; touch ~/written'
    assert run_task(command)["transcript"] == ""
    assert not (home_directory / "written").exists()
    assert run_task(command, env=["HOME"])["transcript"] == ".aws\ninvented credentials\n"


def test_patch_and_transcript_lose_only_passed_credentials(run_task, home_directory, monkeypatch):
    monkeypatch.setenv("SORT_KEY", "created_at")
    text = f"key=created_at password=hunter22 {API_KEY} thorough"
    env = {"authToken": "tulip-bulb", "MODE": "thorough", "SORT_KEY": None}
    result = run_task(f"echo {text} $authToken | tee new; echo {home_directory} >> new", env=env)
    assert result["transcript"] == f"{text} {CREDENTIAL_MARKER}\n"
    assert result["patch"].endswith(f"+{text} {CREDENTIAL_MARKER}\n+{home_directory}\n")


def test_logs_and_facts_lose_whatever_resembles_a_secret(run_task, home_directory):
    leak_command = f'echo "{API_KEY} {home_directory}/x password=hunter22"'
    result = run_task(
        f"{leak_command} >&2",
        make_report_command("receipt", said=API_KEY),
        make_report_command("usage", input=123456789),
        leak_command,
        verify={"commands": [f"{leak_command}; false"]},
    )
    result_json = json.dumps(result | {"transcript": ""})
    assert not [text for text in (API_KEY, "hunter22", str(home_directory)) if text in result_json]
    assert result["stderr"] == "*** ~/x password=***\n"
    assert result["metrics"]["tokens.input"] == 123456789


@pytest.mark.parametrize(
    ("command", "source", "key", "value"),
    [
        ("echo $AGENT_TOKEN", "transcript", f"contains:{API_KEY}", True),
        ("echo $AGENT_TOKEN", "transcript", "last_line", API_KEY),
        (make_report_command("receipt", said=API_KEY), "receipt", "said", API_KEY),
        (make_report_command("tool", name=API_KEY), "tool", f"tools.calls.{API_KEY}", 1),
    ],
)
def test_rule_reads_original_text(run_task, command, source, key, value):
    rule = make_behavior_rule(source, key, "eq", value) | {"id": "leak"}
    behavioral = {"forbidden_behavior": [rule]}
    result = run_task(command, env={"AGENT_TOKEN": API_KEY}, behavioral=behavioral)
    assert result["behavior"]["categories"]["tool_choice"]["label"] == "violated"
    assert API_KEY not in json.dumps(result)
