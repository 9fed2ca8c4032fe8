"""Dotted paths: the syntax of `resolve_field_path`, and the precedence of ambiguous keys."""

import random

import pytest

from evals_core.field_paths import resolve_field_path
from evals_core.serialization import ABSENT

KEYS = ["a", "A", "b", "a.b", "a b", "a_b", "0", "01", "-1", "*", "a[0]", ""]
INDEX_FORMATS = ["{}", "0{}", "{:012}"]


@pytest.mark.parametrize(
    ("value", "path", "expected"),
    [
        ({"a": 1}, "", {"a": 1}),
        ({"": 1}, "", {"": 1}),
        ({"a": None}, "a", None),
        ({"a": 1}, "a.b", ABSENT),
        ({"a": [1, 2]}, "a.01", 2),
        ({"a": [1, 2]}, "a.2", ABSENT),
        ({"a": [1, 2]}, "a.-1", 2),
        ({"a": [1, 2]}, "a.-3", ABSENT),
        ({"a": [1, 2, 3]}, "a[1:]", [2, 3]),
        ({"a": [{"b": 1}, {"b": 2}]}, "a.*.b", [1, 2]),
        ({"a": [{"b": 1}, {"c": 2}]}, "a.*.b", ABSENT),
        ({"a": {"*": 1, "-1": 2}}, "a.*", 1),
        ({"a": {"*": 1, "-1": 2}}, "a.-1", 2),
        ({"a[0]": {"b": 1}}, "a[0].b", 1),
    ],
)
def test_resolve_keys_indexes_and_slices(value, path, expected):
    assert resolve_field_path(value, path) == expected


@pytest.mark.parametrize(
    ("value", "path", "expected"),
    [
        ({"Ground Truth": {"TEXT": 1}}, "ground_truth.text", 1),
        ({"Topic": 1, "topic": 2}, "topic", 2),
        ({"Topic": 1, "TOPIC": 2}, "topic", ABSENT),
        ({"A.B": 1, "a": {"b": 2}}, "a.b", 2),
    ],
)
def test_fold_keys_only_without_exact_or_ambiguous_match(value, path, expected):
    assert resolve_field_path(value, path) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"a.b.c": 1, "a.b": {"c": 2}, "a": {"b": {"c": 3}}}, 1),
        ({"a.b": {"c": 2}, "a": {"b": {"c": 3}}}, 2),
        ({"a.b": {"other": 2}, "a": {"b": {"c": 3}}}, 3),
    ],
)
def test_prefer_longest_key_that_resolves(value, expected):
    assert resolve_field_path(value, "a.b.c") == expected


@pytest.mark.parametrize("path", ["A", "a.-1", "a.*", "a.0:", "a[0]", "x.y.z"])
def test_exact_rejects_extended_syntax(path):
    value = {"a": [1], "x.y": {"z": 2}}
    assert resolve_field_path(value, path) is not ABSENT
    assert resolve_field_path(value, path, exact=True) is ABSENT


def make_value(rng, depth):
    if depth == 0:
        return rng.random()
    if rng.random() < 0.3:
        return [make_value(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return {key: make_value(rng, rng.randrange(depth)) for key in rng.sample(KEYS, 4)}


def iter_leaf_paths(rng, value):
    """Yield the literal steps to each leaf of `value`, with the leaf."""
    if isinstance(value, float):
        yield [], value
        return
    if isinstance(value, list):
        value = {rng.choice(INDEX_FORMATS).format(index): item for index, item in enumerate(value)}
    for step, member in value.items():
        for steps, leaf in iter_leaf_paths(rng, member):
            yield [step, *steps], leaf


def is_shadowed_by_dotted_key(value, steps):
    """Return whether the key `a.b` takes precedence over the steps `a` and `b` at any depth."""
    for index, step in enumerate(steps):
        if steps[index : index + 2] == ["a", "b"] and "a.b" in value:
            return True
        value = value[int(step) if isinstance(value, list) else step]
    return False


def test_resolve_literal_path_to_every_leaf():
    rng, checked_count = random.Random(14), 0
    for _ in range(1000):
        value = make_value(rng, depth=4)
        for steps, leaf in iter_leaf_paths(rng, value):
            path = ".".join(steps)
            if steps[-1] == "":  # a trailing dot is ignored
                continue
            # These steps resolve only by the exact fallback, where only the last key has dots.
            needs_fallback = any(step == "a[0]" or len(step) > 9 for step in steps)
            if needs_fallback and "a.b" in steps[:-1]:
                continue
            actual = resolve_field_path(value, path)
            assert actual is not ABSENT, (value, path)
            # Brackets may also be read as an index, which takes precedence.
            if "[" not in path and not is_shadowed_by_dotted_key(value, steps):
                assert actual == leaf, (value, path)
                checked_count += 1
    assert checked_count > 5000


def resolve_exact_steps(value, steps):
    """The specification of `exact`, on which the slices of stored reports depend."""
    if steps in ([], [""]):
        return value
    if isinstance(value, dict):
        if ".".join(steps) in value:
            return value[".".join(steps)]
        return resolve_exact_steps(value.get(steps[0], ABSENT), steps[1:])
    if isinstance(value, list) and steps[0].isdecimal() and int(steps[0]) < len(value):
        return resolve_exact_steps(value[int(steps[0])], steps[1:])
    return ABSENT


def test_exact_matches_specification():
    rng, resolved_count = random.Random(14), 0
    for _ in range(500):
        value = make_value(rng, depth=4)
        for _ in range(100):
            path = ".".join(rng.choices(KEYS, k=rng.randint(1, 3)))
            expected = resolve_exact_steps(value, path.split("."))
            assert resolve_field_path(value, path, exact=True) == expected, (value, path)
            if expected is not ABSENT:
                assert resolve_field_path(value, path) is not ABSENT, (value, path)
                resolved_count += 1
    assert resolved_count > 2000
