"""Delivery of batches: job queues, leases, retries and the transports that carry them."""
