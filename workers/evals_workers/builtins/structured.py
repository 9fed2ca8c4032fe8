"""The built-in scorers of JSON. A non-string output counts as parsed JSON."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from evals_core.extraction import TimeLimitedPattern
from evals_core.metrics import Inconclusive, Score
from evals_core.serialization import decode_json, encode_json
from evals_core.text import truncate_text
from evals_workers.builtins.answers import answer_scorer
from evals_workers.invocation import require_option
from evals_workers.parsing.values import (
    InvalidJsonOutputError,
    ScorerResult,
    ScoringFunction,
    describe_field_differences,
    iter_leaf_fields,
    parse_if_json,
    parse_json_output,
)
from evals_workers.redaction import redact_secrets

_MAX_LISTED_DIFFERENCES = 5


@answer_scorer(id="valid_json")
def score_valid_json(*, markdown: bool = False) -> ScoringFunction:
    """The output is JSON, strictly: no comments, trailing commas, `NaN` or text around it.

    - `markdown`: also accept JSON in the output's last Markdown code block.
    """

    def score_case(output: Any) -> ScorerResult:
        try:
            parse_json_output(output, markdown)
        except InvalidJsonOutputError as error:
            return Score(0.0, str(error))
        return 1.0

    return score_case


@answer_scorer(id="json_schema", timeout=30)
def score_json_schema(
    *, schema: dict[str, Any] | None = None, formats: bool = False, markdown: bool = False
) -> ScoringFunction:
    """The output is JSON that a JSON Schema accepts.

    The draft is the one that `$schema` names, or 2020-12. A `$ref` to another document is never
    fetched: it makes the score inconclusive.

    - `schema`: the schema itself. By default, the case's `expected`.
    - `formats`: also check `format`, such as `date` and `email`.
    - `markdown`: also accept JSON in the output's last Markdown code block.
    """

    def score_against_expected(output: Any, expected: Any) -> ScorerResult:
        validator = _build_schema_validator(encode_json(parse_if_json(expected)), formats)
        if isinstance(validator, str):
            return Inconclusive(f"`expected` {validator}")
        return _score_against_schema(output, validator, markdown)

    if schema is None:
        return score_against_expected
    validator = _build_schema_validator(encode_json(schema), formats)
    require_option(not isinstance(validator, str), "schema", f"{validator}.")
    return lambda output: _score_against_schema(output, validator, markdown)


@lru_cache(maxsize=256)
def _build_schema_validator(encoded_schema: bytes, check_formats: bool) -> Any:
    """Return a validator or, if the schema is invalid, an error message."""
    from jsonschema import Draft202012Validator, SchemaError, validators  # start-up time
    from referencing import Registry

    schema = decode_json(encoded_schema)
    if not isinstance(schema, dict):
        return "is not a JSON Schema, which is a mapping"
    draft = validators.validator_for(schema, Draft202012Validator)
    try:
        draft.check_schema(schema)
    except SchemaError as error:
        return f"is not a JSON Schema: at {error.json_path}, {truncate_text(error.message, 200)}"
    if schema and not any(key in draft.VALIDATORS for key in schema):
        return "has no JSON Schema keyword, such as `type`, so it would accept anything"
    schema.pop("$schema", None)  # otherwise a $ref to the root would use the unextended draft
    extended: Any = validators.extend(draft, {"pattern": _validate_pattern})  # type: ignore[no-untyped-call]
    format_checker = draft.FORMAT_CHECKER if check_formats else None
    # Without an explicit registry, the library fetches remote references.
    return extended(schema, registry=Registry(), format_checker=format_checker)


def _validate_pattern(validator: Any, source: str, instance: Any, schema: Any) -> Iterator[Any]:
    """Implement the `pattern` keyword with a time limit."""
    if isinstance(instance, str) and source and not _compile_pattern(source).has_match(instance):
        from jsonschema import ValidationError  # start-up time

        yield ValidationError(f"does not match /{source}/")


@lru_cache(maxsize=256)
def _compile_pattern(source: str) -> TimeLimitedPattern:
    return TimeLimitedPattern(source, path="pattern")


def _score_against_schema(output: Any, validator: Any, markdown: bool) -> ScorerResult:
    from jsonschema.exceptions import best_match  # start-up time
    from referencing.exceptions import Unresolvable

    try:
        first_error = next(validator.iter_errors(parse_json_output(output, markdown)), None)
    except InvalidJsonOutputError as error:
        return Score(0.0, str(error))
    except Unresolvable as error:
        return Inconclusive(f"the schema refers to {error.ref}, which is not part of it")
    except TimeoutError:
        return Inconclusive("a pattern in the schema backtracks too long on this output")
    if first_error is None:
        return 1.0
    cause = best_match([first_error])
    return Score(0.0, f"at {cause.json_path}: {truncate_text(redact_secrets(cause.message), 300)}")


@answer_scorer(id="json_fields")
def score_json_fields(
    *, ignore: list[str] | None = None, allow_extra: bool = True, markdown: bool = False
) -> ScoringFunction:
    """The fraction of the fields of `expected` that the output has, with equal values.

    Nested mappings are compared field by field. A list is one field, and its order counts.

    - `ignore`: dotted paths to exclude, with their nested fields.
    - `allow_extra`: when false, each field that only the output has counts as a mismatch.
    - `markdown`: also accept JSON in the output's last Markdown code block.
    """
    ignored_prefixes = tuple(f"{path}." for path in ignore or ())

    def is_ignored(path: tuple[str, ...]) -> bool:
        return f"{'.'.join(path)}.".startswith(ignored_prefixes)

    def get_compared_fields(document: Any) -> dict[tuple[str, ...], Any]:
        if not ignored_prefixes:
            return dict(iter_leaf_fields(document))
        return {path: value for path, value in iter_leaf_fields(document) if not is_ignored(path)}

    def score_case(output: Any, expected: Any) -> ScorerResult:
        expected = parse_if_json(expected)
        if not (isinstance(expected, dict) and (expected := get_compared_fields(expected))):
            return Inconclusive("`expected` is not a mapping with fields to compare")
        try:
            actual = get_compared_fields(parse_json_output(output, markdown))
        except InvalidJsonOutputError as error:
            return Score(0.0, str(error))
        differences = describe_field_differences(actual, expected, allow_extra=allow_extra)
        if not differences:
            return 1.0
        reason = "; ".join(differences[:_MAX_LISTED_DIFFERENCES])
        if (omitted_count := len(differences) - _MAX_LISTED_DIFFERENCES) > 0:
            reason += f"; and {omitted_count} more"
        field_count = len(expected if allow_extra else expected | actual)
        return Score((field_count - len(differences)) / field_count, reason)

    return score_case
