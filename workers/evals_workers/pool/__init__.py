"""The process pool that runs scorers and targets, so that a crash fails only its own job."""
