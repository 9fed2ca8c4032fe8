"""An object with a `run` method is an executor."""

from dataclasses import dataclass

import pytest

from evals_core import Case, Execution, Executor, Suite
from evals_orchestrator import run

CASES = [Case("a", "hi", expected="hi!")]


@dataclass
class Replayer:
    suffix: str

    def run(self, case):
        return Execution(case.input + self.suffix, step_key=f"build/{case.name}")


class AsyncReplayer(Replayer):
    async def run(self, case):
        return super().run(case)


def is_expected(output, expected):
    return output == expected


@pytest.mark.parametrize("target", [Executor(Replayer("!")), Replayer("!"), AsyncReplayer("!")])
def test_run_method_receives_whole_case(target):
    (observation,) = run(Suite("s", CASES, [is_expected], target=target)).observations()
    assert (observation.score, observation.step_key) == (1, "build/a")


def test_suite_file_names_object(tmp_path):
    source = "class App:\n    def run(self, case): return case.expected\napp = App()"
    (tmp_path / "runner_object.py").write_text(source)
    suite = "name: s\ncases: [{input: 1, expected: a}]\ntarget: runner_object:app\n"
    (tmp_path / "suite.yaml").write_text(suite + "scorers: {e: exact}")
    assert [observation.score for observation in run(tmp_path / "suite.yaml").observations()] == [1]


def test_object_without_run_method_is_refused_at_once():
    with pytest.raises(TypeError, match="needs a function"):
        Executor(object())
