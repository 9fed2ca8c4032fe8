"""The clock that campaigns read."""

import time
from datetime import UTC, datetime


class Clock:
    """The system clock. Subclass it to simulate the passage of time in a campaign."""

    def now(self) -> datetime:
        """Return the current time.

        Returns:
            A timezone-aware datetime in UTC.
        """
        return datetime.now(UTC)

    def sleep(self, seconds: float) -> None:
        """Block the calling thread.

        Args:
            seconds: The maximum duration. An override may return earlier, because every caller
                reads `now` again afterwards.
        """
        time.sleep(seconds)
