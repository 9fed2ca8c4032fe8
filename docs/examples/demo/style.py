from evals_core import Score, scorer


@scorer(version="1")
def shows_working(output: str) -> Score:
    words = len(output.split())
    return Score(words >= 3, reason=f"{words} words")
