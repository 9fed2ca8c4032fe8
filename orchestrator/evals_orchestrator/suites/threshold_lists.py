"""The lists `fail` and `informational` of a thresholds file, which become a gate's conditions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evals_core.errors import InputError, InvalidSuiteError
from evals_core.validation import validate_as
from evals_orchestrator.files.text_io import translate_file_errors
from evals_orchestrator.files.yaml_reader import load_yaml
from evals_workers.agent_tasks.spec import TaskThresholdsSpec


def split_threshold_lists(
    document: Any, error_type: type[InputError]
) -> tuple[Any, Mapping[str, Any] | None]:
    """Return the other keys of a thresholds file, and its validated lists or None.

    The lists are either at the top level or under `thresholds`.
    """
    if not isinstance(document, dict):
        return document, None
    other_keys, location, levels = dict(document), "", TaskThresholdsSpec.model_fields
    if "thresholds" in document:
        location, lists = "thresholds", other_keys.pop("thresholds")
    elif not (lists := {key: other_keys.pop(key) for key in levels if key in document}):
        return document, None
    try:
        return other_keys, validate_as(TaskThresholdsSpec, lists, error_type).model_dump()
    except error_type as error:
        raise error.add_location(location) from None


def read_threshold_lists(path: Path) -> Mapping[str, Any]:
    """Return the lists in the file that a suite names. Score thresholds belong in its `gate`."""
    with translate_file_errors(path):
        other_keys, lists = split_threshold_lists(load_yaml(path), InvalidSuiteError)
        if other_keys or lists is None:
            raise InvalidSuiteError("must contain only the lists fail and informational.")
    return lists
