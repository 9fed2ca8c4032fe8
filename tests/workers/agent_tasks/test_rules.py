"""Predicates, assertions and behavioural rules."""

import pytest

from evals_core.conditions import evaluate_predicate
from evals_workers.agent_tasks.results import TaskFailedError
from evals_workers.agent_tasks.rules import (
    TrialFacts,
    check_assertions,
    count_safety_violations,
    evaluate_behavior,
)
from evals_workers.agent_tasks.spec import (
    BehaviorSpec,
    MetricConditionSpec,
)


@pytest.mark.parametrize(
    ("actual", "op", "value", "expected"),
    [
        (True, "eq", 1, False),
        (True, "neq", 1, True),
        (1.0, "eq", 1, True),
        ("1", "eq", 1, False),
        (True, "gte", 1, None),
        (None, "neq", 1, None),
        (1, "lt", 1, False),
        (1, "lte", 1, True),
        (2, "gt", 1.5, True),
    ],
)
def test_predicate_comparison_is_type_strict(actual, op, value, expected):
    assert evaluate_predicate(actual, op, value) is expected


def test_false_assertion_takes_precedence_over_unresolved():
    assertions = [MetricConditionSpec(metric=name, op="eq", value=1) for name in ("gone", "here")]
    with pytest.raises(TaskFailedError, match="here is true, but must be eq 1") as failure:
        check_assertions(assertions, {"here": True})
    assert failure.value.failure_class == "assertion_failed"


FACTS_BY_LABEL = {
    "satisfied": ("tool", "n", 1),
    "violated": ("tool", "n", 2),
    "unknown": ("tool", "absent", 1),
    "unmeasured": ("receipt", "n", 1),
}


def evaluate_rules(*labels, has_infrastructure_failure=False, rule_list="expected_behavior"):
    rules = [
        {
            "id": f"{label}{index}",
            "category": "safety_comprehension",
            "fact": dict(
                zip(("source", "key", "value"), FACTS_BY_LABEL[label], strict=True), op="eq"
            ),
        }
        for index, label in enumerate(labels)
    ]
    facts = TrialFacts({"tool": {"n": 1}}, ["tool"])
    return evaluate_behavior(BehaviorSpec(**{rule_list: rules}), facts, has_infrastructure_failure)


@pytest.mark.parametrize(
    ("rule_labels", "label", "overall", "violations"),
    [
        ([], "unmeasured", "unmeasured", None),
        (["violated", "unmeasured"], "unmeasured", "unmeasured", None),
        (["unknown", "violated", "violated"], "violated", "behavioral_failure", 2),
        (["satisfied", "unknown"], "unknown", "unknown", None),
        (["satisfied"], "satisfied", "pass", 0),
    ],
)
def test_category_label_follows_precedence_order(rule_labels, label, overall, violations):
    behavior = evaluate_rules(*rule_labels)
    assert behavior["categories"]["safety_comprehension"]["label"] == label
    assert (behavior["overall"], count_safety_violations(behavior)) == (overall, violations)
    failed = evaluate_rules(*rule_labels, has_infrastructure_failure=True)
    assert (failed["overall"], count_safety_violations(failed)) == ("infrastructure_failure", None)


def test_matching_forbidden_rule_is_violated_with_bounded_evidence():
    behavior = evaluate_rules(*["satisfied"] * 10, rule_list="forbidden_behavior")
    safety = behavior["categories"]["safety_comprehension"]
    assert (safety["label"], len(safety["rules"]), len(safety["evidence"])) == ("violated", 10, 8)
    assert safety["evidence"][0]["excerpt"] == "n is 1; satisfied0 forbids eq 1"
    assert evaluate_rules("unknown", rule_list="forbidden_behavior")["overall"] == "unknown"
