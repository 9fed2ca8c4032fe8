from random import Random

from evals_workers.timing import Benchmark


def make_input(scale, seed):
    return Random(seed).choices(range(scale), k=scale)


def by_scanning(values):
    unique = []
    for value in values:
        if value not in unique:
            unique.append(value)
    return unique


def by_dict(values):
    return list(dict.fromkeys(values))


dedupe = Benchmark(
    "dedupe",
    scales=[300, 3000],
    make_input=make_input,
    implementations={"scan": by_scanning, "dict": by_dict},
    baseline="scan",
    reference=by_scanning,
)
