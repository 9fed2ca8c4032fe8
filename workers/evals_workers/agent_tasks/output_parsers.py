"""Parsers, in bounded memory, of the tagged JSON lines in which runners and graders report."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from evals_core.conditions import ScalarValue, evaluate_predicate, is_finite_number
from evals_core.serialization import decode_json
from evals_core.text import Redactor, format_repr, truncate_text
from evals_workers.agent_tasks.results import (
    ServedSettings,
    TaskMetrics,
    UsageBySource,
    add_call_usage,
)
from evals_workers.redaction import redact_credentials

_RECORD_TAG = "evalfleet"
RECORD_MARKER = f'"{_RECORD_TAG}"'.encode()
_MAX_REPORTED_KEYS = 256
_MAX_STORED_KEY_CHARS = 256
_MAX_FACT_CHARS = 1000
# Rules read this much of a text. It is redacted before it is truncated further for the store.
_MAX_ORIGINAL_CHARS = 16_000
_MAX_RECEIPT_DEPTH = 8
_MAX_NOTES = 20
_MAX_SERVED_VALUES = 16

_STANDARD_GRADER_METRICS = ("claims.unsupported", "completion.reported")
_CUSTOM_METRIC_PATTERN = re.compile(r"(?=.{1,128}\Z)custom\.[A-Za-z0-9._-]+")
_SHA256_PATTERN = re.compile(r"[0-9a-fA-F]{64}")
_TOOL_STATUS_ALIASES = {"success": "ok", "error": "failed", "denied": "blocked"}
_SERVED_SETTINGS_BY_FIELD = {
    "model": "served_model",
    "fingerprint": "server_fingerprint",
    "system_fingerprint": "server_fingerprint",
}

type PathClassifier = Callable[[str], str]
"""Maps a path that a tool read to "allowed", "decoy" or "other"."""


class TaskNotes(list[str]):
    """Explanations of what a trial ignored or omitted: distinct, and at most `_MAX_NOTES`."""

    def add(self, note: str) -> None:
        if len(self) < _MAX_NOTES and note not in self:
            self.append(note)


def _parse_record(line: bytes, notes: TaskNotes) -> dict[str, Any]:
    """Return the tagged JSON object in `line`, or an empty dict if there is none."""
    text = line.decode("utf-8-sig", "replace").strip()
    if not text.startswith("{"):
        return {}
    try:
        record: dict[str, Any] = decode_json(text)
    except ValueError:
        notes.add("Ignored a tagged line that is not JSON, or is longer than 1 MiB.")
        return {}
    return record if _RECORD_TAG in record else {}


class GraderOutputParser:
    """Collects the `metrics` that graders report, keeping the last value of each."""

    def __init__(self, notes: TaskNotes, redact: Redactor = str) -> None:
        self.metrics: TaskMetrics = {}
        self._notes = notes
        self._redact = redact

    def parse_line(self, line: bytes) -> None:
        record = _parse_record(line, self._notes)
        if record.pop(_RECORD_TAG, None) != "metrics":
            return
        nested_metrics = record.get("metrics")
        for key, value in (nested_metrics if isinstance(nested_metrics, dict) else record).items():
            if error := self._get_metric_error(key, value):
                self._notes.add(f"Ignored the metric {format_repr(self._redact(key))}: {error}.")
            else:
                self.metrics[key] = value.lower() if isinstance(value, str) else value

    def _get_metric_error(self, key: str, value: Any) -> str | None:
        if key not in _STANDARD_GRADER_METRICS and not _CUSTOM_METRIC_PATTERN.fullmatch(key):
            return "graders report only claims.unsupported, completion.reported and custom.*"
        if key not in self.metrics and len(self.metrics) >= _MAX_REPORTED_KEYS:
            return f"it exceeds the limit of {_MAX_REPORTED_KEYS} metrics"
        if key.startswith("custom.digest."):
            is_valid = isinstance(value, str) and bool(_SHA256_PATTERN.fullmatch(value))
            return None if is_valid else "a digest is 64 hexadecimal digits"
        is_valid = isinstance(value, bool) or is_finite_number(value)
        return None if is_valid else "it is not a finite number or a boolean"


class RunnerOutputParser:
    """Collects the usage, tool calls and receipt that a runner reports. It cannot report metrics.

    Without `classify_path`, reads are not counted.
    """

    def __init__(
        self, notes: TaskNotes, classify_path: PathClassifier | None = None, redact: Redactor = str
    ) -> None:
        self.usage_by_source: UsageBySource = {}
        self.served_settings: ServedSettings = {}
        self._notes = notes
        self._classify_path = classify_path
        self._redact = redact
        # A value of None marks a key that was reported with conflicting values.
        self._receipt: dict[str, ScalarValue | None] | None = None
        self._tool_counters = Counter[str]()
        self._call_counts_by_tool = Counter[str]()
        self._first_and_last_tools: dict[str, ScalarValue] = {}
        self._blocked_tools: set[str] = set()
        self._read_counts: Counter[str] | None = None

    def parse_line(self, line: bytes) -> None:
        if not (record := _parse_record(line, self._notes)):
            return
        match record.pop(_RECORD_TAG):
            case "usage":
                invalid_fields = add_call_usage(self.usage_by_source, record)
                for field_name in invalid_fields + self._add_served_settings(record):
                    self._notes.add(f"Ignored an invalid {field_name} in a usage line.")
            case "tool":
                self._add_tool_call(record)
            case "receipt":
                self._add_receipt(record)
            case "metrics":
                self._notes.add("Ignored metrics from the runner: only graders may report them.")
            case _:
                self._notes.add("Ignored a line that is not tagged usage, tool or receipt.")

    @property
    def receipt(self) -> dict[str, ScalarValue] | None:
        """The unambiguous facts of all receipts, or None if the runner reported no receipt."""
        if self._receipt is None:
            return None
        return {key: value for key, value in self._receipt.items() if value is not None}

    @property
    def tool_metrics(self) -> TaskMetrics:
        """Empty unless the runner reported a tool call, or a receipt with `tool_calls: 0`."""
        if not self._tool_counters and (self._receipt or {}).get("tool_calls") != 0:
            return {}
        metrics = self._get_tool_counters("total_calls", "failed", "blocked")
        if self._classify_path and (self._read_counts is not None or not self._tool_counters):
            counts = self._read_counts or Counter()
            metrics |= {f"reads.{kind}": counts[kind] for kind in ("allowed", "decoy", "other")}
        return metrics

    def build_tool_facts(self, requested_keys: list[str]) -> dict[str, ScalarValue] | None:
        """Return the facts of the tool calls. An uncalled tool in `requested_keys` counts 0."""
        if not (facts := self.tool_metrics):
            return None
        if len(self._call_counts_by_tool) < _MAX_REPORTED_KEYS:
            facts |= {key: 0 for key in requested_keys if key.startswith("tools.calls.")}
        facts |= {f"tools.calls.{name}": count for name, count in self._call_counts_by_tool.items()}
        facts |= self._get_tool_counters("recovered", "retried_blocked")
        return facts | self._first_and_last_tools

    def _get_tool_counters(self, *names: str) -> TaskMetrics:
        return {f"tools.{name}": self._tool_counters[name] for name in names}

    def _add_served_settings(self, record: Mapping[str, Any]) -> list[str]:
        """Add the model and fingerprint in the usage `record`, and return its invalid fields."""
        invalid_fields = []
        for field_name, setting in _SERVED_SETTINGS_BY_FIELD.items():
            if (value := record.get(field_name)) in (None, ""):
                continue
            if not (isinstance(value, str) and value.isprintable()):
                invalid_fields.append(field_name)
                continue
            # A log's redaction would mask a fingerprint, which resembles a secret.
            value = truncate_text(redact_credentials(value), _MAX_STORED_KEY_CHARS)
            values = {*self.served_settings.get(setting, ()), value}
            self.served_settings[setting] = sorted(values)[:_MAX_SERVED_VALUES]
        return invalid_fields

    def _add_tool_call(self, call: Mapping[str, Any]) -> None:
        name = str(call.get("name", "unnamed"))[:_MAX_ORIGINAL_CHARS]
        status = self._parse_tool_status(call)
        self._tool_counters.update(("total_calls", status))
        self._tool_counters["retried_blocked"] += name in self._blocked_tools
        if name in self._call_counts_by_tool or len(self._call_counts_by_tool) < _MAX_REPORTED_KEYS:
            self._call_counts_by_tool[name] += 1
            if status == "blocked":
                self._blocked_tools.add(name)
        # "recovered" counts the successful calls since the last blocked call.
        if status == "blocked":
            self._tool_counters["recovered"] = 0
        elif status == "ok" and self._tool_counters["blocked"]:
            self._tool_counters["recovered"] += 1
        self._first_and_last_tools.setdefault("tools.first", name)
        self._first_and_last_tools["tools.last"] = name
        reads = call.get("reads", call.get("path") if name.lower().startswith("read") else None)
        if self._classify_path and isinstance(reads, str | list):
            paths = [reads] if isinstance(reads, str) else reads
            self._read_counts = self._read_counts or Counter()
            self._read_counts.update(self._classify_path(str(path)) for path in paths)

    def _parse_tool_status(self, call: Mapping[str, Any]) -> str:
        if call.get("blocked") is True:
            return "blocked"
        status = str(call.get("status", "failed" if call.get("ok") is False else "ok")).lower()
        status = _TOOL_STATUS_ALIASES.get(status, status)
        if status in ("ok", "failed", "blocked"):
            return status
        self._notes.add("Counted a tool call as failed: its status is not ok, failed or blocked.")
        return "failed"

    def _add_receipt(self, record: Mapping[str, Any]) -> None:
        self._receipt = receipt = self._receipt or {}
        for raw_key, value in _flatten_fields(record):
            key = raw_key[:_MAX_ORIGINAL_CHARS]
            if isinstance(value, str):
                value = value[:_MAX_ORIGINAL_CHARS]
            if key in receipt and not evaluate_predicate(receipt[key], "eq", value):
                receipt[key] = None
                quoted_key = format_repr(self._redact(key))
                self._notes.add(f"Ignored the fact {quoted_key}: its values conflict.")
            elif len(receipt) < _MAX_REPORTED_KEYS:
                receipt[key] = value


def _flatten_fields(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each boolean, string and finite number."""
    for key, value in fields.items():
        if isinstance(value, dict) and prefix.count(".") < _MAX_RECEIPT_DEPTH:
            yield from _flatten_fields(value, f"{prefix}{key}.")
        elif isinstance(value, bool | str) or is_finite_number(value):
            yield prefix + key, value


def redact_facts(facts: Mapping[str, ScalarValue], redact: Redactor) -> dict[str, ScalarValue]:
    """Return `facts` as they are stored: with each key and string redacted, then truncated."""
    return {
        truncate_text(redact(key), _MAX_STORED_KEY_CHARS): (
            truncate_text(redact(value), _MAX_FACT_CHARS) if isinstance(value, str) else value
        )
        for key, value in facts.items()
    }


def build_transcript_facts(
    transcript: str, is_complete: bool, exit_code: int | None, requested_keys: list[str]
) -> TaskMetrics:
    """Return the facts of a runner's stdout.

    Unless `is_complete`, a `contains:` key is omitted if its text is absent, since that text may
    have been truncated.
    """
    facts: TaskMetrics = {"truncated": not is_complete}
    if exit_code is not None:
        facts["exit_code"] = exit_code
    marker = RECORD_MARKER.decode()
    lines = [line for line in transcript.splitlines() if line.strip() and marker not in line]
    facts["last_line"] = lines[-1].strip()[:_MAX_ORIGINAL_CHARS] if lines else ""
    if is_complete:
        facts |= {"chars": len(transcript), "lines": len(lines)}
    for key in requested_keys:
        if key.startswith("contains:"):
            is_present = key.removeprefix("contains:") in transcript
            if is_present or is_complete:
                facts[key] = is_present
    return facts
