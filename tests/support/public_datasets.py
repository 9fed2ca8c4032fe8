"""LLMBar's labelled pairs, with the verdicts that several judges gave on them.

Suite files for the public data sets, which read them as they were published.
"""

import gzip
import json

LLMBAR_JUDGES = ("GPT-4/CoT", "GPT-4/Vanilla", "GPT-4/Rating", "ChatGPT/CoT", "Falcon/CoT")


GSM8K_CORRECT_COUNTS = {
    "6b_finetuning": 219,
    "6b_verification": 400,
    "175b_finetuning": 348,
    "175b_verification": 574,
}


def load_llmbar_verdicts(shared_data, judge):
    rows = []
    for path in sorted(shared_data.glob(f"llmbar/*/{judge}/result.json*")):
        data = path.read_bytes()
        rows += json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)
    return rows


def read_jsonl_rows(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        return [json.loads(line) for line in file]


def build_gsm8k_suite(data):
    return {
        "name": "gsm8k",
        "cases": {
            "file": str(data / "gsm8k/example_model_solutions.jsonl.gz"),
            "fields": {"input": "question", "expected": "ground_truth"},
        },
        "targets": {model: {"recorded": f"{model}.solution"} for model in GSM8K_CORRECT_COUNTS},
        "scorers": {"correct": "number"},
    }


def build_bbh_suite(data, prompting, task, scorer):
    (file,) = (data / "bbh" / prompting).glob(f"{task}*255000.json*")
    return {
        "name": "bbh",
        "cases": {"file": str(file), "under": "outputs", "fields": {"expected": "target"}},
        "target": {"recorded": "prediction"},
        "scorers": {"correct": scorer},
    }


def build_humaneval_suite(data, outputs, field, *, continues_input=True):
    """`outputs` is a file to join, or None for the problems' own solutions."""
    fields = {"name": "task_id", "input": "prompt", "expected": "test", "metadata": ["entry_point"]}
    cases = {"file": str(data / "humaneval/HumanEval.jsonl.gz"), "fields": fields}
    if outputs:
        cases["join"] = {"file": str(data / "humaneval" / outputs), "key": "task_id"}
    return {
        "name": "humaneval",
        "cases": cases,
        "target": {"recorded": field},
        "scorers": {
            "passes": {"use": "python_tests", "with": {"continues_input": continues_input}}
        },
    }
