"""Executors and step keys."""

import pytest

from evals_core import Executor, target
from evals_core.targets import compute_live_step_key, compute_recorded_step_keys


def test_executor_requires_callable():
    with pytest.raises(TypeError):
        Executor(None)


def test_step_keys_depend_on_target_input_and_output():
    echo = target(lambda input: input, id="greet")
    key = compute_live_step_key(echo.key, {"a": 1, "b": 2})
    assert key == compute_live_step_key(echo.key, {"b": 2, "a": 1})
    assert key != compute_live_step_key(echo.replace(version="2").key, {"a": 1, "b": 2})
    pairs = [("a", "bc"), ("ab", "c"), ("1", "x"), (1, "x"), ("a", None), ("a", "null")]
    assert len(set(compute_recorded_step_keys(*zip(*pairs, strict=True)))) == len(pairs)
