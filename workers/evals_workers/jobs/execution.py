"""The jobs of a target: their arguments, and the output or failure of each case."""

from collections.abc import Mapping
from typing import Any, cast

from evals_core.case_usage import CASE_USAGE_NAMES, CaseUsage
from evals_core.cases import CASE_FIELDS, Case
from evals_core.conversion import to_json_data
from evals_core.declaration import AnyDeclaration
from evals_core.errors import ExecutorError, InputError
from evals_core.limits import MAX_CASE_BYTES, MIB
from evals_core.metrics import USAGE_METRICS, redact_value
from evals_core.serialization import decode_json, encode_json
from evals_core.targets import Execution, Executor, compute_live_step_key, to_execution
from evals_core.text import add_error_origin, format_repr, get_name_error
from evals_workers.context import get_call_context
from evals_workers.invocation import ArgumentBinder
from evals_workers.jobs.batch import CallableJobs, DecodedBatch, make_case_failure
from evals_workers.messages import CallableReference
from evals_workers.redaction import redact_credentials, redact_secrets


class TargetJobs(CallableJobs):
    """The jobs of `target`. Each result is the dictionary of a `TargetOutput` or `CaseFailure`."""

    def __init__(
        self,
        batch: DecodedBatch,
        reference: CallableReference,
        target: AnyDeclaration,
        target_tags: Mapping[AnyDeclaration, str],
    ) -> None:
        super().__init__(batch, reference, target)
        self._target, self._target_tags = target, target_tags
        self._case_names = self.header.identities.case_names
        # The target receives another copy, so it cannot change its step key by mutating its input.
        self._inputs = batch.get_column("input")
        self.argument_columns = self._build_argument_columns(batch)
        self.function = self.add_image_loading(self.function)

    def make_result(self, row: int, return_value: Any, duration_seconds: float) -> tuple[Any, int]:
        context = get_call_context()
        offset_seconds, usage = context.latency_clock.pop_offset(), context.usage_meter.pop_usage()
        duration_seconds = max(duration_seconds + offset_seconds, 0)
        execution = to_execution(return_value)
        try:
            # Encoded at once, since the target may later mutate the value that it returned.
            transcript = _encode_transcript(execution.transcript)
            output = _validate_and_encode_output(execution, len(transcript))
        except InputError as error:
            failure = ExecutorError(f"the target gave an unusable {error}")
            return self.make_error_result(row, failure), 0
        target = execution.target or self._target
        latency = duration_seconds * 1000 if execution.latency_ms is None else execution.latency_ms
        result = {
            "output": _redact_output(output.decode()),
            "step_key": execution.step_key or compute_live_step_key(target.key, self._inputs[row]),
            "latency_ms": round(float(latency), 3),
            # A target that is not in the suite has the empty tag, which matches no binding.
            "target_tag": None if target is self._target else self._target_tags.get(target, ""),
        }
        if execution.reasoning is not None:
            result["reasoning"] = redact_credentials(execution.reasoning)
        if execution.is_truncated:
            result["truncated"] = True
        if isinstance(return_value, Execution):
            usage = _add_reported_usage(usage, execution)
        if usage is not None:
            result["usage"] = usage
        if transcript:
            result["transcript"] = decode_json(_redact_output(transcript.decode()))
        return result, len(output) + len(execution.reasoning or "") + len(transcript)

    def make_error_result(self, row: int, error: BaseException) -> Any:
        context = get_call_context()  # the next job may share it
        context.latency_clock.pop_offset()
        context.usage_meter.pop_usage()
        failure = make_case_failure(self._case_names[row], error)
        return failure | {"message": add_error_origin(failure["message"], error, redact_secrets)}

    def _build_argument_columns(self, batch: DecodedBatch) -> list[list[Any]]:
        if isinstance(self._target, Executor):
            columns = {field: batch.get_column(field) for field in CASE_FIELDS if field != "name"}
            cases = [
                Case(name, **{field: column[row] for field, column in columns.items()})
                for row, name in enumerate(self._case_names)
            ]
            return [cases]
        binder, trials = ArgumentBinder(self._target.prepared), [self.header.trial] * self.row_count
        header_columns: dict[str, list[Any]] = {"case": self._case_names, "trial": trials}
        return [
            header_columns.get(field) or binder.bind_column(field, batch.get_column(field))
            for field in self._target.prepared.parameter_names
        ]


def _add_reported_usage(metered: CaseUsage | None, execution: Execution) -> CaseUsage | None:
    """Return `metered`, with each value that `execution` reports in place of the measured one."""
    values = ((name, getattr(execution, name)) for name in CASE_USAGE_NAMES)
    if not (reported := {name: value for name, value in values if value is not None}):
        return metered
    usage: Any = {**(metered or {}), **reported}
    if "cost_usd" in reported:
        usage.pop("models", None)  # the reported cost does not follow from their prices
    return cast(CaseUsage, usage)


def _redact_output(output_json: str) -> str:
    """Return `output_json` without the suite's credentials. It is decoded only if it has one."""
    if redact_credentials(output_json) == output_json:
        return output_json
    return encode_json(redact_value(decode_json(output_json), redact_credentials)).decode()


def _encode_transcript(value: Any) -> bytes:
    """Return the stored form of the transcript `value`, or nothing for None. Raise InputError."""
    if value is None:
        return b""
    from evals_core.transcripts import read_transcript, write_transcript  # start-up time

    try:
        transcript = read_transcript(value)
    except InputError as error:
        raise error.add_location("transcript") from None
    return encode_json(to_json_data(write_transcript(transcript), "transcript"))


def _validate_and_encode_output(execution: Execution, transcript_bytes: int) -> bytes:
    """Return the output as JSON. Raise InputError if a field of `execution` is invalid."""
    if execution.step_key is not None and (message := get_name_error(execution.step_key)):
        raise InputError(message, path="step_key")
    for name in USAGE_METRICS:
        value = getattr(execution, name)
        if value is not None and not (isinstance(value, int | float) and 0 <= value < 1e15):
            message = f"must be a number from 0 to below 1e15, not {format_repr(value)}."
            raise InputError(message, path=name)
    if not isinstance(execution.reasoning, str | None):
        message = f"must be a string or None, not {format_repr(execution.reasoning)}."
        raise InputError(message, path="reasoning")
    output = encode_json(to_json_data(execution.output, "output"))
    byte_count = len(output) + (len(encode_json(execution.reasoning)) if execution.reasoning else 0)
    byte_count += transcript_bytes
    if byte_count > MAX_CASE_BYTES:
        message = f"{byte_count:,} bytes exceed the limit of {MAX_CASE_BYTES // MIB} MiB."
        raise InputError(message, path="output")
    return output
