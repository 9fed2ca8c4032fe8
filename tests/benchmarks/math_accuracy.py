"""Check `math` and `number` on MATH's answers: `python -m tests.benchmarks.math_accuracy`."""

from evals_workers.builtins.numeric import score_math, score_number
from tests.conftest import REPOSITORY_ROOT
from tests.support.public_datasets import read_jsonl_rows
from tests.workers.builtins.test_math import change_first_digit

DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "data" / "math"
TEMPLATES = (r"So \boxed{%s}.", "The answer is $%s$.")


def print_pass_count(label, scorer, pairs):
    pass_count = sum(scorer(output, expected) == 1 for output, expected in pairs)
    print(f"{scorer.id:7} {label:42} {pass_count:5} of {len(pairs)} pass")


def main():
    answers = [row["answer"] for row in read_jsonl_rows(DATA_DIRECTORY / "answers.jsonl.gz")]
    changed_pairs = [(change_first_digit(answer), answer) for answer in answers]
    rows = read_jsonl_rows(DATA_DIRECTORY / "outputs.jsonl.gz")
    for scorer in score_math, score_number:
        for template in TEMPLATES:
            pairs = [(template % answer, answer) for answer in answers]
            print_pass_count(f"right, as {template}", scorer, pairs)
            pairs = [(template % wrong, right) for wrong, right in changed_pairs if wrong != right]
            print_pass_count(f"changed, as {template}", scorer, pairs)
        for label in True, False:
            pairs = [
                (solution, row["answer"])
                for row in rows
                for solution, is_correct in zip(row["code"], row["score"], strict=True)
                if is_correct == label
            ]
            print_pass_count(f"solutions published as {label}", scorer, pairs)


if __name__ == "__main__":
    main()
