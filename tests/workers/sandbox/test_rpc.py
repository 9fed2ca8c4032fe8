import pytest

from evals_workers.builtins.generated_code import score_python_tests


@pytest.mark.parametrize("keyword", ["action", "operation", "self"])
def test_candidate_receives_any_keyword_argument(keyword):
    source = f"def echo({keyword}):\n    return {keyword}\n"
    assert score_python_tests.using()(source, "", f"assert echo({keyword}=1) == 1") == 1
