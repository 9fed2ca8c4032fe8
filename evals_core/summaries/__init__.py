"""Single-pass aggregation of a run's results, for gates and reports."""
