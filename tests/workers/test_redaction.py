import json
import os
import random
import string
from urllib.parse import quote

import pytest

from evals_workers import redaction
from evals_workers.redaction import (
    CREDENTIAL_MARKER,
    heuristics,
    is_redacted,
    redact_api_key,
    redact_credentials,
    redact_secrets,
    register_secret,
    register_variables,
    reload_environment_secrets,
)

SECRET = "Zq8xT3vLw9Rk" * 3
COMMIT_HASH = "d4298571c0ffee0123456789abcdef0123456789"


@pytest.fixture(autouse=True)
def isolate_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_credentials", set())
    monkeypatch.setattr(redaction, "_message_secrets", set())
    monkeypatch.setattr(os, "environ", {})
    reload_environment_secrets()
    yield
    reload_environment_secrets()


def redact_variable(name, value):
    os.environ[name] = value
    reload_environment_secrets()
    return redact_secrets(f"it said {value}")


@pytest.mark.parametrize(
    "name",
    [
        *("JUDGE_KEY", "HF_TOKEN", "MYAPIKEY", "PGPASSWORD", "MYSQL_PWD", "db_password"),
        *("GH_PAT", "DB_PASS", "SERVICE_AUTH", "OPENAIKEY", "authToken", "SECRET_KEY_BASE"),
    ],
)
def test_value_of_secret_variable_is_masked(name):
    assert redact_variable(name, "correct-horse") == "it said ***"


@pytest.mark.parametrize(
    "value",
    [SECRET, "9f86d081884c7d659a2feaa0c55ad015", "x7#Kp!9q$Lm2@vB4", f"/{SECRET}+aB3", "q" * 24],
)
def test_random_value_is_masked_under_any_name(value):
    assert redact_variable("ANYTHING", value) == "it said ***"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "correct-horse") for name in ("PWD", "OLDPWD", "KEYBOARD", "TOKENIZER", "MONKEY")),
        ("SORT_KEY", "created_at"),
        ("DEDUPE_KEY", "customerName"),
        ("PARTITION_KEY", "customer-id"),
        ("OPENAI_API_KEY", "anything"),
        ("OPENAI_API_KEY", "sk-no-key-required"),
        ("TOKEN_LIMIT", "128000"),
        ("TOKEN_URL", "https://login.example.com/oauth/token"),
        ("SSH_KEY", "/home/somebody/.ssh/id_ed25519"),
        ("TMPDIR", "/var/folders/zz/zyxvpxvq6csfxvn_n0000000000000/T"),
        ("BUILD", COMMIT_HASH),
        ("IMAGE_DIGEST", "sha256:" + "9f86d081884c7d65" * 4),
        ("RUN_ID", "123e4567-e89b-12d3-a456-426614174000"),
        ("MODEL", "meta-llama/Llama-3.1-8B-Instruct"),
        ("MODEL", "claude-sonnet-4-5-20250929"),
        ("JOB", "NightlyRegressionSuite"),
    ],
)
def test_ordinary_variable_value_is_preserved(name, value):
    assert redact_variable(name, value) == f"it said {value}"


def test_secret_parts_of_variable_are_masked_alone():
    os.environ["SLACK_WEBHOOK"] = "https://hooks.example.com/services/T01/B02/abc123xyz"
    os.environ["DATABASE_URL"] = "postgres://app:p%40ssword@db.example.com/app"
    os.environ["SERVICE_AUTH"] = f"Basic {SECRET}"
    text = f"POST /services/T01/B02/abc123xyz on hooks.example.com, p@ssword, {SECRET}"
    assert redact_secrets(text) == "POST /services/T01/B02/*** on hooks.example.com, ***, ***"


def test_generated_keys_are_recognized():
    generator, alphanumeric = random.Random(1), string.ascii_letters + string.digits
    alphabets = [alphanumeric, alphanumeric + "-_", alphanumeric + "+/", "0123456789abcdef"]
    alphabets += [string.ascii_lowercase + string.digits, string.ascii_letters]
    for alphabet in alphabets:
        keys = ["".join(generator.choices(alphabet, k=32)) for _ in range(300)]
        assert sum(map(heuristics.is_random, keys)) >= 285, alphabet


@pytest.mark.parametrize(
    "template",
    [
        "sk-ant-{}",
        "ghp_{}",
        "Authorization: Bearer {}",
        '{{"authorization": "Basic {}"}}',
        "OPENAI_API_KEY={}",
        "JUDGE_KEY = '{}'",
        "AWS_SECRET_ACCESS_KEY: {}",
        "{{'x-api-key': '{}'}}",
        '{{"text": "{{\\"api_key\\": \\"{}\\"}}"}}',
        "error: password={}",
        "agent --token {} --fast",
        "redis://:{}@localhost",
        "403 for url: /v1/models?alt=json&key={}",
        "https://example.com/a?session={}",
        "https://example.com/hooks/{}/run",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_secret_is_masked_by_format_or_context(template):
    redacted = redact_secrets(template.format(SECRET))
    assert "Zq8x" not in redacted
    assert "***" in redacted
    assert redact_secrets(redacted) == redacted


@pytest.mark.parametrize(
    "text",
    [
        '{"input_tokens": 1234567, "token": 12}',
        "task-force-of-many-many-words",
        "secret: true",
        "token = next(tokens)\npassword = form.password",
        "rows.sort(key=created_at)",
        "the bearer responsible for it",
        "KeyError: 'customer-id'",
        "passed: 1234567890, result.pass: 0.333333",
        f"https://example.com/repo/commit/{COMMIT_HASH}?page=2&sort=created_at",
    ],
)
def test_ordinary_text_is_preserved(text):
    assert redact_secrets(text) == text


@pytest.mark.parametrize(
    "unit",
    ["eyJ", "eyJaaaaaaaa.", "://", "://a:", "?a=", "?", "key=", "key:'", "bearer ", "sk-", "key-"],
)
def test_repetitive_text_is_redacted_within_test_timeout(unit):
    assert redact_secrets(f"{unit * 20_000} end").endswith("end")


def test_credential_is_redacted_in_each_encoding():
    register_secret(key := 'k3y/with+"marks\\é')
    for encoded_key in key, quote(key, safe=""), json.dumps(key)[1:-1], repr(key)[1:-1]:
        assert redact_secrets(f"<{encoded_key}>") == "<***>"
        assert redact_credentials(f"<{encoded_key}>") == f"<{CREDENTIAL_MARKER}>"


def test_output_loses_only_registered_credentials():
    os.environ |= {"OTHER_TOKEN": "other-1234567", "AGENT_TOKEN": "agent-1234567"}
    register_variables({"AGENT_TOKEN": None, "SORT_KEY": "created_at", "DB_PASS": "postgres"})
    register_secret("anything")
    text = f"other-1234567 created_at postgres anything ghp_{SECRET} password=hunter22"
    assert redact_credentials(text) == text
    assert redact_secrets(text) == "*** created_at *** anything *** password=***"
    assert is_redacted({"parts": [redact_credentials("it is agent-1234567")]})
    assert not is_redacted({"parts": [text, "***"]})


def test_echoed_api_key_is_redacted_unless_placeholder():
    assert redact_api_key(b"sk-12345678", "sk-12345678") == CREDENTIAL_MARKER.encode()
    assert redact_api_key(b"ask me anything", "anything") == b"ask me anything"
