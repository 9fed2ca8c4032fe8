"""Synthetic arithmetic problems with step-by-step answers, about 590 bytes per case."""

import json
import random
from itertools import cycle, islice

ITEM_NAMES = ["crates", "tickets", "pears", "stamps", "tiles", "lanterns", "notebooks", "bolts"]
LOCATION_NAMES = [
    "the depot",
    "the market",
    "the library",
    "the café",
    "the workshop",
    "the harbour",
]


def generate_problem(rng):
    item, total = rng.choice(ITEM_NAMES), rng.randint(20, 900)
    sentences, steps = [f"A shop starts the week with {total} {item} in stock."], []
    for _ in range(rng.randint(2, 5)):
        addend, location = rng.randint(2, 400), rng.choice(LOCATION_NAMES)
        sentences.append(f"Then {addend} more come from {location}.")
        steps.append(
            f"After {location} there are {total} + {addend} = <<{total}+{addend}={total + addend}>>"
            f"{total + addend:,} {item} in the shop."
        )
        total += addend
    answer = total + (rng.random() < 0.6) * rng.randint(1, 30)
    return {
        "input": " ".join(
            [*sentences, f"How many {item} does the shop have at the end of the week?"]
        ),
        "output": "\n".join([*steps, f"A: {answer}"]),
        "expected": str(total),
    }


def write_cases(path, case_count, transform=lambda index, case: case):
    """Write seeded cases to `path`, each replaced by `transform(index, case)`."""
    rng = random.Random(0)
    problems = [generate_problem(rng) for _ in range(min(case_count, 4001))]
    with path.open("w", encoding="utf-8") as file:
        for index, case in enumerate(islice(cycle(problems), case_count)):
            print(json.dumps({"name": f"case-{index}", **transform(index, case)}), file=file)
    return path
