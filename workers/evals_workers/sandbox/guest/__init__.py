"""Scripts that run inside the sandbox, where only the standard library can be imported."""
