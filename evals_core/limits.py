"""The documented size limits. An error for input that exceeds one names the limit."""

MIB = 1024 * 1024

MAX_CASES = 10_000_000
MAX_CASE_BYTES = 16 * MIB
MAX_NESTING_DEPTH = 64
MAX_CONCURRENCY = 1024
MAX_TRIALS = 1000
MAX_BASELINE_BYTES = 2048 * MIB

MAX_REASON_CHARS = 2048
MAX_FAILURE_BYTES = 1024
MAX_META_BYTES = 256 * 1024
MAX_REPORT_STRING_CHARS = 8192
MAX_LISTED_FINDINGS = 10_000

# Cases are sent and stored in chunks of about this size, which bounds memory use.
CASES_PER_CHUNK = 2000
TARGET_CHUNK_BYTES = 1 * MIB
