"""The floor: read a case, call the scorers, write the scores. No framework."""

import sys
from pathlib import Path

import orjson
from scoring import get_selected_scorers, print_score_totals


def iter_scores(scorers):
    with Path(sys.argv[1]).open("rb") as lines, Path("loop.jsonl").open("wb") as output_file:
        for line in lines:
            case = orjson.loads(line)
            for scorer in scorers:
                score = scorer(case["output"], case["expected"])
                row = {"case": case["name"], "scorer": scorer.__name__, "score": score}
                output_file.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))
                yield score


print_score_totals(list(iter_scores(get_selected_scorers())))
