from evals_core import scorer


@scorer(version="1")
def brief(output: str) -> bool:
    return len(output.split()) <= 20
