"""Single lines of terminal output, and the log of a long-running command."""

import json
import logging
from datetime import UTC, datetime

import click

from evals_core.identity import format_timestamp
from evals_core.text import escape_control_characters
from evals_workers.redaction import redact_secrets


def print_line(text: str, *, err: bool = False) -> None:
    """Print `text` with its control characters escaped, to stderr if `err` is true."""
    click.echo(escape_control_characters(text), err=err)


def configure_logging(as_json: bool) -> None:
    """Send evalfleet's log to stderr, as text or as one JSON object a line."""
    handler, logger = logging.StreamHandler(), logging.getLogger("evalfleet")
    handler.setFormatter(_RedactingLogFormatter(as_json))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


class _RedactingLogFormatter(logging.Formatter):
    """Formats each record as a single line, with secrets redacted."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        timestamp = format_timestamp(datetime.fromtimestamp(record.created, UTC))
        level, message = record.levelname.lower(), redact_secrets(super().format(record))
        if self._as_json:
            fields = {"time": timestamp, "level": level, "logger": record.name, "message": message}
            return json.dumps(fields)
        return f"{timestamp} {level}: {escape_control_characters(message)}"
