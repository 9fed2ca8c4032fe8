"""Measure the redactor: its cost for each reason, and how its time grows with the text.

Run it with `python -m tests.benchmarks.redaction`.
"""

import time

from evals_core.metrics import Score, parse_scorer_result
from evals_core.serialization import encode_json
from evals_workers.redaction import redact_secrets

REASONS = ["expected 'Paris', got 'It is probably Lyon, in the south.'", "last number 41, not 42"]
UNITS = ["ordinary prose, ", "key=", "token: x ", "eyJ", "://a:", "?a=", "://h/a1b2c3d4e5f6g7h8"]


def measure_seconds(function, call_count):
    """Return the lowest CPU time of one call, over five batches."""
    durations = []
    for _ in range(5):
        start = time.process_time()
        for _ in range(call_count):
            function()
        durations.append((time.process_time() - start) / call_count)
    return min(durations)


def measure_outcome_us(reason, redact):
    def build_outcome():
        return encode_json(parse_scorer_result(Score(0, reason), "scorer", redact))

    return measure_seconds(build_outcome, 20_000) * 1e6


def measure_text_seconds(unit, char_count):
    text = unit * (char_count // len(unit))
    return measure_seconds(lambda: redact_secrets(text), 1)


def main():
    for reason in REASONS:
        plain_us, redacted_us = (measure_outcome_us(reason, f) for f in (str, redact_secrets))
        print(f"{reason!r}: {plain_us:.2f} us an outcome, and {redacted_us:.2f} us redacted")
    for unit in UNITS:
        short, long = (measure_text_seconds(unit, count) for count in (20_000, 200_000))
        print(f"{unit!r}: {long * 5:.3f} s a MB; 10 times the text takes {long / short:.1f} times")


if __name__ == "__main__":
    main()
