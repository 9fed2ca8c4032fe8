"""The default comparison of two outputs, and the description of their first difference.

The `speedup` scorer mounts this module in its sandbox: see `sandboxed.evaluation` before adding an
import.
"""

from typing import Any

from evals_core.limits import MAX_NESTING_DEPTH
from evals_core.text import format_repr


def is_output_equal(expected: Any, actual: Any) -> bool:
    """Compare by `==`, except that NaN equals NaN and that arrays are compared as lists."""
    expected, actual = _convert_array_to_list(expected), _convert_array_to_list(actual)
    try:
        if expected == actual:
            return True
    except ValueError:  # a nested array has no truth value
        pass
    if (keys := _get_common_keys(expected, actual)) is not None:
        is_same_size = len(keys) == len(expected) == len(actual)
        return is_same_size and all(is_output_equal(expected[key], actual[key]) for key in keys)
    return bool(expected != expected and actual != actual)


def describe_difference(expected: Any, actual: Any, source: str = "the reference") -> str:
    """Describe the difference as a phrase that follows the name of an implementation.

    While the truncated reprs of both values are equal, it descends to the first unequal member.
    `source` names the origin of `expected`.
    """
    path = ""
    actual_text = expected_text = ""
    for _ in range(MAX_NESTING_DEPTH):
        expected, actual = _convert_array_to_list(expected), _convert_array_to_list(actual)
        keys = _get_common_keys(expected, actual)
        if keys is None or format_repr(expected) != format_repr(actual):
            break
        for key in keys:
            if not is_output_equal(expected[key], actual[key]):
                path, expected, actual = path + format_repr([key]), expected[key], actual[key]
                break
        else:
            if len(expected) != len(actual):
                actual_text, expected_text = f"{len(actual):,} items", f"{len(expected):,}"
            break
    actual_text = (actual_text or format_repr(actual)) + (f" at {path}" if path else "")
    return f"answered {actual_text} where {source} has {expected_text or format_repr(expected)}"


def _convert_array_to_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _get_common_keys(expected: Any, actual: Any) -> range | list[Any] | None:
    """Return the shared indexes or keys, or None unless both are containers of the same type."""
    if isinstance(expected, list | tuple) and type(actual) is type(expected):
        return range(min(len(expected), len(actual)))
    if isinstance(expected, dict) and isinstance(actual, dict):
        return [key for key in expected if key in actual]
    return None
