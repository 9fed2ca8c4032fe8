"""The batch APIs of providers: calls that are deferred, and the operations on their batches."""
