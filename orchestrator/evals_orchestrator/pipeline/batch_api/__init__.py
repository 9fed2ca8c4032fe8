"""The run's side of batch APIs: the jobs that wait, and the batches that they wait for."""
