"""Agent-task suites. Other packages use this one only through `suite_kinds`."""
