"""Inference of the role of each field, by its name and then by its values."""

from collections.abc import Mapping, Sequence
from itertools import filterfalse
from typing import Any, NamedTuple

from evals_core.errors import InvalidSuiteError
from evals_orchestrator.cases.spec import FieldSelection, list_selected_paths
from evals_orchestrator.scaffolding.sample import (
    EXPECTED_FIELDS,
    INPUT_FIELDS,
    NAME_FIELDS,
    OUTPUT_FIELDS,
    RowSample,
    is_inside_list,
)

_AMBIGUOUS_FIELDS = ("answer", "answers", "solution", "label")
_METADATA_FIELDS = ("category", "topic", "subject", "difficulty", "language", "entry_point")
_EXPECTED_KEYWORDS = ("expected", "reference", "ground_truth", "gold", "answer")
_OUTPUT_KEYWORDS = (*OUTPUT_FIELDS, "answer", "solution")
# The text of a reply: Chat Completions, Completions, Responses, Anthropic and Gemini.
_API_TEXT_PATHS = (
    *("choices.0.message.content", "choices.0.text", "output.-1.content.0.text"),
    *("content.-1.text", "candidates.0.content.parts.-1.text"),
)


class FieldRoles(NamedTuple):
    """The paths, within a row, of the parts of a case."""

    input_selection: FieldSelection
    expected_path: str | None
    output_paths: list[str]
    metadata_paths: list[str]


def infer_field_roles(
    sample: RowSample, known_roles: Mapping[str, Any], has_outputs_file: bool
) -> FieldRoles:
    """Assign the roles that `known_roles` lacks: by exact names, then keywords, then values.

    Raises InvalidSuiteError, naming the option that decides, if a guess could give a wrong score.
    """
    input_selection = known_roles.get("input") or _select_path(sample.find_by_name(*INPUT_FIELDS))
    input_paths = list_selected_paths(input_selection or {})
    known_outputs = list(filter(None, [known_roles["output"]])) if "output" in known_roles else None
    expected_path, output_paths = _infer_answer_paths(
        sample.sparse,
        known_roles.get("expected"),
        [] if has_outputs_file else known_outputs,
        input_paths,
    )
    input_selection = input_selection or _infer_input_path(sample, expected_path, *output_paths)
    final_roles = sample.get_column(f"{input_selection}.-1.role")
    if not output_paths and all(role == "assistant" for role in final_roles):
        input_selection, reply_path = f"{input_selection}[:-1]", f"{input_selection}[-1].content"
        output_paths = [reply_path] if expected_path and not has_outputs_file else []
        expected_path = expected_path or reply_path
    used_paths = *list_selected_paths(input_selection), expected_path, *output_paths
    metadata_paths = _infer_metadata_paths(sample, *used_paths)
    return FieldRoles(input_selection, expected_path, output_paths, metadata_paths)


def infer_output_paths(sample: RowSample, key_path: str) -> list[str]:
    """Return the path of the output, or of each model's output, in a file of outputs alone."""
    named_paths = _find_outputs_by_name(sample.sparse)
    return named_paths or _find_outputs_by_keyword(sample.sparse, _OUTPUT_KEYWORDS, key_path)


def _infer_answer_paths(
    sample: RowSample, known_expected: str | None, known_outputs: list[str] | None, used: list[str]
) -> tuple[str | None, list[str]]:
    """Return the paths of the expected value and of the outputs, which are not among `used`."""
    test_paths = sample.find_by_name("test") if sample.find_by_name("entry_point") else []
    named_paths = test_paths + sample.find_by_name(*EXPECTED_FIELDS)
    named_expected = known_expected or _select_path(named_paths, *used, *known_outputs or ())
    output_paths = known_outputs
    if output_paths is None:
        output_paths = _find_outputs_by_name(sample, *used, named_expected)
    paths = sample.find_by_name(*_AMBIGUOUS_FIELDS) + sample.find_by_keyword(*_EXPECTED_KEYWORDS)
    candidates = _exclude_paths(paths, *used, *output_paths)
    expected_path = named_expected or next(iter(candidates), None)
    if not named_expected:
        top_level_paths = _exclude_paths(sample.find_top_level("answer", "label"), *output_paths)
        _check_unambiguous(sample, "expected", top_level_paths)
    if known_outputs is None:
        # Beside a field that is clearly the expected value, an "answer" is the model's output.
        keywords = _OUTPUT_KEYWORDS if named_expected else OUTPUT_FIELDS
        output_paths = output_paths or _find_outputs_by_keyword(
            sample, keywords, *used, expected_path
        )
        _check_outputs_differ(sample, output_paths, expected_path)
    return expected_path, output_paths


def _check_unambiguous(sample: RowSample, role: str, paths: list[str]) -> None:
    """Raise InvalidSuiteError if `paths`, the equally likely fields for `role`, differ in value."""
    if any(sample.get_column(path) != sample.get_column(paths[0]) for path in paths[1:]):
        options = " or ".join(f"--field {role}={path}" for path in paths)
        raise InvalidSuiteError(
            f"has several fields that could be the {role} value. Pass {options}."
        )


def _check_outputs_differ(sample: RowSample, paths: list[str], expected_path: str | None) -> None:
    """Raise InvalidSuiteError if a field that was taken for an output copies the expected value."""
    for path in _exclude_paths(paths, *sample.find_top_level(*OUTPUT_FIELDS)):
        if expected_path and sample.get_column(path) == sample.get_column(expected_path):
            raise InvalidSuiteError(
                f'"{path}" looks like the output, but equals "{expected_path}" in every sampled '
                "row, so it may be a copy of it. Pass --field output=PATH, or --field output= if "
                "the file has no outputs."
            )


def _find_outputs_by_name(sample: RowSample, *used_paths: str | None) -> list[str]:
    prefixes = ["", *(f"{path}." for path in filterfalse(is_inside_list, sample.paths))]
    api_paths = [prefix + text_path for prefix in prefixes for text_path in _API_TEXT_PATHS]
    if api_path := next(filter(sample.is_text, _exclude_paths(api_paths, *used_paths)), None):
        return [api_path]
    paths = _exclude_paths(sample.find_by_name(*OUTPUT_FIELDS), *used_paths)
    top_level_paths = [path for path in paths if "." not in path]
    _check_unambiguous(sample, "output", list(filter(sample.is_text, top_level_paths)))
    return top_level_paths[:1] or paths


def _find_outputs_by_keyword(
    sample: RowSample, keywords: Sequence[str], *used_paths: str | None
) -> list[str]:
    reference_paths = sample.find_by_keyword(*EXPECTED_FIELDS, "canonical")
    paths = _exclude_paths(sample.find_by_keyword(*keywords), *used_paths, *reference_paths)
    return list(filter(sample.is_text, paths))


def _infer_input_path(sample: RowSample, *used_paths: str | None) -> str:
    def contains_prose(path: str) -> bool:
        return any(isinstance(value, str) and " " in value for value in sample.get_values(path))

    paths = _exclude_paths(sample.paths, *used_paths) or sample.paths or ["."]
    keyword_paths = [path for path in sample.find_by_keyword(*INPUT_FIELDS) if path in paths]
    non_name_paths = _exclude_paths(paths, *sample.find_by_name(*NAME_FIELDS))
    return (keyword_paths or list(filter(contains_prose, paths)) or non_name_paths or paths)[0]


def _infer_metadata_paths(sample: RowSample, *used_paths: str | None) -> list[str]:
    if sample.find_by_name("metadata"):
        return []
    return _exclude_paths(sample.find_top_level(*_METADATA_FIELDS), *used_paths)


def _exclude_paths(paths: list[str], *used_paths: str | None) -> list[str]:
    """Return the `paths` that do not equal, contain or lie inside any of `used_paths`."""
    for used_path in filter(None, used_paths):
        root = used_path.partition(".*")[0]
        paths = [path for path in paths if not f"{path}.".startswith(f"{root}.")]
        paths = [path for path in paths if not root.startswith(f"{path}.")]
    return paths


def _select_path(paths: list[str], *used_paths: str | None) -> str | None:
    """Return the first of `paths` that overlaps none of `used_paths`."""
    return next(iter(_exclude_paths(paths, *used_paths)), None)
