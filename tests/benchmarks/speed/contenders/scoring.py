"""The scorers that every contender runs: plain functions, as a user would write them."""

import json
import re
import sys
import time

NUMBER_PATTERN = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
MAX_IN_FLIGHT = 256


def is_correct(output, expected):
    numbers = NUMBER_PATTERN.findall(output)
    return 1.0 if numbers and numbers[-1].replace(",", "") == expected else 0.0


def has_answer(output, expected):
    return 1.0 if expected in output else 0.0


def is_short(output, expected):
    return 1.0 if len(output) < 400 else 0.0


def score_overlap(output, expected):
    """Score the longest common word subsequence of `output` and its reverse, in 1 to 2 ms."""
    words = (output.split() * 4)[:110]
    lengths = [0] * (len(words) + 1)
    for word in reversed(words):
        diagonal = 0
        for index, other_word in enumerate(words, 1):
            above = lengths[index]
            lengths[index] = diagonal + 1 if word == other_word else max(above, lengths[index - 1])
            diagonal = above
    return lengths[-1] / len(words)


async def is_short_async(output, expected):
    return is_short(output, expected)


def is_shorter_than(output, *, length: int):
    return len(output) < length


def has_steps(input, output):
    return len(input["steps"]) > len(output["steps"]) // 2


def echo_input(input):
    return input


async def echo_async(input):
    return input


def sleep_seconds(output, expected):
    time.sleep(float(expected))
    return 1.0


def get_selected_scorers():
    """Return the scorers named on the command line, after the path of the case file."""
    return [globals()[name] for name in sys.argv[2:]]


def load_cases():
    with open(sys.argv[1], encoding="utf-8") as lines:  # noqa: PTH123
        return [json.loads(line) for line in lines]


def print_score_totals(scores, seconds=None):
    """Print the count and sum of `scores`. `seconds`, if set, replaces the process's wall time."""
    count = total = 0
    for score in scores:
        count, total = count + 1, total + score
    print(json.dumps({"count": count, "total": total, "seconds": seconds}))
