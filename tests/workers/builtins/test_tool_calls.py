from itertools import permutations

import pytest
from hypothesis import given, strategies

from evals_core import Inconclusive
from evals_workers.builtins.tool_use import score_tool_calls

ARGUMENTS = {"city": "Rome"}
WEATHER_CALL = {"name": "weather", "arguments": ARGUMENTS}
OPENAI_CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}


@pytest.mark.parametrize(
    "output",
    [
        WEATHER_CALL,
        '[{"name": "weather", "arguments": {"city": "Rome"}}]',
        {
            "choices": [
                {"message": {"role": "assistant", "content": None, "tool_calls": [OPENAI_CALL]}}
            ]
        },
        {"output": [{"type": "function_call", **OPENAI_CALL["function"]}]},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "name": "weather", "input": ARGUMENTS}],
        },
        {"role": "model", "parts": [{"functionCall": {"name": "weather", "args": ARGUMENTS}}]},
        [{"role": "assistant", "tool_calls": [OPENAI_CALL]}, {"role": "tool", "name": "weather"}],
    ],
)
def test_calls_are_parsed_from_supported_api_formats(output):
    assert score_tool_calls(output, [WEATHER_CALL]) == 1
    assert score_tool_calls(output, "weather") == 1
    assert score_tool_calls(output, []).reason == "expected no call, got weather"


def test_arguments_option_selects_comparison_mode():
    call = {"name": "weather", "arguments": {**ARGUMENTS, "days": 2}}
    assert score_tool_calls(call, WEATHER_CALL).reason == "in the call to weather, days is extra"
    assert score_tool_calls.using(arguments="subset")(call, WEATHER_CALL) == 1
    assert score_tool_calls.using(arguments="ignore")({"name": "weather"}, WEATHER_CALL) == 1
    assert (
        score_tool_calls({"name": "weather", "arguments": '{"city": "Ro'}, WEATHER_CALL).value == 0
    )


def test_ordered_and_allow_extra_options_control_matching():
    calls = [{"name": "a"}, {"name": "b"}, {"name": "c"}]
    assert "in this order" in score_tool_calls(calls, ["c", "b", "a"]).reason
    assert score_tool_calls.using(ordered=False)(calls, ["c", "b", "a"]) == 1
    assert score_tool_calls(calls, ["a", "c"]).value == 0
    assert score_tool_calls.using(allow_extra=True)(calls, ["a", "c"]) == 1


@pytest.mark.parametrize("expected", [None, "", "call the weather tool", [{"tool": "x"}]])
def test_invalid_expected_calls_are_inconclusive(expected):
    assert isinstance(score_tool_calls([], expected), Inconclusive)


ARGUMENT_DICTS = strategies.dictionaries(strategies.sampled_from("xy"), strategies.just(1))
ARGUMENT_LISTS = strategies.lists(ARGUMENT_DICTS, min_size=3, max_size=3)


@given(ARGUMENT_LISTS, ARGUMENT_LISTS)
def test_unordered_matching_agrees_with_permutation_search(actual, expected):
    has_matching_order = any(
        all(
            required.keys() <= passed.keys()
            for passed, required in zip(order, expected, strict=True)
        )
        for order in permutations(actual)
    )
    calls = [[{"name": "f", "arguments": values} for values in side] for side in (actual, expected)]
    result = score_tool_calls.using(ordered=False, arguments="subset")(*calls)
    assert (result == 1) == has_matching_order
