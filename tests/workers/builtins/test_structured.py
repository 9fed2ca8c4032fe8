import socket

import pytest

from evals_core import Inconclusive
from evals_core.errors import InvalidSuiteError
from evals_workers.builtins.structured import score_json_fields, score_json_schema, score_valid_json

PERSON_SCHEMA = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}


@pytest.mark.parametrize("output", ['{"a": [1]}', " 1\n", "null", '"x"', {"already": "data"}])
def test_valid_json_passes(output):
    assert score_valid_json(output) == 1


@pytest.mark.parametrize("output", [None, "", "{'a': 1}", "[1,]", "NaN", "Sure: {}", "{} {}"])
def test_invalid_json_fails(output):
    assert score_valid_json(output).reason.startswith("not JSON")


def test_code_block_requires_markdown_option():
    reply = 'Here:\n```json\n{"a": 1}\n```'
    assert "markdown: true" in score_valid_json(reply).reason
    assert score_valid_json.using(markdown=True)(reply) == 1


def test_json_over_nesting_limit_raises():
    with pytest.raises(ValueError, match="limit of 64"):
        score_valid_json("[" * 100_000)


def test_schema_violation_reason_includes_json_path():
    score_person = score_json_schema.using(schema=PERSON_SCHEMA)
    assert score_person('{"age": 3}') == 1
    assert score_person('{"age": "3"}').reason == "at $.age: '3' is not of type 'integer'"
    assert score_json_schema("{}", PERSON_SCHEMA).value == 0


def test_format_validation_requires_formats_option():
    score_date = score_json_schema.using(schema={"format": "date"})
    assert score_date('"soon"') == 1
    assert score_date.using(formats=True)('"soon"').value == 0


@pytest.mark.parametrize("schema", [{"type": "text"}, {"name": "string"}])
def test_invalid_schema_is_rejected_or_inconclusive(schema):
    with pytest.raises(InvalidSuiteError, match=r"config\.schema"):
        score_json_schema.using(schema=schema).validate()
    assert isinstance(score_json_schema("{}", schema), Inconclusive)


def test_remote_schema_reference_is_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        result = score_json_schema("{}", {"$ref": url})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert result == Inconclusive(f"the schema refers to {url}, which is not part of it")


def test_json_fields_scores_fraction_of_equal_fields():
    expected = {"name": "Ada", "ok": True, "born": {"year": 1815, "town": "London"}}
    result = score_json_fields('{"name": "Ada", "ok": 1, "born": {"year": 1815.0}}', expected)
    assert (result.value, result.reason) == (0.5, "ok is 1, not true; born.town is missing")


def test_json_fields_applies_allow_extra_and_ignore():
    output, expected = {"a": 1, "at": {"ms": 5}}, '{"a": 1}'
    assert score_json_fields(output, expected) == 1
    assert score_json_fields.using(allow_extra=False)(output, expected).value == 0.5
    assert score_json_fields.using(allow_extra=False, ignore=["at"])(output, expected) == 1
    assert isinstance(score_json_fields(output, {}), Inconclusive)
