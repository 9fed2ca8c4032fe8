import json
import re

import pytest

from evals_core import Case, Suite
from evals_core.calibration import LabelReader, calibrate_judge
from evals_orchestrator import run
from evals_workers.builtins.model_based import score_pairwise
from tests.support.public_datasets import load_llmbar_verdicts


@pytest.mark.parametrize(
    ("judge", "correct_counts", "kappa"),
    [
        ("GPT-4/CoT", (265, 263), 0.6209),
        ("GPT-4/Vanilla", (269, 280), 0.6454),
        ("GPT-4/Rating", (268, 269), 0.6381),
        ("ChatGPT/CoT", (140, 144), -0.1343),
        ("Falcon/CoT", (169, 172), 0.0516),
    ],
)
def test_llmbar_recorded_verdicts_match_known_statistics(
    shared_data_directory, model_server, judge, correct_counts, kappa
):
    rows = load_llmbar_verdicts(shared_data_directory, judge)

    def replay_verdict(request):
        row = rows[int(re.search(r"<metadata\.row[-\w]*>\n(\d+)", request.prompt)[1])]
        first_output = re.search(r"<(output_A[-\w]*)>\n(.*)\n</\1>", request.prompt, re.S)[2]
        is_swapped = first_output != row["output_1"]
        winner = row["results"][-1][f"swap = {is_swapped}"]["winner"]
        if winner is None:
            return "I cannot say."
        return json.dumps({"reason": "as recorded", "winner": "AB"[(winner == "2") != is_swapped]})

    model_server.responder = replay_verdict
    cases = []
    for index, row in enumerate(rows):
        metadata = {"row": index, "label": row["label"]}
        cases.append(Case(f"{index}", row["input"], row["output_2"], metadata, row["output_1"]))
    scorer = score_pairwise.using(provider="main", model=judge, show=["input", "metadata.row"])
    providers = {"main": model_server.build_provider_config()}
    with run(Suite("llmbar", cases, [scorer]), providers=providers) as stored_run:
        bias = calibrate_judge(stored_run, labels=LabelReader(passing_labels=("1",))).position_bias
    assert (bias.original.accuracy.count, bias.swapped.accuracy.count) == correct_counts
    assert (bias.original.accuracy.total, round(bias.original.kappa, 4)) == (327, kappa)


def test_calibrate_reports_agreement_and_corrected_pass_rate(cli):
    rows = [("a", "yes")] * 18 + [("b", "yes")] * 2 + [("a", "no")] * 4 + [("b", "no")] * 16
    lines = [f"{index},a,{output},{label}" for index, (output, label) in enumerate(rows)]
    cli.write_file("labelled.csv", "\n".join(["input,expected,output,label", *lines]))
    cases = {"file": "labelled.csv", "fields": {"metadata": ["label"]}}
    cli.write_file("suite.yaml", {"name": "s", "cases": cases, "scorers": {"same": "exact"}})
    assert "evalfleet run suite.yaml" in cli("calibrate", "suite.yaml", exit_code=2).stderr
    cli("run", "suite.yaml")
    assert re.search(r"accuracy +0\.850 .* 34 of 40", cli("calibrate").stdout)
    calibration = cli("calibrate", "latest", "--apply-to", "latest", "--json").json
    assert calibration["agreement"]["kappa"] == pytest.approx(0.7)
    assert calibration["passRate"]["judged"]["rate"] == 0.55
    assert calibration["passRate"]["corrected"]["rate"] == pytest.approx(0.5)
