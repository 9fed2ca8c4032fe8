from evals_core import ABSENT
from evals_core.declaration import PreparedCallable
from evals_workers.invocation import ArgumentBinder


def score_case(output, expected, context, metadata, latency_ms=5):
    return 1.0


BINDER = ArgumentBinder(PreparedCallable.from_function(score_case), "check")


def test_case_and_column_binding_apply_same_defaults():
    fields = ("expected", "context", "metadata", "latency_ms")
    defaults = [BINDER.bind_column(field, [ABSENT])[0] for field in fields]
    assert defaults == [ABSENT, None, {}, 5]
    assert BINDER.bind_case({"output": "a"}) == ["a", *defaults]


def test_mutable_arguments_are_copied():
    output = ["a"]
    BINDER.bind_case({"output": output})[0].append("b")
    assert output == ["a"]
    first_value, second_value = BINDER.bind_column("expected", [ABSENT, ABSENT], output)
    assert first_value == second_value == output
    assert first_value is not second_value


def test_function_is_wrapped_only_if_field_is_missing():
    assert BINDER.get_checked_function([["a"], ["b"], [None], [{}], [5]]) is score_case
    function = BINDER.get_checked_function([["a"], [ABSENT], [None], [{}], [5]])
    assert function("a", "b", None, {}, 5) == 1.0
    outcome = function("a", ABSENT, None, {}, 5)
    assert outcome.reason == "check needs expected, and this case has none"
