"""The run pipeline: snapshot the cases, execute and score them, store the results, and gate."""
