"""`init` on well-known layouts. In each file, the first case is right and the second is wrong."""

import json
import shlex
from pathlib import Path

import pytest

from tests.support.commands import invoke_cli

pytestmark = pytest.mark.usefixtures("working_directory")


def build_lm_eval_row(index, answer, filter_name="strict"):
    document = {"question": f"Sum {index}?", "answer": "2+3=5\n#### 5"}
    responses = {"resps": [[f"So {answer}."]], "filtered_resps": [answer], "filter": filter_name}
    return {"doc_id": index, "doc": document, "target": document["answer"], **responses}


def build_squad_paragraph(name, output):
    question = {"id": name, "question": "Which?", "answers": [{"text": "Aare"}], "output": output}
    return {"context": "The Aare.", "qas": [question]}


SQUAD_PARAGRAPHS = [build_squad_paragraph("a", "the Aare"), build_squad_paragraph("b", "Bern")]
ARC_CHOICES = {"text": ["iron", "cork"], "label": ["A", "B"]}
FILES = {
    "lm-eval.jsonl": [
        *(build_lm_eval_row(0, "5"), build_lm_eval_row(1, "6")),
        *(build_lm_eval_row(0, "4", "flexible"), build_lm_eval_row(1, "5", "flexible")),
    ],
    "squad.json": json.dumps({"data": [{"paragraphs": SQUAD_PARAGRAPHS}]}),
    "flat squad.jsonl": [
        {"question": name, "context": "c", "answers": {"text": ["Aare", "Aar"]}, "output": output}
        for name, output in (("a", "Aar"), ("b", "Bern"))
    ],
    "arc.jsonl": [
        {"question": name, "choices": ARC_CHOICES, "answerKey": "B", "output": output}
        for name, output in (("a", "cork"), ("b", "A"))
    ],
    "mmlu.jsonl": [
        {"question": name, "choices": ["3", "1", "2"], "answer": 1, "output": output}
        for name, output in (("a", "B"), ("b", "A"))
    ],
    "from one.csv": "question,option1,option2,option3,answer,output\na,x,y,z,3,C\nb,x,y,z,1,B\n",
    "option columns.csv": "Question,A,B,C,Answer,Output\na,red,tan,sky,B,tan\nb,red,tan,sky,B,A\n",
    "list cells.csv": "question,expected,output\na,\"['Aare', 'Aar']\",Aar\nb,['Oslo'],Bern\n",
}


def write_file(name, content):
    is_rows = isinstance(content, list)
    Path(name).write_text("\n".join(map(json.dumps, content)) if is_rows else content)
    return shlex.quote(name)


def run_init(arguments, exit_code=0):
    return invoke_cli("init", "--from", *shlex.split(arguments), exit_code=exit_code).output


def run_and_get_scores(exit_code=0):
    invoke_cli("run", "suite.yaml", exit_code=exit_code)
    rows = invoke_cli("export", "latest").stdout.splitlines()
    return [json.loads(row).get("score") for row in rows]


@pytest.mark.parametrize("file_name", FILES)
def test_layout_is_scored_correctly(file_name):
    run_init(write_file(file_name, FILES[file_name]))
    assert run_and_get_scores() == [1, 0]


def test_mmlu_without_header_keeps_every_row():
    output = run_init(write_file("a.csv", "First?,w,x,y,z,B\nSecond?,input,output,text,z,A\n"))
    assert "cases     2\n" in output
    assert "input     question, A, B, C, D\n" in output


@pytest.mark.parametrize(
    "body",
    [
        lambda text: {"choices": [{"message": {"content": text}}]},
        lambda text: {"output": [{"type": "reasoning"}, {"content": [{"text": text}]}]},
    ],
)
def test_batch_output_is_joined_and_its_error_rows_fail(body):
    write_file("c.jsonl", [{"id": name, "question": "q", "expected": "Aare"} for name in "abc"])
    rows = [{"id": "r0", "custom_id": "c", "response": None, "error": {"code": "batch_expired"}}]
    for name, text in ("b", "Bern"), ("a", "Aare"):
        response = {"status_code": 200, "body": body(text)}
        rows.append({"id": f"r{name}", "custom_id": name, "response": response, "error": None})
    assert "Give it as --outputs" in run_init(write_file("o.jsonl", rows), exit_code=2)
    run_init("c.jsonl --outputs o.jsonl")
    assert run_and_get_scores(exit_code=5) == [1, 0]
    assert "c     executor  it has no recorded output." in invoke_cli("report", "latest").output


@pytest.mark.parametrize(
    ("file_name", "content", "question", "answer"),
    [
        (
            "a.csv",
            "Which river?,Aare,Aare\nWhich?,Bern,Oslo\n",
            "no header",
            "--with columns=input,expected,output",
        ),
        (
            "a.csv",
            "question,answer,label\na,x,x\nb,y,z\n",
            "--field expected=label",
            "--field expected=label --field output=answer",
        ),
        (
            "a.csv",
            "input,output,prediction\na,x,x\nb,y,z\n",
            "--field output=prediction",
            "--field expected=output --field output=prediction",
        ),
        (
            "a.csv",
            "input,target,answer,got\na,x,x,x\nb,y,y,z\n",
            "may be a copy",
            "--field output=got",
        ),
        (
            "a.csv",
            "input,expected,output\na,['d'],['d']\nb,['d'],['e']\n",
            "Pass --scorer",
            "--scorer recall_at_k",
        ),
    ],
)
def test_ambiguous_file_is_a_question(file_name, content, question, answer):
    assert question in run_init(write_file(file_name, content), exit_code=2)
    assert not Path("suite.yaml").exists()
    run_init(f"{file_name} {answer}")
    assert run_and_get_scores() == [1, 0]


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.jsonl", [build_lm_eval_row(0, ["-1.5", "False"])], "log-likelihood"),
        ("a.csv", "question,A,B,C,answer\nq,x,y,z,2\n", "whether the first option is 0 or 1"),
    ],
)
def test_unscorable_file_is_refused(file_name, content, message):
    assert message in run_init(write_file(file_name, content), exit_code=2)
