"""What `evalfleet init` writes: an example suite, or a suite inferred from a case file."""
