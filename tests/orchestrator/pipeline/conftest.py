import pytest


class CallLog:
    """A log that scorers and targets can write to from their own processes."""

    def __init__(self, path):
        self._path = path
        path.touch()

    def record_call(self, description):
        with self._path.open("a") as file:
            file.write(f"{description}\n")

    def drain_calls(self):
        """Return the recorded calls, and clear the log."""
        calls = self._path.read_text().split()
        self._path.write_text("")
        return calls


@pytest.fixture
def call_log(tmp_path):
    return CallLog(tmp_path / "calls.log")
