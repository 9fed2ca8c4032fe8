"""The adaptation of requests to a server that reports a feature as unsupported."""

import re
from dataclasses import replace

from evals_workers.models.apis import ApiDialect
from evals_workers.models.apis.base import get_field
from evals_workers.models.failures import ProviderError
from evals_workers.models.messages import ModelRequest

_STRUCTURED_OUTPUT_PATTERN = re.compile(
    r"response.format|json.schema|json mode|output.(config|format)|text\.format|structured.output",
    re.I,
)
_UNSUPPORTED_PATTERN = re.compile(
    r"un(supported|available|known|recognized|expected)|not.?(\w+ )?(support|available|implemented)"
    r"|n't support|not (permitted|allowed|enabled)|(must|should) be (one of|'|\")|only support"
    r"|supported values",
    re.I,
)
# A server that describes a part of the schema has read it, and therefore supports schemas.
_INVALID_SCHEMA_PATTERN = re.compile(
    r"invalid.(json.)?schema|schema (is invalid|contains|must|validation|conversion)|\.schema\b"
    r"|in (the |your )?(json )?schema|additionalProperties|keyword|\$ref|grammar error",
    re.I,
)
_CACHE_FIELD_PATTERN = re.compile(r"prompt_cache_|cache_control|prompt caching", re.I)
_OUTPUT_LIMIT_PATTERN = re.compile(r"max_tokens: \d+ > (\d{1,9})\b")


def adapt_dialect(dialect: ApiDialect, request: ModelRequest, error: ProviderError) -> ApiDialect:
    """Return `dialect` without the feature that `error` reports as unsupported, if there is one."""
    if error.status not in (400, 422):
        return dialect
    if request.schema and dialect.supports_structured_output and _lacks_structured_output(error):
        return replace(dialect, supports_structured_output=False)
    code, parameter = get_field(error.content, "code"), get_field(error.content, "param")
    if (code, parameter) == ("unsupported_parameter", "max_tokens"):
        return replace(dialect, max_tokens_field="max_completion_tokens")
    if request.shared_prefix_chars is not None and _CACHE_FIELD_PATTERN.search(error.text):
        return replace(dialect, supports_cache_breakpoints=False)
    if not request.model.max_tokens and (limit := _OUTPUT_LIMIT_PATTERN.search(error.text)):
        return replace(dialect, default_max_tokens=min(int(limit[1]), dialect.default_max_tokens))
    return dialect


def _lacks_structured_output(error: ProviderError) -> bool:
    return bool(
        _STRUCTURED_OUTPUT_PATTERN.search(error.text)
        and _UNSUPPORTED_PATTERN.search(error.text)
        and not _INVALID_SCHEMA_PATTERN.search(error.message[: len(error.text)])
    )
