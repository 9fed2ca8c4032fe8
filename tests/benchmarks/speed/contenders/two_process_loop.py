"""The bare loop split across two processes: the maximum throughput of two cores."""

import sys
from multiprocessing import get_context
from pathlib import Path

import orjson
from scoring import get_selected_scorers, print_score_totals


def score_shard(shard_index):
    cases = map(orjson.loads, Path(sys.argv[1]).read_bytes().splitlines()[shard_index::2])
    scorers = get_selected_scorers()
    return [scorer(case["output"], case["expected"]) for case in cases for scorer in scorers]


with get_context("fork").Pool(2) as pool:
    print_score_totals(score for shard in pool.map(score_shard, range(2)) for score in shard)
