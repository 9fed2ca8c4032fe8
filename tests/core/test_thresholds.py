"""The range checks of `Thresholds` and `Tolerance`."""

import math

import pytest

from evals_core import EvalError, Thresholds, Tolerance


@pytest.mark.parametrize("value", [-0.1, 1.1, math.nan, "0.5", True])
@pytest.mark.parametrize("name", ["mean", "min", "max_drop", "min_coverage"])
def test_thresholds_reject_invalid_value(name, value):
    with pytest.raises(EvalError) as raised:
        Thresholds(**{name: value})
    assert (raised.value.code, raised.value.path) == ("invalid_threshold", name)


@pytest.mark.parametrize("value", [-0.1, math.nan, math.inf, "1", True])
def test_tolerance_rejects_invalid_value(value):
    with pytest.raises(EvalError) as raised:
        Tolerance(relative=value)
    assert (raised.value.code, raised.value.path) == ("invalid_tolerance", "relative")
