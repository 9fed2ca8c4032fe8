"""What a trial's text loses before it is stored. Rules and checks read the original."""

import re
from pathlib import Path

from evals_workers.redaction import redact_credentials, redact_secrets


class TaskRedactor:
    """Redacts a trial's text, and replaces machine paths so that equal work gives equal text.

    `placeholders_by_path` starts empty. The caller adds each temporary path after creating it.
    """

    def __init__(self) -> None:
        self.placeholders_by_path: dict[str, str] = {}
        home = re.escape(str(Path.home()))
        pattern = rf"{home}(?<![\w.-]{home})(?![\w-])" if home != "/" else r"\Z."
        self._home_directory_pattern = re.compile(pattern)

    def redact_transcript(self, text: str) -> str:
        """Remove only the suite's credentials, since scorers may read `text`."""
        return self._replace_paths(redact_credentials(text))

    def redact_log(self, text: str) -> str:
        """Mask whatever resembles a secret."""
        return redact_secrets(self._replace_paths(text))

    def _replace_paths(self, text: str) -> str:
        for path, placeholder in self.placeholders_by_path.items():
            text = text.replace(path, placeholder)
        return self._home_directory_pattern.sub("~", text)
