"""A scorer's `fields`: the path in a case from which each of its arguments is read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from inspect import Parameter, Signature
from typing import Any

from evals_core.declaration import PreparedCallable
from evals_core.errors import InvalidSuiteError, format_suggestion
from evals_core.extraction import OutputExtractor
from evals_core.field_paths import describe_missing_path, list_path_splits, resolve_field_path
from evals_core.metrics import Inconclusive
from evals_core.serialization import ABSENT, to_sorted_json
from evals_core.text import format_repr

SCORER_FIELDS = ("input", "output", "expected", "context", "metadata", "latency_ms", "transcript")

FieldPaths = Mapping[str, str]
"""A path such as `output.answer`, by the name of the parameter that receives its value."""


def validate_field_paths(paths: object) -> dict[str, str]:
    """Return a copy of `paths`, or raise InvalidSuiteError unless each starts at a case field."""
    if not (isinstance(paths, Mapping) and all(isinstance(name, str) for name in paths)):
        requirement = 'must map parameters to paths, as in {"output": "output.answer"}'
        raise InvalidSuiteError(f"{requirement}, not {format_repr(paths)}.", path="fields")
    for name, path in paths.items():
        if not isinstance(path, str) or path.endswith("."):
            message = f"must be a path such as output.answer, not {format_repr(path)}."
            raise InvalidSuiteError(message, path=f"fields.{name}")
        if (root := _split_root(path)[0]) not in SCORER_FIELDS:
            problem = f"must start with a field of the case, not {format_repr(root)}."
            message = f"{problem} {format_suggestion(root, SCORER_FIELDS)}"
            raise InvalidSuiteError(message, path=f"fields.{name}")
    return dict(paths)


def add_fields_to_key(base_key: str, paths: FieldPaths) -> str:
    """Return the key of a scorer with `paths`. Without any, it is `base_key`."""
    return sha256(to_sorted_json([base_key, paths]).encode()).hexdigest() if paths else base_key


def list_root_fields(parameter_names: Iterable[str], paths: FieldPaths) -> tuple[str, ...]:
    """Return the distinct case fields from which `parameter_names` are read."""
    return tuple(dict.fromkeys(_split_root(paths.get(name, name))[0] for name in parameter_names))


def select_fields(
    prepared: PreparedCallable, paths: FieldPaths, *, is_batch: bool
) -> PreparedCallable:
    """Return a callable that takes whole case fields, and calls `prepared` with those at `paths`.

    A case that lacks one of `paths` is inconclusive, even if the parameter has a default.

    Raises:
        InvalidSuiteError: If a key of `paths` is not a positional parameter of `prepared`.
    """
    names = prepared.parameter_names
    for name in paths:
        if name not in names:
            message = (
                f"is not a positional parameter of the scorer. {format_suggestion(name, names)}"
            )
            raise InvalidSuiteError(message, path=f"fields.{name}")
    roots = list_root_fields(names, paths)
    selector = _build_argument_selector([paths.get(name, name) for name in names], roots)
    function = _wrap_function(prepared, selector, is_batch)
    # A default of ABSENT prevents a substitute value for a missing field.
    defaults = {name: value for name, value in prepared.defaults.items() if name not in paths}
    defaults |= dict.fromkeys(list_root_fields(paths, paths), ABSENT)
    _set_signature(function, roots, defaults)
    calls = tuple(
        replace(call, field_names=list_root_fields(call.field_names, paths))
        for call in prepared.planned_calls
    )
    return replace(
        prepared, function=function, parameter_names=roots, defaults=defaults, planned_calls=calls
    )


def bind_transcript(
    prepared: PreparedCallable, paths: FieldPaths, is_batch: bool
) -> PreparedCallable:
    """Return `prepared`, with the JSON data of its `transcript` argument read as a `Transcript`.

    For an output without one, the argument is the parameter's default, or else is built from the
    case's input and output. A scorer with children passes the data on as it is.
    """
    names = prepared.parameter_names
    if "transcript" not in names or prepared.children:
        return prepared
    from evals_core import transcripts  # start-up time

    is_required = "transcript" not in prepared.defaults and "transcript" not in paths
    roots = tuple(dict.fromkeys((*names, "input", "output"))) if is_required else names
    defaults, index = {"transcript": None, **prepared.defaults}, names.index("transcript")

    def select_arguments(values: Sequence[Any]) -> list[Any] | Inconclusive:
        arguments = list(values[: len(names)])
        try:
            if values[index] is not defaults["transcript"] or "transcript" in paths:
                arguments[index] = transcripts.read_transcript(values[index])
            elif is_required:
                input, output = values[roots.index("input")], values[roots.index("output")]
                arguments[index] = transcripts.build_transcript(input, output)
        except transcripts.TranscriptError as error:
            return Inconclusive(f"the transcript cannot be read: {error}")
        return arguments

    function = _wrap_function(prepared, select_arguments, is_batch)
    _set_signature(function, roots, defaults)
    return replace(prepared, function=function, parameter_names=roots, defaults=defaults)


def _set_signature(function: Any, names: Iterable[str], defaults: Mapping[str, Any]) -> None:
    kind = Parameter.POSITIONAL_OR_KEYWORD
    parameters = [Parameter(name, kind, default=defaults.get(name, ABSENT)) for name in names]
    vars(function)["__signature__"] = Signature(parameters)


def _split_root(path: str) -> tuple[str, str]:
    """Return the first step of `path`, and the remainder."""
    return list_path_splits(path)[-1]


def _build_argument_selector(paths: Sequence[str], roots: Sequence[str]) -> Callable[[Any], Any]:
    """Return a function from the values of `roots` to those at `paths`, or to an Inconclusive."""
    sources = [(roots.index(root), subpath) for root, subpath in map(_split_root, paths)]

    def select_arguments(values: Sequence[Any]) -> list[Any] | Inconclusive:
        arguments = [resolve_field_path(values[index], subpath) for index, subpath in sources]
        if ABSENT not in arguments:
            return arguments
        position = arguments.index(ABSENT)
        (index, subpath), reason = sources[position], f"this case has no {paths[position]}."
        if values[index] is not ABSENT:
            reason += " " + describe_missing_path(values[index], subpath, f"{roots[index]}.")
        return Inconclusive(reason)

    return select_arguments


def _wrap_function(
    prepared: PreparedCallable, select_arguments: Callable[[Any], Any], is_batch: bool
) -> Callable[..., Any]:
    """Pack each case's fields into one value, so that an extractor can replace or reject it."""
    function = prepared.function

    def call_unpacked(packed: Any) -> Any:
        return function(*(map(list, zip(*packed, strict=True)) if is_batch else packed))

    call_packed = OutputExtractor(0, select_arguments).wrap_function(
        call_unpacked, is_batch=is_batch, is_async=prepared.is_async
    )
    return lambda *fields: call_packed(list(zip(*fields, strict=True)) if is_batch else fields)
