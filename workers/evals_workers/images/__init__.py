"""The retrieval of a run's images by the processes that call its scorers and targets."""
