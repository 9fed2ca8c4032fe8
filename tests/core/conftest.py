import pytest

from evals_core import scorer


@pytest.fixture
def prefix_scorer():
    """A scorer with the id and name `polite`, and the config parameter `word`."""

    @scorer(id="polite", name="polite")
    def has_prefix(output, *, word: str = "Hello"):
        return output.startswith(word)

    return has_prefix
