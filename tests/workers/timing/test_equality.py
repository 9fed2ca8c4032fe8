import numpy

from evals_workers.timing.equality import describe_difference, is_output_equal


def test_equality_supports_nan_and_arrays():
    assert is_output_equal(
        {"a": [float("nan"), numpy.arange(3)]}, {"a": [float("nan"), numpy.arange(3)]}
    )
    assert not is_output_equal([numpy.arange(3)], [numpy.arange(4)])
    assert not is_output_equal({"a": 1}, {"a": 1, "b": 2})


def test_difference_description_has_nested_path():
    values = list(range(50))
    description = describe_difference({"k": values}, {"k": [*values[:40], -1, *values[41:]]})
    assert description == "answered -1 at ['k'][40] where the reference has 40"
    assert (
        describe_difference(values, values[:-1]) == "answered 49 items where the reference has 50"
    )
